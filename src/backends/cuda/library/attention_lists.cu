// The first block makes the lists, and the others see to the tokens' rows.

#include <algorithm>

#include "backends/cuda/library/attention_lists.h"
#include "backends/cuda/library/listing.cuh"
#include "ops/latent_ops.h"

namespace katydid::cuda::library {
namespace {

constexpr int kChunk = 8;  // elements in 16 bytes

__device__ int row_thread() { return static_cast<int>((blockIdx.x - 1) * kListThreads + threadIdx.x); }
__device__ int row_threads() { return static_cast<int>((gridDim.x - 1) * kListThreads); }

LaunchShape shape_for(const Device& device, int64_t row_threads) {
  const int64_t blocks = std::min<int64_t>(divide_up(row_threads, kListThreads), device.multiprocessors());
  return {dim3(1 + blocks), kListThreads};
}

__device__ void clear_rows_without_keys(const Sequences& sequences, const Tensor& out) {
  const int chunks = out.columns / kChunk;
  for (int token = row_thread() / 32; token < sequences.tokens; token += row_threads() / 32) {
    if (run_at(sequences, token, 1).tokens > 0) continue;
    for (int chunk = lane_index(); chunk < chunks; chunk += 32)
      out.as<uint4>()[int64_t{token} * chunks + chunk] = {};
  }
}

__device__ void narrow_queries(const AttentionLists& lists) {
  const int chunks = lists.out.columns / kChunk;
  for (int64_t index = row_thread(); index < int64_t{lists.out.rows} * chunks; index += row_threads()) {
    const BFloat16* source =
        lists.queries.as<BFloat16>() + index / chunks * lists.queries.columns + index % chunks * kChunk;
    store_floats<true>(static_cast<__half*>(lists.narrow_queries) + index * kChunk,
                       load_floats<kChunk, true>(source));
  }
}

__global__ __launch_bounds__(kListThreads) void attention_lists_kernel(
    const __grid_constant__ AttentionLists lists) {
  wait_for_predecessor();
  if (blockIdx.x > 0) {
    if (lists.narrow_queries != nullptr) narrow_queries(lists);
    return clear_rows_without_keys(lists.sequences, lists.out);
  }
  fill(lists.counters, lists.counter_count);
  const int places = lists.sequences.runs(lists.tile_tokens);
  // Backwards, so that each sequence ends with its shortest tile.
  const auto tile_at = [&](int index) {
    return run_at(lists.sequences, places - 1 - index, lists.tile_tokens);
  };
  const auto keys_of = [&](const TokenRun& run) {
    return lists.window > 0 ? min(run.position, lists.window - 1) + run.tokens : run.keys();
  };
  long long all_keys = 0;
  int longest = 1;
  for_each_in_step(places, [&](int index) {
    const TokenRun run = tile_at(index);
    all_keys += keys_of(run);
    longest = max(longest, run.length);
  });
  all_keys = block_reduce(all_keys, Sum{});
  longest = block_reduce(longest, Largest{});
  const int share = static_cast<int>(min(
      max(divide_up(all_keys, lists.shares), static_cast<long long>(lists.fewest_keys)), 1LL * INT32_MAX));

  Numbering works;
  Numbering partials;
  for_each_in_step(places, [&](int index) {
    const TokenRun run = tile_at(index);
    const int splits = run.tokens > 0 ? max(1, min(keys_of(run) / share, lists.most_splits)) : 0;
    AttentionWork* work = lists.works + works.take(splits);
    const int first_partial = partials.take(splits > 1 ? splits : 0);
    for (int split = 0; split < splits; ++split) {
      work[split] = {run.token_row, run.position, run.first_page, run.length,
                     run.tokens,    split,        splits,         first_partial};
    }
  });
  fill(lists.works + works.taken(), lists.room() - works.taken());
  const int heads = max(1, static_cast<int>(kCachedBytes) / lists.key_bytes / longest);
  if (threadIdx.x == 0) *lists.summary = {works.taken(), 1 << (31 - __clz(heads))};
}

// Lays the tokens end to end, each with its start and then its blocks of keys, and cuts that line into lanes.
__global__ __launch_bounds__(kListThreads) void latent_lists_kernel(
    const __grid_constant__ LatentLists lists) {
  using hopper::kBlockKeys;
  using hopper::kMergeCost;
  using hopper::kStartCost;
  __shared__ int lane_works[kListThreads];
  wait_for_predecessor();
  if (blockIdx.x > 0) return clear_rows_without_keys(lists.sequences, lists.out);
  fill(lists.counters, lists.counter_count);
  if (threadIdx.x < kMaxLatentRotarySize)
    lists.rotary_table[threadIdx.x] = threadIdx.x % 2 == 0 ? 1.0F : 0.0F;
  lane_works[threadIdx.x] = 0;

  // Neighbouring tokens read much the same keys, so they go to different lanes and run at the same time.
  const int rounds = divide_up(lists.sequences.tokens, lists.lanes);
  const int places = rounds * lists.lanes;
  const auto token_at = [&](int index) {
    return run_at(lists.sequences, index < places ? index % rounds * lists.lanes + index / rounds : -1, 1);
  };
  const auto cost_of = [](const TokenRun& run) {
    return run.tokens > 0 ? kStartCost + divide_up(run.keys(), kBlockKeys) : 0;
  };
  int total = 0;
  int dearest = 0;
  for_each_in_step(places, [&](int index) {
    const int cost = cost_of(token_at(index));
    total += cost;
    dearest = max(dearest, cost);
  });
  total = block_reduce(total, Sum{});
  dearest = block_reduce(dearest, Largest{});
  int budget = max(kStartCost + 1, divide_up(total, lists.lanes));
  const bool lane_each = rounds == 1 && dearest <= budget + kMergeCost;
  if (lane_each) budget = max(budget, dearest);

  Numbering line;
  Numbering works;
  for_each_in_step(places, [&](int index) {
    const TokenRun run = token_at(index);
    const int blocks = divide_up(run.keys(), kBlockKeys);
    const int start = line.take(lane_each && blocks > 0 ? budget : cost_of(run)) + kStartCost;
    const int first_lane = start / budget;
    const int splits = blocks > 0 ? (start + blocks - 1) / budget - first_lane + 1 : 0;
    hopper::LatentWork* work = lists.work + works.take(splits);
    for (int split = 0; split < splits; ++split) {
      const int first_block = (first_lane + split) * budget - start;
      atomicAdd(lane_works + first_lane + split, 1);
      // No two split tokens start in one lane, and the next starts no sooner than this one ends.
      work[split] = {.token_row = run.token_row,
                     .first_key = max(0, first_block) * kBlockKeys,
                     .end_key = split + 1 == splits ? run.keys() : (first_block + budget) * kBlockKeys,
                     .first_page = run.first_page,
                     .split = split,
                     .splits = splits,
                     .first_partial = 2 * first_lane};
    }
  });
  __syncthreads();
  const int lane_start = Numbering().take(lane_works[threadIdx.x]);
  if (threadIdx.x <= lists.lanes) lists.lane_starts[threadIdx.x] = lane_start;
}

__global__ __launch_bounds__(kListThreads) void slot_lists_kernel(const __grid_constant__ SlotLists lists) {
  release_and_wait();
  const int32_t* indices = lists.indices + int64_t{blockIdx.x} * lists.index_stride;
  int32_t* slots = lists.slots + int64_t{blockIdx.x} * lists.top_k;
  Numbering places;
  for_each_in_step(lists.top_k, [&](int index) {
    const int slot = index < lists.top_k ? indices[index] : -1;
    const bool exists = slot >= 0 && slot < lists.slot_count;
    const int place = places.take(exists);
    if (exists) slots[place] = slot;
  });
  if (threadIdx.x == 0) lists.lengths[blockIdx.x] = places.taken();
}

}  // namespace

void make_lists(const Device& device, const AttentionLists& lists) {
  const int threads_each = lists.narrow_queries != nullptr ? std::max(32, lists.out.columns / kChunk) : 32;
  launch(device, attention_lists_kernel, shape_for(device, int64_t{lists.out.rows} * threads_each), lists);
  device.follow_foreign_work();
}

void make_lists(const Device& device, const LatentLists& lists) {
  launch(device, latent_lists_kernel, shape_for(device, int64_t{lists.out.rows} * 32), lists);
  device.follow_foreign_work();
}

void make_lists(const Device& device, const SlotLists& lists) {
  launch(device, slot_lists_kernel, {dim3(lists.tokens), kListThreads}, lists);
}

}  // namespace katydid::cuda::library
