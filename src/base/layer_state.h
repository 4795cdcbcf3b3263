#pragma once

#include <cstddef>
#include <cstdint>

namespace katydid {

enum class StateKind : uint8_t {
  kPagedKeyValue,  // every token's keys and values
  kSlidingWindow,  // likewise, but only the last `window` tokens are ever read
  kLatent,         // every token's latent, from which all heads' keys and values follow
  kIndex,          // every token's key for the indexer of sparse attention
  kRecurrent,      // one state of fixed size, which stands for all the tokens so far
};

// What one layer keeps about a sequence between steps. This is all that the cache and the scheduler know of
// a model.
struct LayerState {
  StateKind kind = StateKind::kPagedKeyValue;
  size_t bytes_per_token = 0;
  int32_t window = 0;  // of a sliding window

  bool operator==(const LayerState&) const = default;
};

}  // namespace katydid
