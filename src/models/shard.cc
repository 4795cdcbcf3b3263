#include "models/shard.h"

#include <algorithm>

#include "base/tensor.h"

namespace katydid {

namespace {

// Whole blocks of scales, unless that would leave a rank with nothing.
Range vocabulary_share(const Extent& extent, Rank rank) {
  for (int32_t multiple = kScaleBlock; multiple >= 1; multiple /= 2) {
    const int64_t share = round_up(divide_up(extent.size, rank.count), multiple);
    if (share * (rank.count - 1) >= extent.size) continue;
    const auto first = static_cast<int32_t>(share * rank.index);
    return {first, static_cast<int32_t>(std::min<int64_t>(share, extent.size - first))};
  }
  refuse_layout("{} cannot be divided among {} ranks", extent.origin, rank.count);
}

}  // namespace

Range share_of(const Extent& extent, Shard shard, Rank rank) {
  if (shard == Shard::kReplicated || rank.count == 1) return {0, extent.size};
  if (shard == Shard::kVocabulary) return vocabulary_share(extent, rank);
  const int32_t units = extent.size / extent.unit;
  if (shard == Shard::kHeads && rank.count % units == 0)
    return {rank.index / (rank.count / units) * extent.unit, extent.unit};
  if (units % rank.count != 0)
    refuse_layout("{} cannot be divided among {} ranks{}", extent.origin, rank.count,
                  shard == Shard::kHeads || shard == Shard::kHeadInput ? " by whole heads" : "");
  const int32_t size = extent.size / rank.count;
  return {rank.index * size, size};
}

HostMatrix slice(HostMatrix whole, Range rows, Range columns, std::string_view name) {
  KATYDID_CHECK(whole.codes == CodeType::kNone);
  if (HostScales& scales = whole.scales; scales.values != nullptr) {
    const auto first_block = [&](Range range, int32_t block) {
      if (!fits_blocks(range, block)) {
        fail("{} cannot be divided at {}, which is inside a block of its scales", name, range.first);
      }
      return range.first / block;
    };
    const int64_t first =
        first_block(rows, scales.block_rows) * scales.stride + first_block(columns, scales.block_columns);
    scales.values += first;
  }
  const int64_t offset = rows.first * whole.row_stride + columns.first * whole.column_stride;
  if (whole.exponents != nullptr) {
    if (offset % kFloat4Block != 0 || columns.size % kFloat4Block != 0)
      fail("{} cannot be divided inside a block of its scales", name);
    whole.data = static_cast<const std::byte*>(whole.data) + offset / 2;
    whole.exponents += offset / kFloat4Block;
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
