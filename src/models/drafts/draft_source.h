#pragma once

#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/quantization.h"
#include "katydid/options.h"

namespace katydid {

// Which draft network a model is to have, if any.
struct DraftSource {
  Speculation kind = Speculation::kNone;
  // Of one that has a checkpoint of its own.
  std::optional<Config> config;
  Quantization quantization;
};

}  // namespace katydid
