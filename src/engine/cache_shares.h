#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cache/paged_cache.h"
#include "katydid/options.h"
#include "models/model.h"

namespace katydid {

// How a cache's memory is divided among pages, window pages and recurrent states.
class CacheShares {
 public:
  // Of the capacity, only the context, the page size, the drafts and the groups matter.
  CacheShares(const EngineOptions& options, const ModelFacts& facts, const Capacity& capacity, bool on_gpu);

  // Whether layers with a window get pages of their own.
  bool has_window_pages() const { return ratio_ < 1; }
  // Shrinks a derived share of the windows if a cache of `bytes` could not hold one whole context.
  void favour_context(size_t bytes, int32_t context);
  // What one more token of cache takes, with its share of window pages. At least 1.
  size_t token_bytes() const;
  size_t state_bytes() const { return state_bytes_; }

  // The running requests that have states if the whole cache has this much memory.
  int32_t most_slots(size_t bytes) const;
  int32_t states(size_t bytes, int32_t slots) const;
  // The pages that fit beside the window pages that go with them.
  int64_t fitting_pages(size_t bytes, int32_t prefill_tokens) const;
  CacheLayout layout(int32_t pages, int32_t states, int32_t prefill_tokens) const;
  // Leaving out the states.
  size_t bytes(const CacheLayout& layout) const;

 private:
  int32_t usual_states(size_t bytes) const;
  int32_t least_window_pages(int32_t prefill_tokens) const;

  const EngineOptions& options_;
  bool on_gpu_;
  CacheLayout form_;  // with no sizes
  double ratio_ = 1;
  size_t page_bytes_;
  size_t window_page_bytes_ = 0;
  size_t state_bytes_;
};

}  // namespace katydid
