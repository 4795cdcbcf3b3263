// A block takes one value head of one sequence through the whole op, a round of tokens at a time. Before and
// after the recurrence, a warp takes a run of tokens and a lane four of their channels.
//
// With so few blocks, a long prompt is bound by latency. It gets a second team of warps, which prepares the
// next round meanwhile.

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
  float gain[kDeltaSize];
  float decay_rate;
  float decay_bias;
  DeltaRound rounds[2];  // the second only with two teams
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
__device__ __forceinline__ void prepare_rates(const Shared& shared, DeltaRound& round) {
  const int token = lane_index();
  const float argument = shared.arrivals.rates[token][1] + shared.decay_bias;
  const float softplus = fmaxf(argument, 0.0F) + log1pf(__expf(-fabsf(argument)));
  // Nothing outlasts a decay this strong, and a stronger one would cost the running sum its precision.
  float running = fmaxf(-shared.decay_rate * softplus, -80.0F);
  round.strengths[token] = sigmoid(shared.arrivals.rates[token][0]);
  round.log_decays[token] = running;
#pragma unroll
  for (int distance = 1; distance < kChunkTokens; distance *= 2) {
    const float earlier = __shfl_up_sync(kWholeWarp, running, distance, kChunkTokens);
    if (token % kChunkTokens >= distance) running += earlier;
  }
  round.running_log_decays[token] = running;
}

// Tokens beyond the round's last become arbitrary.
__device__ __forceinline__ void convolve(const Shared& shared, DeltaRound& round, int part, int start,
                                         float query_scale) {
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
    store_own_channels(round.heads[part][start + token], values[token], part == kValues ? 1.0F : unit);
  }
}

// Writes the warp's tokens from `begin` up to `end`. `out` is the head's place in the row of the round's
// first.
__device__ __forceinline__ void write_outputs(const GatedDelta& op, const Shared& shared,
                                              const DeltaRound& round, int turn, int begin, int end,
                                              BFloat16* out) {
  const int start = warp_index() % kDeltaWarps * kRunTokens;
  if (start >= end) return;
  Floats<4> values[kRunTokens];
#pragma unroll
  for (int token = 0; token < kRunTokens; ++token)
    values[token] = own_channels(round.heads[kValues][start + token]);
  const Floats<kRunTokens> squares = sums_of_squares(values);
  const Floats<4> gain = reinterpret_cast<const Floats<4>*>(shared.gain)[lane_index()];
#pragma unroll
  for (int token = 0; token < kRunTokens; ++token) {
    const Floats<4> gates = own_channels(shared.arrivals.gates[turn][start + token]);
#pragma unroll
    for (int index = 0; index < 4; ++index) values[token][index] *= gain[index] * silu(gates[index]);
    const float scale = rsqrtf(__fdividef(squares[token], op.shape.value_size) + op.norm_epsilon);
    if (start + token >= begin && start + token < end && lane_index() * 4 < op.shape.value_size)
      store_own_channels(out + (start + token) * op.out.columns, values[token], scale);
  }
}

// The two halves of a round's work. Each is done by one whole team.
class Head {
 public:
  __device__ __forceinline__ Head(const Arguments& arguments, const RecurrentWork& work, Shared& shared)
      : op_(arguments.op),
        work_(work),
        shared_(shared),
        head_(blockIdx.x % op_.shape.value_heads),
        token_by_token_(arguments.token_by_token),
        inputs_(op_, arguments.layout, work, head_, shared.arrivals) {}

  __device__ __forceinline__ int tokens() const { return inputs_.tokens(); }

  __device__ __forceinline__ void fetch_stored() const {
    inputs_.fetch_stored();
    if (threadIdx.x < op_.shape.value_size)
      copy_float_async(shared_address(shared_.gain + threadIdx.x), op_.norm_gain + threadIdx.x);
    if (threadIdx.x > 0) return;
    copy_float_async(shared_address(&shared_.decay_rate), op_.decay_rate + head_);
    copy_float_async(shared_address(&shared_.decay_bias), op_.decay_bias + head_);
  }

  __device__ __forceinline__ void fetch_first_round() const { inputs_.fetch_round(0); }

  __device__ __forceinline__ DeltaMatrix stored_matrix() const {
    const bool stored = work_.source >= 0 && has_channels();
    return {stored ? reinterpret_cast<const float*>(inputs_.state(work_.source)) : nullptr,
            op_.shape.key_size};
  }

