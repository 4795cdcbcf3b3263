#include <algorithm>
#include <cmath>

#include "backends/cuda/attention.h"
#include "backends/cuda/hopper/attention.h"
#include "backends/cuda/library/attention_lists.h"
#include "backends/cuda/library/visit.h"
#include "base/error.h"

namespace katydid::cuda::library {
namespace {

PagedCache checked_cache(const Argument& keys, const Argument& values) {
  keys.expect_type({Element::kBFloat16, Element::kFloat8});
  keys.expect_shape({kAny, kAny, kAny, kAny});
  const int32_t bytes = keys.element_bytes();
  keys.expect(keys.size(2) > 0 && keys.size(3) > 0 && keys.size(3) <= 256 && keys.size(3) * bytes % 16 == 0,
              "have heads of up to 256 channels, which fill a multiple of 16 bytes");
  const int32_t page_shift = page_shift_of(keys);
  keys.expect_contiguous(3);
  keys.expect_aligned();
  for (int32_t dimension = 0; dimension < 3; ++dimension) {
    const int64_t stride = keys.stride(dimension) * bytes;
    keys.expect(
        stride > 0 && stride % 16 == 0 && stride * (dimension == 0 ? 1 : keys.size(dimension)) < 1 << 30,
        "have strides that are positive multiples of 16 bytes, and pages that span less than 1 GiB");
  }
  values.expect_type({keys.type});
  values.expect_shape({keys.size(0), keys.size(1), keys.size(2), keys.size(3)});
  values.expect(values.strides == keys.strides, "have the strides of k_cache");
  values.expect_aligned();
  const PagedCache cache{
      .data = keys.data,
      .value_offset = reinterpret_cast<intptr_t>(values.data) - reinterpret_cast<intptr_t>(keys.data),
      .page_stride = static_cast<int32_t>(keys.stride(0) * bytes),
      .head_stride = static_cast<int32_t>(keys.stride(2) * bytes),
      .token_stride = static_cast<int32_t>(keys.stride(1) * bytes),
      .row_bytes = keys.size(3) * bytes,
      .page_shift = page_shift};
  keys.expect(int64_t{keys.size(0)} * cache.page_stride / cache.common_stride() < 1 << 30,
              "span less than 2^30 times the greatest common divisor of its strides");
  return cache;
}

Attention checked_attention(const PagedAttention& op, const TokenRows& rows) {
  const AttentionShape shape{op.queries.size(-2), op.keys.size(2), op.keys.size(3),
                             op.keys.type == Element::kFloat8};
  if (shape.query_heads == 0 || shape.query_heads % shape.key_value_heads != 0)
    op.queries.refuse(formatted("have a multiple of k_cache's {} heads", shape.key_value_heads));
  op.queries.expect(rows.stride % shape.head_size == 0, "have its tokens a whole number of heads apart");
  op.out.expect_type({Element::kBFloat16});
  op.out.expect_rows(rows.count, {shape.query_heads, shape.head_size});
  op.out.expect_dense();
  if (op.sinks.given) {
    op.sinks.expect_type({Element::kFloat32});
    op.sinks.expect_shape({shape.query_heads});
    op.sinks.expect_contiguous();
  }
  if (op.window && *op.window < 1)
    reject("window", "`window` must be positive or None; it is {}", *op.window);
  const auto cache_scale = [&](const char* name, double scale) {
    if (!shape.float8_cache && scale != 1) reject(name, "`{}` must be 1 unless the cache is FP8", name);
    return positive_scale(name, scale);
  };
  return {.qkv = {op.queries.data, DType::kBFloat16, rows.count, rows.stride},
          .shape = shape,
          .scale = positive_scale("softmax_scale", op.softmax_scale.value_or(1 / std::sqrt(shape.head_size))),
          .window = static_cast<int32_t>(std::min<int64_t>(op.window.value_or(0), 1 << 30)),
          .out = {op.out.data, DType::kBFloat16, rows.count, shape.query_heads * shape.head_size},
          .sinks = op.sinks.as<float>(),
          .key_scale = cache_scale("k_scale", op.key_scale),
          .value_scale = cache_scale("v_scale", op.value_scale)};
}

void size_decodes(const Device& device, const AttentionShape& shape, AttentionLists& lists) {
  const int32_t wave =
      std::max(1, kDecodeBlocksPerMultiprocessor * device.multiprocessors() / shape.key_value_heads);
  // The works are not sorted, so where they would fill a wave badly they are cut for several.
  lists.shares = 2 * lists.sequences.tokens > wave ? 3 * wave : wave;
  lists.fewest_keys = kFewestDecodeKeys;
  lists.most_splits = kMostDecodeSplits;
  lists.counter_count = lists.shares * shape.query_heads;
}

void size_tiles(const Device& device, const AttentionShape& shape, AttentionLists& lists) {
  lists.tile_tokens = std::max(1, kPrefillTileRows / (shape.query_heads / shape.key_value_heads));
  lists.shares = std::max(1, device.multiprocessors() / shape.key_value_heads);
  lists.fewest_keys = kFewestPrefillKeys;
  lists.most_splits = kMostPrefillSplits;
  // The last one hands out tickets.
  lists.counter_count = lists.shares * shape.key_value_heads * hopper::kAttentionWarps + 1;
}

}  // namespace

void attend(Caller& caller, const PagedAttention& op) {
  const PagedCache cache = checked_cache(op.keys, op.values);
  op.queries.expect_type({Element::kBFloat16});
  const TokenRows rows = op.queries.expect_aligned_rows(kAny, {kAny, op.keys.size(3)});
  Attention attention = checked_attention(op, rows);
  const AttentionShape& shape = attention.shape;
  AttentionLists lists{.sequences = sequences_of(op.batch, rows, cache.page_shift),
                       .out = attention.out,
                       .window = attention.window,
                       .key_bytes = 2 * cache.row_bytes,
                       .queries = attention.qkv};
  if (rows.count == 0) return;

  const Visit visit(caller);
  const Device& device = visit.device();
  const bool decoding = lists.sequences.starts == nullptr && lists.sequences.each <= kMostTokensToDecode;
  (decoding ? size_decodes : size_tiles)(device, shape, lists);
  const size_t share_floats = decoding ? shape.query_heads * (shape.head_size + portable::kPartialExtra)
                                       : shape.key_value_heads * hopper::partial_floats(shape.head_size);
  float* partials = visit.carve([&](Carver& carver) {
    lists.works = carver.take<AttentionWork>(lists.room());
    lists.summary = carver.take<WorkSummary>(1);
    lists.counters = carver.take<uint32_t>(lists.counter_count);
    if (shape.float8_cache) lists.narrow_queries = carver.take<uint16_t>(attention.out.elements());
    return carver.take<float>(lists.shares * share_floats);
  });
  make_lists(device, lists);

  if (shape.float8_cache)
    attention.qkv = {lists.narrow_queries, DType::kFloat16, rows.count, attention.out.columns};
  const WorkList list{lists.works, lists.summary, lists.room(), lists.tile_tokens};
  const StepPlan plan{.page_shift = cache.page_shift,
                      .decodes = list,
                      .one_token_each = lists.sequences.each == 1,
                      .pages = op.batch.block_table.as<int32_t>()};
  const portable::AttentionWorkspace workspace{lists.counters, partials};
  if (decoding) {
    portable::attend_decodes(device, attention, cache, plan, /*prepare=*/false, workspace);
  } else {
    attend_tiles(device, attention, cache, plan, list, workspace, lists.counters + lists.counter_count - 1);
  }
  visit.submit();
}

}  // namespace katydid::cuda::library
