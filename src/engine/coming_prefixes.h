#pragma once

#include <cstdint>
#include <span>

#include "cache/paged_cache.h"
#include "engine/sequence.h"

// Whether a waiting sequence had better let the running prompts take another step, and then reuse their work.
// Only those in its own attention group count.

namespace katydid {

// One is about to compute the first page that the cache lacks for it. Its cached_prefix is up to date.
bool next_page_is_coming(const Sequence& sequence, std::span<Sequence* const> prompts, size_t page_size);

// One is about to make usable the pages that match it.
bool branch_is_coming(const Sequence& sequence, const PrefixMatch& match, std::span<Sequence* const> prompts,
                      size_t page_size);

}  // namespace katydid
