#include "backends/cuda/paged_cache.cuh"
#include "backends/cuda/portable/attention.h"
#include "backends/cuda/portable/head_part.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = 128;

struct Arguments {
  Attention op;
  PagedCache cache;
  StepPlan plan;
  int head_lanes;
  int token_blocks;
};

template <bool kFloat8>
__global__ __launch_bounds__(kThreads) void rotate_kernel(const __grid_constant__ Arguments arguments) {
  const Attention& op = arguments.op;
  const AttentionShape& shape = op.shape;
  const int row = blockIdx.x / arguments.token_blocks;
  const int head = (blockIdx.x % arguments.token_blocks * kThreads + threadIdx.x) / arguments.head_lanes;
  const bool exists = head < shape.query_heads + 2 * shape.key_value_heads;
  release_successor();
  const TokenPlace place = arguments.plan.places[row];
  HeadPart part(op, arguments.head_lanes, place.position);
  wait_for_predecessor();
  part.prepare(row, head, exists);
  if (!exists || place.page < 0) return;
  void* query = op.qkv.as<BFloat16>() + int64_t{row} * op.qkv.columns + head * shape.head_size;
  const PagedCache& cache = arguments.cache;
  part.store<kFloat8>(
      head < shape.query_heads ? query : cache.at(place.page, head - shape.query_heads, place.position));
}

}  // namespace

void rotate_and_store(const Device& device, const Attention& op, const StepPlan& plan) {
  const int head_lanes = HeadPart::lanes(op);
  const int token_blocks =
      divide_up((op.shape.query_heads + 2 * op.shape.key_value_heads) * head_lanes, kThreads);
  launch(device, op.shape.float8_cache ? rotate_kernel<true> : rotate_kernel<false>,
         {dim3(op.qkv.rows * token_blocks), kThreads},
         Arguments{op, PagedCache::of(op, plan.page_shift), plan, head_lanes, token_blocks});
}

}  // namespace katydid::cuda::portable
