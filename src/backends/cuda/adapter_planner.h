#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/low_rank_layout.h"
#include "backends/cuda/plan_buffer.h"

namespace katydid::cuda {

// Sorts each step's rows into tiles by their adapter slots, and runs AddLowRank on those. The number and the
// place of the tiles depend on the step's shape alone, so a graph replays with any mix of adapters.
class AdapterPlanner {
 public:
  AdapterPlanner(const Device& device, const Capacity& capacity);

  static size_t device_bytes(const Capacity& capacity);

  // The shape may be larger than the batch.
  void plan(const Batch& batch, const StepShape& shape);
  void run(const AddLowRank& op) const;

 private:
  struct TileList {
    const AdapterTile* tiles = nullptr;
    int32_t count = 0;
    int32_t rows = 0;
  };

  void add_list(const Batch& batch, RowSet row_set, int32_t rows);

  const Device& device_;
  int32_t slots_;
  int32_t group_;
  PlanBuffer buffer_;
  std::array<TileList, 3> lists_;  // by RowSet
  std::vector<int32_t> row_slots_;
  std::vector<AdapterTile> tiles_;
};

}  // namespace katydid::cuda
