// Normalises, rotates, mixes and quantises index keys and queries. Neighbouring lanes share a vector.

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/cuda/portable/index_common.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kChunk = 8;  // channels to a thread
constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;

struct Arguments {
  LatentShape shape;
  Indexer indexer;
  const float* rotary_table;
  StepPlan step;
  const RowGroup* scored;
  IndexKeys keys;
  const BFloat16* queries;
  PreparedQueries out;
  int lane_shift;  // log2 of the threads to a vector
  int key_blocks;  // the first blocks; the others take queries
  float mix_scale;
  float weight_scale;

  __device__ int lanes() const { return 1 << lane_shift; }
  __device__ int channel() const { return static_cast<int>(threadIdx.x & (lanes() - 1)) * kChunk; }

  // Rows are aligned for quads only if the heads come in fours.
  template <int kCount>
  __device__ __forceinline__ Floats<kCount> load_sums(int row, int column, bool wanted) const {
    constexpr int kAtOnce = 8;
    const int width = shape.index_size + shape.index_heads;
    const float* source = keys.sums + int64_t{row} * width + column;
    const int stride = step.shape.token_rows * width;
    const int parts = wanted ? keys.parts : 0;
    Floats<kCount> total = {};
    if (kCount > 1 && width % 4 == 0 && keys.parts <= kAtOnce) {
#pragma unroll
      for (int index = 0; index < kAtOnce * kCount; index += 4) {
        const int part = index / kCount;
        const float4 quad =
            part < parts ? __ldcg(reinterpret_cast<const float4*>(source + part * stride + index % kCount))
                         : float4{};
        total[index % kCount] += quad.x;
        total[(index + 1) % kCount] += quad.y;
        total[(index + 2) % kCount] += quad.z;
        total[(index + 3) % kCount] += quad.w;
      }
      return total;
    }
#pragma unroll(kCount == 1 ? kAtOnce : 1)
    for (int part = 0; part < parts; ++part) {
#pragma unroll
      for (int index = 0; index < kCount; ++index) total[index] += __ldcg(source + part * stride + index);
    }
    return total;
  }
};

// Cosines and sines for a thread's channels: a pair for each if they turn with another thread's, and
// otherwise one for every two.
struct Turns {
  Floats<kChunk> first = {};
  Floats<kChunk> second = {};

  __device__ __forceinline__ Turns(const Arguments& arguments, int position) {
    const int size = arguments.shape.rotary_size;
    const int channel = arguments.channel();
    if (channel >= size) return;
    const float* angles = arguments.rotary_table + int64_t{position} * size;
    if (arguments.indexer.pairs == RotaryPairs::kHalves) {
      angles += 2 * channel - (channel < size / 2 ? 0 : size);
      second = load_floats<kChunk>(angles + kChunk);
    } else {
      angles += channel;
    }
    first = load_floats<kChunk>(angles);
  }
};

__device__ __forceinline__ void rotate(const Arguments& arguments, const Turns& turns,
                                       Floats<kChunk>& values) {
  const int size = arguments.shape.rotary_size;
  const int channel = arguments.channel();
  if (arguments.indexer.pairs == RotaryPairs::kHalves) {
    const bool low = channel < size / 2;
    const int other = lane_index() + (low ? 1 : -1) * (size / 2 / kChunk);
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      const float partner = __shfl_sync(kWholeWarp, values[index], other);
      const Floats<kChunk>& turn = index < kChunk / 2 ? turns.first : turns.second;
      const int cosine = 2 * index % kChunk;
      if (channel < size)
        values[index] = values[index] * turn[cosine] + (low ? -partner : partner) * turn[cosine + 1];
    }
  } else if (channel < size) {
#pragma unroll
    for (int index = 0; index < kChunk; index += 2) {
      const float even = values[index];
      const float odd = values[index + 1];
      values[index] = even * turns.first[index] - odd * turns.first[index + 1];
      values[index + 1] = even * turns.first[index + 1] + odd * turns.first[index];
    }
  }
}

// Step 3 of Indexer. Leaves the values ready to be rounded to FP8, and returns their scale.
__device__ __forceinline__ float mix_and_scale(const Arguments& arguments, Floats<kChunk>& values) {
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      if ((index & distance) != 0) continue;
      const float high = values[index + distance];
      values[index + distance] = values[index] - high;
      values[index] += high;
    }
  }
  for (int distance = 1; distance < arguments.lanes(); distance *= 2) {
    const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (int index = 0; index < kChunk; ++index)
      values[index] = sign * values[index] + __shfl_xor_sync(kWholeWarp, values[index], distance);
  }
  float largest = 0;
#pragma unroll
  for (int index = 0; index < kChunk; ++index) {
    values[index] = static_cast<float>(static_cast<BFloat16>(values[index] * arguments.mix_scale));
    largest = LargestMagnitude{}(largest, values[index]);
  }
  const IndexScale scale(warp_reduce(largest, LargestMagnitude{}, arguments.lanes()));
#pragma unroll
  for (int index = 0; index < kChunk; ++index) values[index] *= scale.multiplier;
  return scale.scale;
}

__device__ __forceinline__ void store_float8(uint8_t* destination, const Floats<kChunk>& values) {
  // In words, since small pages leave a key no better aligned.
#pragma unroll
  for (int index = 0; index < kChunk; index += 4) {
    *reinterpret_cast<uint32_t*>(destination + index) =
        pack_float8(values[index], values[index + 1]) |
        uint32_t{pack_float8(values[index + 2], values[index + 3])} << 16;
  }
}

