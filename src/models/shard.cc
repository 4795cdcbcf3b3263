#include "models/shard.h"

#include "base/error.h"

namespace katydid {

Range share_of(const Extent& extent, Shard shard, Rank rank) {
  if (shard == Shard::kReplicated) return {0, extent.size};
  const int64_t units = extent.size / extent.unit;
  if (shard == Shard::kHeads && rank.count % units == 0) {
    return {static_cast<int32_t>(rank.index / (rank.count / units)) * extent.unit, extent.unit};
  }
  if (shard == Shard::kVocabulary ? units < rank.count : units % rank.count != 0) {
    fail("{} cannot be divided among {} ranks", extent.origin, rank.count);
  }
  const auto start = [&](int32_t index) {
    return static_cast<int32_t>(units * index / rank.count) * extent.unit;
  };
  return {start(rank.index), start(rank.index + 1) - start(rank.index)};
}

HostMatrix slice(HostMatrix whole, Range rows, Range columns, std::string_view name) {
  if (HostScales& scales = whole.scales; scales.values != nullptr) {
    const auto first_block = [&](Range range, int32_t block) {
      if (range.first % block != 0 && range.first % block + range.size > block) {
        fail("{} cannot be divided at {}, which is inside a block of its scales", name, range.first);
      }
      return range.first / block;
    };
    const int64_t first =
        first_block(rows, scales.block_rows) * scales.stride + first_block(columns, scales.block_columns);
    scales.values += first;
    if (whole.zero_points != nullptr) whole.zero_points += first;
  }
  const int64_t offset = rows.first * whole.row_stride + columns.first * whole.column_stride;
  if (whole.exponents != nullptr) {
    if (offset % kFloat4Block != 0 || columns.size % kFloat4Block != 0)
      fail("{} cannot be divided inside a block of its scales", name);
    whole.data = static_cast<const std::byte*>(whole.data) + offset / 2;
    whole.exponents += offset / kFloat4Block;
  } else if (whole.codes != CodeType::kNone) {
    const int64_t bits = offset * bits_of(whole.codes);
    if (bits % 8 != 0) fail("{} cannot be divided inside a byte", name);
    whole.data = static_cast<const std::byte*>(whole.data) + bits / 8;
  } else if (whole.data != nullptr) {
    whole.data = static_cast<const std::byte*>(whole.data) + offset * size_of(whole.type);
  } else {
    whole.first_index += offset;
  }
  whole.rows = rows.size;
  whole.columns = columns.size;
  return whole;
}

}  // namespace katydid