  __device__ __forceinline__ void prepare(int first, DeltaRound& round) const {
    const int count = min(kRoundTokens, tokens() - first);
    wait_for_copies<0>();
    synchronize_some<1, kThreads>();
    if (warp_index() == kDeltaWarps - 1) prepare_rates(shared_, round);
#pragma unroll 1
    for (int item = warp_index(); item / 3 * kRunTokens < count; item += kDeltaWarps)
      convolve(shared_, round, item % 3, item / 3 * kRunTokens, rsqrtf(op_.shape.key_size));
    inputs_.keep_round(first, count);
    synchronize_some<1, kThreads>();
    inputs_.fetch_round(first + kRoundTokens);
    const int start = warp_index() / 2 * kChunkTokens;
    if (start < chunked_tokens(first)) relate_chunk(round, start, warp_index() % 2 == 0);
  }

  __device__ __forceinline__ void recur(int first, DeltaRound& round, DeltaMatrix& matrix) const {
    const int count = min(kRoundTokens, tokens() - first);
    const int chunked = chunked_tokens(first);
#pragma unroll 1
    for (int token = 0; token < count && has_channels();) {
      if (token < chunked) {
        matrix.add_chunk(round, token);
        token += kChunkTokens;
      } else {
        matrix.add_token(round, token++);
      }
      if (first + token == inputs_.settled_tokens())
        matrix.store(reinterpret_cast<float*>(inputs_.state(work_.target)));
    }
    synchronize_some<2, kThreads>();
    const int64_t first_row = work_.token_row - work_.kept + first;
    write_outputs(op_, shared_, round, first / kRoundTokens % 3, work_.kept - first, count,
                  op_.out.as<BFloat16>() + first_row * op_.out.columns + head_ * op_.shape.value_size);
  }

 private:
  __device__ __forceinline__ bool has_channels() const {
    return warp_index() % kDeltaWarps * 16 < op_.shape.value_size;
  }

  __device__ __forceinline__ int chunked_tokens(int first) const {
    const int settled = max(0, min(inputs_.settled_tokens() - first, kRoundTokens));
    return token_by_token_ ? 0 : settled / kChunkTokens * kChunkTokens;
  }

  const GatedDelta& op_;
  const RecurrentWork& work_;
  Shared& shared_;
  int head_;
  bool token_by_token_;
  DeltaInputs inputs_;
};

template <int kTeams>
__global__ __launch_bounds__(kTeams* kThreads, 2 / kTeams) void gated_delta_kernel(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  // The plan and the states were written before the step's first kernel started, so they may be read early.
  const RecurrentWork work = arguments.works[blockIdx.x / arguments.op.shape.value_heads];
  if (work.tokens == 0) return stand_aside();
  const Head head(arguments, work, shared);
  const auto run = [&](auto preparing, auto recurring) {
    if constexpr (preparing) head.fetch_stored();
    DeltaMatrix matrix = recurring ? head.stored_matrix() : DeltaMatrix(nullptr, 0);
    release_and_wait();
    if constexpr (preparing) head.fetch_first_round();
#pragma unroll 1
    for (int first = 0; first < head.tokens(); first += kRoundTokens) {
      DeltaRound& round = shared.rounds[first / kRoundTokens % kTeams];
      if constexpr (preparing) head.prepare(first, round);
      synchronize_some<0, kTeams * kThreads>();
      if constexpr (recurring) head.recur(first, round, matrix);
    }
  };
  if constexpr (kTeams == 1) {
    run(std::true_type{}, std::true_type{});
  } else if (warp_index() < kDeltaWarps) {
    run(std::true_type{}, std::false_type{});
  } else {
    run(std::false_type{}, std::true_type{});
  }
}

template <int kTeams>
void launch_teams(const Device& device, Arguments arguments, int first_work, int end_work) {
  arguments.works += first_work;
  launch(device, gated_delta_kernel<kTeams>,
         {dim3((end_work - first_work) * arguments.op.shape.value_heads), kTeams * kThreads,
          sizeof(Shared) - (2 - kTeams) * sizeof(DeltaRound)},
         arguments);
}

}  // namespace

void run_gated_delta(const Device& device, const GatedDelta& op, const StepPlan& plan, int32_t draft_tokens,
                     bool token_by_token) {
  const HeadLayout layout(op.shape, draft_tokens);
  require(size_t{1} * layout.bytes * op.shape.value_heads <= layout.state_bytes,
          "the GPU does not support linear attention with so many small value heads to a key head");
  const Arguments arguments{op, plan.recurrences, layout, token_by_token};
  // Older GPUs may lack the shared memory for a second team.
  const int prompts = device.hopper() ? plan.long_recurrences : 0;
  launch_teams<2>(device, arguments, 0, prompts);
  launch_teams<1>(device, arguments, prompts, plan.sequence_room);
}

}  // namespace katydid::cuda::portable
