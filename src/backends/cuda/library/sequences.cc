#include "backends/cuda/library/sequences.h"

#include <algorithm>
#include <bit>

#include "base/format.h"

namespace katydid::cuda::library {

Sequences sequences_of(const PagedBatch& batch, const TokenRows& rows, int32_t page_shift) {
  constexpr int64_t kLongest = 1 << 30;
  const Argument& lengths = batch.cache_seqlens;
  const Argument& starts = batch.cu_seqlens_q;
  lengths.expect_numbers(rows.sequences >= 0 && !starts.given ? rows.sequences : kAny);
  Sequences sequences{
      .lengths = lengths.as<int32_t>(), .count = lengths.size(0), .tokens = rows.count, .longest = kLongest};
  if (rows.count > 0 && (sequences.count == 0 || (!starts.given && rows.count % sequences.count != 0))) {
    lengths.refuse(
        formatted("have a size that divides the {} tokens evenly, unless cu_seqlens_q does", rows.count));
  }
  if (starts.given) {
    starts.expect_numbers(int64_t{sequences.count} + 1);
    sequences.starts = starts.as<int32_t>();
  } else {
    sequences.each = rows.count / std::max(1, sequences.count);
  }

  const Argument& table = batch.block_table;
  if (!table.given) return sequences;
  table.expect_type({Element::kInt32});
  table.expect_shape({sequences.count, kAny});
  table.expect_contiguous(1);
  table.expect(table.stride(0) >= 0 && table.stride(0) * sequences.count <= kLongest,
               "span at most 2^30 entries, in rising order");
  sequences.table_stride = static_cast<int32_t>(table.stride(0));
  sequences.longest = static_cast<int32_t>(std::min(kLongest, int64_t{table.size(1)} << page_shift));
  return sequences;
}

int32_t page_shift_of(const Argument& cache) {
  const auto tokens = static_cast<uint32_t>(cache.size(1));
  cache.expect(std::has_single_bit(tokens), "have pages whose size, in dimension 1, is a power of two");
  cache.expect(cache.size(0) > 0 && int64_t{cache.size(0)} * tokens <= INT32_MAX,
               "have room for some tokens, and fewer than 2^31");
  return std::countr_zero(tokens);
}

}  // namespace katydid::cuda::library
