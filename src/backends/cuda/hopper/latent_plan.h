#pragma once

#include <cstdint>
#include <vector>

#include "ops/batch.h"

namespace katydid::cuda::hopper {

// Latent attention takes this many keys at a time.
inline constexpr int32_t kBlockKeys = 64;

// In the time of a block of keys: loading a token's queries and storing its sums, and merging a split
// token's.
inline constexpr int32_t kStartCost = 1;
inline constexpr int32_t kMergeCost = 2;

// One token's attention over a run of the keys that it sees.
struct alignas(16) LatentWork {
  int32_t token_row = 0;
  int32_t position = 0;
  int32_t first_key = 0;  // a multiple of kBlockKeys
  int32_t end_key = 0;
  int32_t first_page = 0;
  int32_t split = 0;  // which of the token's runs this is
  int32_t splits = 1;
  int32_t first_partial = 0;  // where the results of its runs meet, if there are several
};

// Deals a step's tokens out to lanes that run at once, so that all end at about the same time. Only the first
// and the last work of a lane can belong to a split token, so there are fewer than 2 * lanes partial results.
class LatentPlanner {
 public:
  // A token sees at most `top_k` keys, unless that is 0.
  void plan(const Batch& batch, int32_t top_k, int32_t lanes);

  const std::vector<LatentWork>& work() const { return work_; }
  // Where each lane's work starts, and then where the last one's ends.
  const std::vector<int32_t>& lane_starts() const { return lane_starts_; }

 private:
  std::vector<LatentWork> tokens_;
  std::vector<LatentWork> work_;
  std::vector<int32_t> lane_starts_;
};

}  // namespace katydid::cuda::hopper
