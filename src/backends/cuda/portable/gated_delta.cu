// A block takes one value head of one sequence through the whole op, a round of tokens at a time. Before and
// after the recurrence, a warp takes a run of tokens and a lane four of their channels.

#include "backends/cuda/portable/delta_inputs.cuh"
#include "backends/cuda/portable/delta_matrix.cuh"
#include "backends/cuda/portable/gated_delta.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = 32 * kDeltaWarps;
constexpr int kRunTokens = kRoundTokens / kDeltaWarps;

struct Arguments {
  GatedDelta op;
  const RecurrentWork* works;
  HeadLayout layout;
  bool token_by_token;
};

struct Shared {
  DeltaArrivals arrivals;
  DeltaRound round;
  float gain[kDeltaSize];
  float decay_rate;
  float decay_bias;
};

__device__ __forceinline__ Floats<4> own_channels(const void* head) {
  const uint2 pairs = static_cast<const uint2*>(head)[lane_index()];
  const float2 low = unpack_bfloat16(pairs.x);
  const float2 high = unpack_bfloat16(pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ void store_own_channels(void* head, const Floats<4>& values, float factor) {
  static_cast<uint2*>(head)[lane_index()] = {pack_bfloat16(values[0] * factor, values[1] * factor),
                                             pack_bfloat16(values[2] * factor, values[3] * factor)};
}

// Of each token's head. The shuffles of different tokens overlap.
__device__ __forceinline__ Floats<kRunTokens> sums_of_squares(const Floats<4> (&values)[kRunTokens]) {
  Floats<kRunTokens> sums = {};
#pragma unroll
  for (int index = 0; index < 4 * kRunTokens; ++index)
    sums[index / 4] = fmaf(values[index / 4][index % 4], values[index / 4][index % 4], sums[index / 4]);
#pragma unroll
  for (int index = 0; index < 5 * kRunTokens; ++index)
    sums[index % kRunTokens] +=
        __shfl_xor_sync(kWholeWarp, sums[index % kRunTokens], 1 << index / kRunTokens);
  return sums;
}

// A lane takes a token.
__device__ __forceinline__ void prepare_rates(Shared& shared) {
  const int token = lane_index();
  const float argument = shared.arrivals.rates[token][1] + shared.decay_bias;
  const float softplus = fmaxf(argument, 0.0F) + log1pf(__expf(-fabsf(argument)));
  // Nothing outlasts a decay this strong, and a stronger one would cost the running sum its precision.
  float running = fmaxf(-shared.decay_rate * softplus, -80.0F);
  shared.round.strengths[token] = sigmoid(shared.arrivals.rates[token][0]);
  shared.round.log_decays[token] = running;
#pragma unroll
  for (int distance = 1; distance < kChunkTokens; distance *= 2) {
    const float earlier = __shfl_up_sync(kWholeWarp, running, distance, kChunkTokens);
    if (token % kChunkTokens >= distance) running += earlier;
  }
  shared.round.running_log_decays[token] = running;
}

// Tokens beyond the round's last become arbitrary.
__device__ __forceinline__ void convolve(Shared& shared, int part, int start, float query_scale) {
  Floats<4> values[kRunTokens] = {};
#pragma unroll
  for (int tap = 0; tap < kDeltaTaps; ++tap) {
    const auto weights = reinterpret_cast<const Floats<4>*>(shared.arrivals.filter[part][tap])[lane_index()];
#pragma unroll
    for (int token = 0; token < kRunTokens; ++token) {
      const Floats<4> given = own_channels(shared.arrivals.convolved[start + token + tap][part]);
#pragma unroll
      for (int index = 0; index < 4; ++index)
        values[token][index] = fmaf(weights[index], given[index], values[token][index]);
    }
  }
#pragma unroll
  for (Floats<4>& token : values) activate(Activation::kSilu, token);
  const Floats<kRunTokens> squares = sums_of_squares(values);
#pragma unroll
  for (int token = 0; token < kRunTokens; ++token) {
    const float unit = (part == kQueries ? query_scale : 1.0F) * rsqrtf(squares[token] + 1e-6F);
    store_own_channels(shared.round.heads[part][start + token], values[token], part == kValues ? 1.0F : unit);
  }
}

// Writes the warp's tokens from `begin` up to `end`. `out` is the head's place in the row of the round's
// first.
__device__ __forceinline__ void write_outputs(const GatedDelta& op, const Shared& shared, int parity,
                                              int begin, int end, BFloat16* out) {
  const int start = warp_index() * kRunTokens;
  if (start >= end) return;
  Floats<4> values[kRunTokens];
#pragma unroll
  for (int token = 0; token < kRunTokens; ++token)
    values[token] = own_channels(shared.round.heads[kValues][start + token]);
  const Floats<kRunTokens> squares = sums_of_squares(values);
  const Floats<4> gain = reinterpret_cast<const Floats<4>*>(shared.gain)[lane_index()];
#pragma unroll
  for (int token = 0; token < kRunTokens; ++token) {
    const Floats<4> gates = own_channels(shared.arrivals.gates[parity][start + token]);
#pragma unroll
    for (int index = 0; index < 4; ++index) values[token][index] *= gain[index] * silu(gates[index]);
    const float scale = rsqrtf(__fdividef(squares[token], op.shape.value_size) + op.norm_epsilon);
    if (start + token >= begin && start + token < end && lane_index() * 4 < op.shape.value_size)
      store_own_channels(out + (start + token) * op.out.columns, values[token], scale);
  }
}

__global__ __launch_bounds__(kThreads,
                             2) void gated_delta_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const GatedDelta& op = arguments.op;
  const int head = blockIdx.x % op.shape.value_heads;
  // The plan and the states were written before the step's first kernel started, so they may be read early.
  const RecurrentWork work = arguments.works[blockIdx.x / op.shape.value_heads];
  if (work.tokens == 0) return stand_aside();
  const DeltaInputs inputs(op, arguments.layout, work, head, shared.arrivals);
  inputs.fetch_stored();
  if (threadIdx.x < op.shape.value_size)
    copy_float_async(shared_address(shared.gain + threadIdx.x), op.norm_gain + threadIdx.x);
  if (threadIdx.x == 0) {
    copy_float_async(shared_address(&shared.decay_rate), op.decay_rate + head);
    copy_float_async(shared_address(&shared.decay_bias), op.decay_bias + head);
  }
  const bool has_channels = warp_index() * 16 < op.shape.value_size;
  DeltaMatrix matrix(
      work.source >= 0 && has_channels ? reinterpret_cast<const float*>(inputs.state(work.source)) : nullptr,
      op.shape.key_size);
  release_and_wait();
  inputs.fetch_round(0);

#pragma unroll 1
  for (int first = 0; first < inputs.tokens(); first += kRoundTokens) {
    const int count = min(kRoundTokens, inputs.tokens() - first);
    const int settled = inputs.settled_tokens() - first;
    const int chunked =
        arguments.token_by_token ? 0 : max(0, min(settled, kRoundTokens)) / kChunkTokens * kChunkTokens;
    wait_for_copies<0>();
    __syncthreads();
    if (warp_index() == kDeltaWarps - 1) prepare_rates(shared);
#pragma unroll 1
    for (int item = warp_index(); item / 3 * kRunTokens < count; item += kDeltaWarps)
      convolve(shared, item % 3, item / 3 * kRunTokens, rsqrtf(op.shape.key_size));
    inputs.keep_round(first, count);
    __syncthreads();
    inputs.fetch_round(first + kRoundTokens);
    if (chunked > 0) {
      const int start = warp_index() / 2 * kChunkTokens;
      if (start < chunked) relate_chunk(shared.round, start, warp_index() % 2 == 0);
      __syncthreads();
    }
#pragma unroll 1
    for (int token = 0; token < count && has_channels;) {
      if (token < chunked) {
        matrix.add_chunk(shared.round, token);
        token += kChunkTokens;
      } else {
        matrix.add_token(shared.round, token++);
      }
      if (token == settled) matrix.store(reinterpret_cast<float*>(inputs.state(work.target)));
    }
    __syncthreads();
    write_outputs(op, shared, first / kRoundTokens % 2, work.kept - first, count,
                  op.out.as<BFloat16>() + int64_t{work.token_row - work.kept + first} * op.out.columns +
                      head * op.shape.value_size);
  }
}

}  // namespace

void run_gated_delta(const Device& device, const GatedDelta& op, const StepPlan& plan, int32_t draft_tokens,
                     bool token_by_token) {
  const HeadLayout layout(op.shape, draft_tokens);
  require(size_t{1} * layout.bytes * op.shape.value_heads <= layout.state_bytes,
          "the GPU does not support linear attention with so many small value heads to a key head");
  launch(device, gated_delta_kernel,
         {dim3(plan.sequence_room * op.shape.value_heads), kThreads, sizeof(Shared)},
         Arguments{op, plan.recurrences, layout, token_by_token});
}

}  // namespace katydid::cuda::portable