__device__ __forceinline__ void prepare_keys(const Arguments& arguments) {
  const int row = static_cast<int>(blockIdx.x * kThreads + threadIdx.x) >> arguments.lane_shift;
  const int channel = arguments.channel();
  const TokenPlace place = row < arguments.step.shape.token_rows ? arguments.step.places[row] : TokenPlace{};
  const Floats<kChunk> gains = load_floats<kChunk>(arguments.indexer.key_gain + channel);
  const Floats<kChunk> biases = load_floats<kChunk>(arguments.indexer.key_bias + channel);
  const Turns turns(arguments, place.position);

  wait_for_predecessor();

  Floats<kChunk> values = arguments.load_sums<kChunk>(row, channel, place.page >= 0);
  const float share = __frcp_rn(static_cast<float>(arguments.shape.index_size));
  float sum = 0;
#pragma unroll
  for (int index = 0; index < kChunk; ++index) sum += values[index];
  const float mean = warp_reduce(sum, Sum{}, arguments.lanes()) * share;
  float squares = 0;
#pragma unroll
  for (int index = 0; index < kChunk; ++index) {
    values[index] -= mean;
    squares += values[index] * values[index];
  }
  const float factor =
      rsqrtf(warp_reduce(squares, Sum{}, arguments.lanes()) * share + arguments.indexer.norm_epsilon);
#pragma unroll
  for (int index = 0; index < kChunk; ++index)
    values[index] = values[index] * factor * gains[index] + biases[index];

  rotate(arguments, turns, values);
  const float scale = mix_and_scale(arguments, values);
  if (place.page < 0) return;
  const IndexCache cache(arguments.indexer.cache, arguments.shape.index_size, arguments.step.page_shift);
  store_float8(cache.key(place.page, place.position) + channel, values);
  if (channel == 0) *cache.scale(place.page, place.position) = scale;
}

// A warp with no query to prepare never waits: the blocks that take keys keep the kernel in order.
__device__ __forceinline__ void prepare_queries(const Arguments& arguments) {
  const LatentShape& shape = arguments.shape;
  const int vectors = arguments.scored->rows * shape.index_heads;
  const int block_vectors = kThreads >> arguments.lane_shift;
  const int channel = arguments.channel();
  const int stride = static_cast<int>(gridDim.x - arguments.key_blocks) * block_vectors;
  for (int first = static_cast<int>(blockIdx.x - arguments.key_blocks) * block_vectors; first < vectors;
       first += stride) {
    const int vector = first + static_cast<int>(threadIdx.x >> arguments.lane_shift);
    const int row = vector / shape.index_heads;
    // Padding has position 0.
    const int position = vector < vectors ? arguments.step.places[row].position : 0;
    const bool scored = position >= shape.top_k;
    if (!__any_sync(kWholeWarp, scored)) continue;
    const Turns turns(arguments, position);

    wait_for_predecessor();
    const float weight =
        arguments.load_sums<1>(row, shape.index_size + vector - row * shape.index_heads, scored)[0];

    const int64_t offset = int64_t{vector} * shape.index_size + channel;
    Floats<kChunk> values = load_floats<kChunk>(arguments.queries + offset, scored ? kChunk : 0);
    rotate(arguments, turns, values);
    const float scale = mix_and_scale(arguments, values);
    if (scored) store_float8(arguments.out.values + offset, values);
    if (scored && channel == 0) arguments.out.weights[vector] = weight * scale * arguments.weight_scale;
  }
}

__global__ __launch_bounds__(kThreads, kBlocksPerMultiprocessor) void prepare_index_kernel(
    const __grid_constant__ Arguments arguments) {
  release_successor();
  if (blockIdx.x < arguments.key_blocks) {
    prepare_keys(arguments);
  } else {
    prepare_queries(arguments);
  }
}

}  // namespace

void prepare_index(const Device& device, const LatentAttention& op, const StepPlan& step,
                   const RowGroup* scored, const IndexKeys& keys, const Tensor& queries,
                   const PreparedQueries& out) {
  const LatentShape& shape = op.shape;
  const int lane_shift = std::countr_zero(static_cast<uint32_t>(shape.index_size / kChunk));
  const int block_vectors = kThreads >> lane_shift;
  const int key_blocks = divide_up(step.shape.token_rows, block_vectors);
  // No more than run at once, so that they all end quickly in a step that needs no queries.
  const int room = std::max(kBlocksPerMultiprocessor * device.multiprocessors() - key_blocks,
                            (kBlocksPerMultiprocessor - 1) * device.multiprocessors());
  const int query_blocks =
      std::min(divide_up(step.shape.token_rows * shape.index_heads, block_vectors), room);
  launch(device, prepare_index_kernel, {dim3(key_blocks + query_blocks), kThreads},
         Arguments{shape, op.indexer, op.rotary_table, step, scored, keys, queries.as<BFloat16>(), out,
                   lane_shift, key_blocks, 1 / std::sqrt(static_cast<float>(shape.index_size)),
                   1 / std::sqrt(static_cast<float>(shape.index_size * shape.index_heads))});
}

}  // namespace katydid::cuda::portable
