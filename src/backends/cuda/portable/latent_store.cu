// The opening of a latent layer, which everything else in it waits for. A token has one block for its latent
// and key and one for its query part, and each makes a single trip to memory after its wait.

#include "backends/cuda/portable/index_projection.cuh"
#include "backends/cuda/portable/latent_rotary.cuh"
#include "backends/cuda/portable/latent_store.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = IndexProjection::kThreads;

constexpr int kChunk = 8;                           // query columns that a thread handles at once
constexpr int kLaneChannels = kMaxLatentRank / 32;  // of the latent
static_assert(kMaxLatentRotarySize <= kThreads - 32);

struct Arguments {
  Tensor projected;
  LatentShape shape;
  const float* query_gain;
  const float* latent_gain;
  float epsilon;
  const float* rotary_table;
  RotaryPairs pairs;
  std::byte* cache;
  const TokenPlace* places;
  int page_shift;
  Tensor query_latent;
  IndexProjection projection;
  int projecting_blocks;  // the first ones
};

template <int kCount>
__device__ __forceinline__ float sum_of_squares(const Floats<kCount>& values) {
  float squares = 0;
#pragma unroll
  for (int index = 0; index < kCount; ++index) squares += values[index] * values[index];
  return squares;
}

template <int kCount>
__device__ __forceinline__ Floats<kCount> scaled(Floats<kCount> values, float scale,
                                                 const Floats<kCount>& gains) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) values[index] *= scale * gains[index];
  return values;
}

// Columns beyond those that the block holds at once, which no known model has, are read twice.
__device__ __forceinline__ void normalise_query(const Arguments& arguments, int token,
                                                const BFloat16* source) {
  constexpr int kSpan = kThreads * kChunk;
  const int columns = arguments.query_latent.columns;
  const int own = threadIdx.x * kChunk;
  const auto load = [&](const auto* row, int start) {
    return load_floats<kChunk>(row + start + own, columns - start - own);
  };
  Floats<kChunk> gains = load(arguments.query_gain, 0);
  wait_for_predecessor();
  Floats<kChunk> values = load(source, 0);
  float squares = sum_of_squares(values);
#pragma unroll 1
  for (int start = kSpan; start < columns; start += kSpan) squares += sum_of_squares(load(source, start));
  const float scale = rsqrtf(block_reduce(squares, Sum{}) / static_cast<float>(columns) + arguments.epsilon);
#pragma unroll 1
  for (int start = 0; start < columns; start += kSpan) {
    if (start > 0) {
      values = load(source, start);
      gains = load(arguments.query_gain, start);
    }
    store_columns(arguments.query_latent, token, start + own, scaled(values, scale, gains));
  }
}

// For one warp. `slot` is null in a padding row.
__device__ __forceinline__ void store_latent(const Arguments& arguments, const BFloat16* source,
                                             std::byte* slot) {
  const int rank = arguments.shape.rank;
  const int channel = lane_index() * kLaneChannels;
  const int valid = channel < rank ? kLaneChannels : 0;
  const Floats<kLaneChannels> gains = load_floats<kLaneChannels>(arguments.latent_gain + channel, valid);
  wait_for_predecessor();
  Floats<kLaneChannels> values = load_floats<kLaneChannels>(source + channel, valid);
  const float squares = warp_reduce(sum_of_squares(values), Sum{});
  values = scaled(values, rsqrtf(squares / static_cast<float>(rank) + arguments.epsilon), gains);
  if (slot == nullptr) return;
  if (!arguments.shape.float8_cache) {
    if (valid > 0) store_floats(reinterpret_cast<BFloat16*>(slot) + channel, values);
    return;
  }
  const BlockScale block = scale_of_block(values, kLaneChannels);
  Vector<kLaneChannels / 2, uint16_t> pairs;
#pragma unroll
  for (int pair = 0; pair < kLaneChannels / 2; ++pair)
    pairs[pair] = pack_float8(values[2 * pair] * block.multiplier, values[2 * pair + 1] * block.multiplier);
  *reinterpret_cast<decltype(pairs)*>(slot + channel) = pairs;
  if (channel % kScaleBlock == 0) reinterpret_cast<float*>(slot + rank)[channel / kScaleBlock] = block.scale;
}

template <bool kProjects>
__global__ __launch_bounds__(kThreads,
                             kProjects ? 2
                                       : 5) void store_kernel(const __grid_constant__ Arguments arguments) {
  release_successor();
  int token = static_cast<int>(blockIdx.x) - arguments.projecting_blocks;
  if constexpr (kProjects) {
    if (token < 0) return arguments.projection.run(blockIdx.x);
  }
  const bool stores = token < arguments.projected.rows;
  if (!stores) token -= arguments.projected.rows;
  const LatentShape& shape = arguments.shape;
  const BFloat16* row = arguments.projected.as<BFloat16>() + int64_t{token} * arguments.projected.columns;
  if (!stores) return normalise_query(arguments, token, row);

  // The plan was copied before the step's first kernel started, so it may be read early.
  const TokenPlace place = arguments.places[token];
  const int64_t slot_index = int64_t{place.page} * (1 << arguments.page_shift) +
                             (place.position & ((1 << arguments.page_shift) - 1));
  const auto slot_bytes = static_cast<int>(shape.cache_bytes_per_token());
  std::byte* slot = place.page < 0 ? nullptr : arguments.cache + slot_index * slot_bytes;
  const BFloat16* key = row + arguments.projected.columns - shape.rotary_size;
  if (warp_index() == 0) return store_latent(arguments, key - shape.rank, slot);

  const int channel = threadIdx.x - 32;
  if (channel >= shape.rotary_size || slot == nullptr) return;
  const ChannelTurn turn(arguments.rotary_table, place.position, shape.rotary_size, arguments.pairs, channel);
  wait_for_predecessor();
  reinterpret_cast<BFloat16*>(slot + slot_bytes)[channel - shape.rotary_size] =
      static_cast<BFloat16>(turn.of(key));
}

}  // namespace

int32_t index_projection_parts(const Tensor& input) {
  constexpr int kSlabColumns = kSlabBytes / sizeof(BFloat16);
  const bool fits = input.rows <= kMostProjectedTokens && input.columns % kSlabColumns == 0;
  return fits ? IndexProjection::parts(input.columns / kSlabColumns) : 0;
}

void normalise_and_store(const Device& device, const LatentAttention& op, const StepPlan& plan,
                         const Tensor& query_latent, float* index_parts) {
  Arguments arguments{op.projected,    op.shape,        op.query_gain, op.latent_gain,
                      op.norm_epsilon, op.rotary_table, op.pairs,      static_cast<std::byte*>(op.cache),
                      plan.places,     plan.page_shift, query_latent};

  if (index_parts != nullptr) {
    arguments.projection = {op.indexer.input, PackedWeight::of(*op.indexer.key_and_weights), index_parts};
    arguments.projecting_blocks = arguments.projection.blocks();
  }
  const int blocks = arguments.projecting_blocks + op.projected.rows * (op.query_up != nullptr ? 2 : 1);
  launch(device, index_parts != nullptr ? store_kernel<true> : store_kernel<false>, {dim3(blocks), kThreads},
         arguments);
}

}  // namespace katydid::cuda::portable
