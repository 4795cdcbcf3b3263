#include <algorithm>

#include "backends/cuda/hopper/latent_launch.h"
#include "backends/cuda/library/attention_lists.h"
#include "backends/cuda/library/visit.h"
#include "base/error.h"

namespace katydid::cuda::library {
namespace {

constexpr int32_t kChannels = kMaxLatentRank + kMaxLatentRotarySize;

// Also checks the cache, but for its leading dimensions.
LatentHeads checked_heads(const LatentQueries& op, TokenRows& rows) {
  op.queries.expect_type({Element::kBFloat16});
  rows = op.queries.expect_aligned_rows(kAny, {kAny, kChannels});
  const LatentShape shape{op.queries.size(-2), kMaxLatentRank, kMaxLatentRotarySize,
                          op.cache.type != Element::kBFloat16};
  op.queries.expect(shape.heads >= 1 && shape.heads <= hopper::kMostLatentHeads, "have from 1 to 256 heads");
  op.cache.expect_type({Element::kBFloat16, Element::kFloat8, Element::kByte});
  op.cache.expect(
      op.cache.rank >= 2 && op.cache.elements() > 0 &&
          size_t{1} * op.cache.size(-1) * op.cache.element_bytes() == shape.cache_bytes_per_token(),
      "hold tokens of 576 bfloat16 values or of 656 bytes, in its last dimension");
  op.cache.expect(op.cache.rank < 4 || op.cache.size(2) == 1, "have one head");
  op.cache.expect_dense();
  op.out.expect_type({Element::kBFloat16});
  op.out.expect_rows(rows.count, {shape.heads, kMaxLatentRank});
  op.out.expect_dense();
  const Tensor queries{op.queries.data, DType::kBFloat16, rows.count, rows.stride};
  return {.shape = shape,
          .absorbed = queries,
          .queries = queries,
          .query_stride = kChannels,
          .scale = positive_scale("softmax_scale", op.softmax_scale),
          .cache = op.cache.data,
          .out = {op.out.data, DType::kBFloat16, rows.count, shape.heads * kMaxLatentRank}};
}

// With `slots`, the sequences and their pages are what that leaves.
void attend(Caller& caller, [[maybe_unused]] hopper::LatentArguments arguments,
            [[maybe_unused]] const Sequences& sequences, [[maybe_unused]] std::optional<SlotLists> slots) {
  const Visit visit(caller);
  const Device& device = visit.device();
  if (!device.hopper()) fail("MLA needs a Hopper GPU and a build for sm_90a, and this is {}", device.name());
  if constexpr (KATYDID_HOPPER) {
    const int32_t tile_heads = hopper::choose_tile_heads(arguments.heads.shape.heads, sequences.tokens);
    arguments.head_tiles = divide_up(arguments.heads.shape.heads, tile_heads);
    LatentLists lists{.sequences = sequences,
                      .out = arguments.heads.out,
                      .lanes = device.multiprocessors() / arguments.head_tiles,
                      .counter_count = 2 * device.multiprocessors()};
    visit.carve([&](Carver& carver) {
      arguments.partials = hopper::lay_out_partials(carver, device);
      lists.work = carver.take<hopper::LatentWork>(sequences.tokens + lists.lanes);
      lists.lane_starts = carver.take<int32_t>(lists.lanes + 1);
      lists.rotary_table = carver.take<float>(kMaxLatentRotarySize);
      if (!slots) return;
      arguments.pages = slots->slots = carver.take<int32_t>(size_t{1} * slots->tokens * slots->top_k);
      lists.sequences.lengths = slots->lengths = carver.take<int32_t>(slots->tokens);
    });
    lists.counters = arguments.partials.arrivals;
    if (slots) make_lists(device, *slots);
    make_lists(device, lists);
    arguments.heads.rotary_table = lists.rotary_table;
    arguments.lane_starts = lists.lane_starts;
    arguments.work = lists.work;
    arguments.absorbed_stride = kChannels;
    hopper::launch_latent_attention(device, arguments, tile_heads, lists.lanes * arguments.head_tiles);
    visit.submit();
  }
}

}  // namespace

void attend_to_latents(Caller& caller, const LatentQueries& op, const PagedBatch& batch) {
  TokenRows rows;
  const LatentHeads heads = checked_heads(op, rows);
  op.cache.expect(op.cache.rank >= 3, "have dimensions for its pages and for their tokens");
  const int32_t page_shift = page_shift_of(op.cache);
  const Sequences sequences = sequences_of(batch, rows, page_shift);
  op.queries.expect(int64_t{rows.count} * (2 + sequences.longest / hopper::kBlockKeys) < 1 << 30,
                    "have fewer tokens, for so wide a block_table");
  if (rows.count == 0) return;
  attend(caller,
         {.heads = heads,
          .pages = batch.block_table.as<int32_t>(),
          .page_shift = page_shift,
          .reads_keys_once = sequences.each == 1},
         sequences, std::nullopt);
}

void attend_to_chosen_latents(Caller& caller, const LatentQueries& op, const Argument& indices) {
  TokenRows rows;
  const LatentHeads heads = checked_heads(op, rows);
  const int64_t slots = op.cache.elements() / op.cache.size(-1);
  op.cache.expect(slots <= INT32_MAX, "have fewer than 2^31 tokens");
  indices.expect_type({Element::kInt32});
  const TokenRows index_rows = indices.expect_rows(rows.count, {kAny});
  indices.expect(indices.elements() < 1 << 29, "have fewer than 2^29 entries");
  const int32_t top_k = indices.size(-1);
  if (rows.count == 0) return;
  attend(caller, {.heads = heads, .page_shift = 0, .reads_keys_once = rows.sequences == rows.count},
         {.count = rows.count, .tokens = rows.count, .each = 1, .longest = top_k, .table_stride = top_k},
         SlotLists{indices.as<int32_t>(), index_rows.stride, rows.count, top_k, static_cast<int32_t>(slots)});
}

}  // namespace katydid::cuda::library
