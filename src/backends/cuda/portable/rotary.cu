#include <bit>

#include "backends/cuda/paged_cache.cuh"
#include "backends/cuda/portable/attention.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kChunk = 8;  // channels to a thread
constexpr int kThreads = 256;

struct Arguments {
  Attention op;
  StepPlan plan;
  int head_lanes;  // threads to a head: a power of two
};

__global__ __launch_bounds__(kThreads) void rotate_kernel(const __grid_constant__ Arguments arguments) {
  // A channel's partner may be in any other thread's chunk. The spare column spreads them over the banks.
  __shared__ float chunks[kThreads][kChunk + 1];
  release_and_wait();
  const Attention& op = arguments.op;
  const AttentionShape& shape = op.shape;
  const TokenPlace place = arguments.plan.places[blockIdx.x];
  if (place.page < 0) return;

  const int head = (blockIdx.y * kThreads + threadIdx.x) / arguments.head_lanes;
  const int lane = threadIdx.x & (arguments.head_lanes - 1);
  const int channel = lane * kChunk;
  const bool exists = head < shape.query_heads + 2 * shape.key_value_heads && channel < shape.head_size;
  const bool query = head < shape.query_heads;
  const bool rotated = exists && head < shape.query_heads + shape.key_value_heads;
  BFloat16* source =
      op.qkv.as<BFloat16>() + int64_t{blockIdx.x} * op.qkv.columns + head * shape.head_size + channel;
  Floats<kChunk> values = exists ? load_floats<kChunk>(source) : Floats<kChunk>{};

  const int half = op.rotary_size / 2;
  const auto* angles = reinterpret_cast<const float2*>(op.rotary_table) + int64_t{place.position} * half;
  float2 turns[kChunk];
#pragma unroll
  for (int index = 0; index < kChunk; ++index) {
    const int own = channel + index;
    if (rotated && own < op.rotary_size) turns[index] = angles[own < half ? own : own - half];
  }

  if (op.query_gain != nullptr) {
    float squares = 0;
#pragma unroll
    for (int index = 0; index < kChunk; ++index) squares += values[index] * values[index];
    squares = warp_reduce(squares, Sum{}, arguments.head_lanes);
    if (rotated) {
      const float scale = rsqrtf(squares / static_cast<float>(shape.head_size) + op.norm_epsilon);
      const Floats<kChunk> gains = load_floats<kChunk>((query ? op.query_gain : op.key_gain) + channel);
#pragma unroll
      for (int index = 0; index < kChunk; ++index) values[index] *= scale * gains[index];
    }
  }

#pragma unroll
  for (int index = 0; index < kChunk; ++index) chunks[threadIdx.x][index] = values[index];
  __syncwarp();
#pragma unroll
  for (int index = 0; index < kChunk; ++index) {
    const int own = channel + index;
    if (!rotated || own >= op.rotary_size) continue;
    const int other = own < half ? own + half : own - half;
    const float partner = chunks[threadIdx.x - lane + other / kChunk][other % kChunk];
    values[index] = values[index] * turns[index].x + (own < half ? -partner : partner) * turns[index].y;
  }

  if (!exists) return;
  const PagedCache cache(op, arguments.plan.page_shift);
  store_floats(query ? source : cache.at(place.page, head - shape.query_heads, place.position) + channel,
               values);
}

}  // namespace

void rotate_and_store(const Device& device, const Attention& op, const StepPlan& plan) {
  const auto head_lanes = static_cast<int>(std::bit_ceil(static_cast<uint32_t>(op.shape.head_size / kChunk)));
  const int heads = op.shape.query_heads + 2 * op.shape.key_value_heads;
  launch(device, rotate_kernel, {dim3(op.qkv.rows, divide_up(heads * head_lanes, kThreads)), kThreads},
         Arguments{op, plan, head_lanes});
}

}  // namespace katydid::cuda::portable
