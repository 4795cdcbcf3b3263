// The indexer's scores, and the selection from them.

#include <algorithm>
#include <bit>

#include "backends/cuda/indexer.h"
#include "backends/cuda/library/index_lists.h"
#include "backends/cuda/library/visit.h"
#include "base/error.h"

namespace katydid::cuda::library {

void score_keys(Caller& caller, const IndexQueries& op) {
  op.queries.expect_type({Element::kFloat8});
  const TokenRows rows = op.queries.expect_rows(kAny, {kAny, kMaxIndexSize});
  op.queries.expect_dense();
  const LatentShape shape{.index_heads = op.queries.size(-2), .index_size = kMaxIndexSize};
  op.queries.expect(shape.index_heads >= 1 && shape.index_heads <= kMaxIndexHeads, "have from 1 to 64 heads");
  op.weights.expect_type({Element::kFloat32});
  op.weights.expect_rows(rows.count, {shape.index_heads});
  op.weights.expect_dense();

  const auto token_bytes = static_cast<int64_t>(shape.index_bytes_per_token());
  op.cache.expect_type({Element::kByte, Element::kFloat8});
  if (op.cache.rank == 3) {
    op.cache.expect_shape({kAny, kAny, token_bytes});
  } else {
    op.cache.expect_shape({kAny, kAny, 1, token_bytes});
  }
  op.cache.expect_dense();
  const int32_t page_shift = page_shift_of(op.cache);
  op.cache.expect(page_shift >= 2 && op.cache.elements() < int64_t{1} << 37,
                  "have pages of at least 4 tokens, and under 128 GiB");

  op.out.expect_type({Element::kFloat32});
  const TokenRows out_rows = op.out.expect_aligned_rows(rows.count, {kAny});
  op.out.expect(op.out.size(-1) % kIndexTileKeys == 0, "have a multiple of 64 columns");
  op.out.expect(op.out.elements() < int64_t{1} << 36, "have fewer than 2^36 elements");
  SpanLists lists{.sequences = sequences_of(op.batch, rows, page_shift)};
  lists.sequences.longest = std::min(lists.sequences.longest, op.out.size(-1));
  if (op.out.elements() == 0) return;

  const Visit visit(caller);
  const bool decoding = lists.sequences.each == 1;
  lists.group_tokens = decoding ? 1 : std::min(kMostIndexGroupTokens, kIndexGroupHeads / shape.index_heads);
  lists.blocks = visit.device().multiprocessors();
  lists.spans = visit.carve([&](Carver& carver) {
    return carver.take<ScoreSpan>(lists.blocks + lists.sequences.runs(lists.group_tokens));
  });
  make_lists(visit.device(), lists);
  score_index(visit.device(), {.shape = shape,
                               .cache = op.cache.data,
                               .queries = {op.queries.as<uint8_t>(), op.weights.as<float>()},
                               .step = {.shape = {.token_rows = rows.count},
                                        .page_shift = page_shift,
                                        .pages = op.batch.block_table.as<int32_t>()},
                               .wave = {.spans = lists.spans,
                                        .decoding = decoding,
                                        .scores = op.out.as<float>(),
                                        .row_stride = out_rows.stride}});
  visit.submit();
}

void choose_keys(Caller& caller, const KeyChoice& op) {
  // Without a table, all positions lie in one page, numbered zero.
  constexpr int32_t kWidestShift = 30;
  op.scores.expect_type({Element::kFloat32});
  const TokenRows rows = op.scores.expect_aligned_rows(kAny, {kAny});
  op.out.expect_type({Element::kInt32});
  op.out.expect_rows(rows.count, {kAny});
  op.out.expect_contiguous();
  const auto page_size = static_cast<uint64_t>(op.page_size);
  if (!std::has_single_bit(page_size) || page_size > 1 << kWidestShift)
    reject("page_size", "`page_size` must be a power of two; it is {}", op.page_size);
  const Argument& table = op.batch.block_table;
  const int32_t page_shift = table.given ? std::countr_zero(page_size) : kWidestShift;
  RowLists lists{.sequences = sequences_of(op.batch, rows, page_shift),
                 .top_k = op.out.size(-1),
                 .pages = table.as<int32_t>(),
                 .page_shift = page_shift,
                 .selection = op.out.as<int32_t>()};
  op.out.expect(lists.top_k <= 1 << 16, "have at most 65,536 columns");
  lists.sequences.longest = std::min(lists.sequences.longest, op.scores.size(-1));
  if (op.out.elements() == 0) return;

  const Visit visit(caller);
  const TopKWorkspace workspace = visit.carve([&](Carver& carver) {
    lists.rows = carver.take<IndexRow>(rows.count);
    lists.only_page = carver.take<int32_t>(1);
    return lay_out_top_k(carver, visit.device(), lists.top_k);
  });
  lists.counters = workspace.arrivals;
  lists.counter_count = visit.device().multiprocessors();
  make_lists(visit.device(), lists);
  if (lists.sequences.longest <= lists.top_k) return visit.submit();
  portable::select_top_k(visit.device(), {.wave = {.rows = lists.rows,
                                                   .row_count = rows.count,
                                                   .most_keys = lists.sequences.longest,
                                                   .scores = op.scores.as<float>(),
                                                   .row_stride = rows.stride},
                                          .pages = table.given ? lists.pages : lists.only_page,
                                          .page_shift = page_shift,
                                          .top_k = lists.top_k,
                                          .selection = lists.selection,
                                          .workspace = workspace});
  visit.submit();
}

}  // namespace katydid::cuda::library
