#pragma once

#include <cstdint>
#include <memory>

#include "engine/speculation/drafter.h"

namespace katydid {

// Proposes what followed the longest earlier occurrence of a sequence's last tokens, in that same sequence.
std::unique_ptr<Drafter> make_ngram_drafter(int32_t slots);

}  // namespace katydid
