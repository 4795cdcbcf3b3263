#include "backends/cuda/adapter_planner.h"

#include <algorithm>

#include "backends/cuda/portable/low_rank.h"
#include "base/error.h"

namespace katydid::cuda {
namespace {

// The last tile of each slot, and of the rows without one, may hold a single row.
int32_t most_tiles(int32_t rows, int32_t slots) {
  return std::min(rows, (rows + (slots + 1) * (kAdapterTileRows - 1)) / kAdapterTileRows);
}

AdapterTile empty_tile(int32_t slot) {
  AdapterTile tile{.slot = slot};
  std::ranges::fill(tile.rows, -1);
  return tile;
}

}  // namespace

AdapterPlanner::AdapterPlanner(const Device& device, const Capacity& capacity)
    : device_(device),
      slots_(capacity.adapter_slots),
      group_(capacity.attention_group),
      buffer_(device, device_bytes(capacity)) {}

size_t AdapterPlanner::device_bytes(const Capacity& capacity) {
  if (capacity.adapter_slots == 0) return 0;
  const size_t tiles = most_tiles(std::max(capacity.tokens, capacity.logit_rows), capacity.adapter_slots);
  return std::tuple_size_v<decltype(lists_)> * (tiles * sizeof(AdapterTile) + PlanBuffer::kAlignment);
}

void AdapterPlanner::plan(const Batch& batch, const StepShape& shape) {
  add_list(batch, RowSet::kTokens, shape.token_rows);
  add_list(batch, RowSet::kGroup, shape.group_rows);
  add_list(batch, RowSet::kLogits, shape.logit_rows);
  buffer_.send();
}

void AdapterPlanner::add_list(const Batch& batch, RowSet row_set, int32_t rows) {
  struct Filling {
    size_t tile = 0;
    int32_t rows = kAdapterTileRows;
  };
  std::vector<Filling> by_slot(slots_ + 1);
  tiles_.clear();
  row_slots_.clear();
  if (rows > 0) list_adapter_slots(batch, row_set, group_, row_slots_);
  KATYDID_CHECK(std::ssize(row_slots_) <= rows);
  for (int32_t row = 0; row < std::ssize(row_slots_); ++row) {
    Filling& filling = by_slot[row_slots_[row] + 1];
    if (filling.rows == kAdapterTileRows) {
      filling = {tiles_.size(), 0};
      tiles_.push_back(empty_tile(row_slots_[row]));
    }
    tiles_[filling.tile].rows[filling.rows++] = row;
  }
  const int32_t count = most_tiles(rows, slots_);
  tiles_.resize(count, empty_tile(kUnusedTile));
  lists_.at(static_cast<size_t>(row_set)) = {buffer_.add(tiles_), count, rows};
}

void AdapterPlanner::run(const AddLowRank& op) const {
  const TileList& list = lists_.at(static_cast<size_t>(op.row_set));
  KATYDID_CHECK(op.input.rows == list.rows);
  if (list.rows > 0) portable::run_low_rank(device_, op, list.tiles, list.count);
}

}  // namespace katydid::cuda
