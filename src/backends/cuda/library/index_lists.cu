#include "backends/cuda/library/index_lists.h"
#include "backends/cuda/library/listing.cuh"

namespace katydid::cuda::library {
namespace {

// Lays the groups' tiles end to end and cuts that line evenly. Only a group's first span can start within a
// block's share, and those follow the blocks' own in the order of their groups.
__global__ __launch_bounds__(kListThreads) void span_lists_kernel(const __grid_constant__ SpanLists lists) {
  wait_for_predecessor();
  const int places = lists.sequences.runs(lists.group_tokens);
  int total = 0;
  for_each_in_step(places, [&](int index) {
    total += divide_up(run_at(lists.sequences, index, lists.group_tokens).keys(), kIndexTileKeys);
  });
  total = block_reduce(total, Sum{});
  const int share = max(1, divide_up(total, lists.blocks));
  const int busy = divide_up(total, share);
  fill(lists.spans + busy, lists.blocks - busy);

  Numbering line;
  Numbering groups;
  for_each_in_step(places, [&](int index) {
    const TokenRun run = run_at(lists.sequences, index, lists.group_tokens);
    const int tiles = divide_up(run.keys(), kIndexTileKeys);
    const int start = line.take(tiles);
    const int own_place = lists.blocks + groups.take(tiles > 0);
    for (int first = start; first < start + tiles;) {
      const int block = first / share;
      const int block_end = min((block + 1) * share, total);
      const int end = min(block_end, start + tiles);
      lists.spans[first == block * share ? block : own_place] = {.token_row = run.token_row,
                                                                 .tokens = run.tokens,
                                                                 .keys = run.keys(),
                                                                 .first_page = run.first_page,
                                                                 .first_tile = first - start,
                                                                 .end_tile = end - start,
                                                                 .score_tile = run.token_row,
                                                                 .next = end < block_end ? own_place + 1 : 0};
      first = end;
    }
  });
}

constexpr int kRowThreads = 256;

__global__ __launch_bounds__(kRowThreads) void row_lists_kernel(const __grid_constant__ RowLists lists) {
  wait_for_predecessor();
  const int token = static_cast<int>(blockIdx.x);
  if (token == 0) {
    for (int index = threadIdx.x; index < lists.counter_count; index += kRowThreads)
      lists.counters[index] = 0;
    if (threadIdx.x == 0) *lists.only_page = 0;
  }
  const TokenRun run = run_at(lists.sequences, token, 1);
  const bool selects = run.keys() > lists.top_k;
  if (threadIdx.x == 0) lists.rows[token] = {token, selects ? run.keys() : 0, run.first_page, token};
  if (selects) return;
#pragma unroll 4
  for (int position = threadIdx.x; position < lists.top_k; position += kRowThreads) {
    int slot = position < run.keys() ? position : -1;
    if (slot >= 0 && lists.pages != nullptr) {
      slot = __ldg(lists.pages + run.first_page + (position >> lists.page_shift)) << lists.page_shift |
             (position & ((1 << lists.page_shift) - 1));
    }
    lists.selection[int64_t{token} * lists.top_k + position] = slot;
  }
}

}  // namespace

void make_lists(const Device& device, const SpanLists& lists) {
  launch(device, span_lists_kernel, {dim3(1), kListThreads}, lists);
  device.follow_foreign_work();
}

void make_lists(const Device& device, const RowLists& lists) {
  launch(device, row_lists_kernel, {dim3(lists.sequences.tokens), kRowThreads}, lists);
  device.follow_foreign_work();
}

}  // namespace katydid::cuda::library
