// A block takes one value head of one sequence through the whole op, a round of tokens at a time.
//
// Tentative tokens never enter the stored matrix. Their inputs are stored beside it, and the next step begins
// by going through those that were kept. A block numbers its tokens from the first of these.

#include "backends/cuda/portable/delta_matrix.cuh"
#include "backends/cuda/portable/gated_delta.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = 32 * kDeltaWarps;
constexpr int kHistory = kDeltaTaps - 1;
constexpr int kRunTokens = 8;  // that one warp convolves

// Four BF16 channels. As words they can stay in flight while other loads are issued.
using Quad = uint2;

__device__ __forceinline__ Floats<4> widen(Quad quad) {
  const float2 low = unpack_bfloat16(quad.x);
  const float2 high = unpack_bfloat16(quad.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ Quad narrow(const Floats<4>& values) {
  return {pack_bfloat16(values[0], values[1]), pack_bfloat16(values[2], values[3])};
}

// Starts a copy to shared memory, or writes zeros.
template <typename Words>
__device__ __forceinline__ void fetch(Words& destination, const Words* source, bool valid) {
  if (!valid) destination = {};
#pragma unroll
  for (int word = 0; word < sizeof(Words) / 4; ++word) {
    if (valid)
      copy_float_async(shared_address(&destination) + 4 * word,
                       reinterpret_cast<const float*>(source) + word);
  }
}

// A head's share of a state: its matrix, the rates of its tentative tokens, and the inputs of those and of
// the tokens before. Heads that share queries and keys each keep a copy, so that no block reads what another
// writes.
struct HeadLayout {
  HeadLayout(const DeltaShape& shape, int draft_tokens)
      : rates(shape.key_size * shape.value_size * sizeof(float)),
        inputs(rates + draft_tokens * sizeof(float2)),
        bytes(round_up(inputs + (shape.taps - 1 + draft_tokens) * (2 * shape.key_size + shape.value_size) * 2,
                       16)),
        state_bytes(shape.state_bytes(draft_tokens)) {}

  int rates;
  int inputs;
  int bytes;
  size_t state_bytes;
};

struct Arguments {
  GatedDelta op;
  const RecurrentWork* works;
  HeadLayout layout;
  bool token_by_token;
};

struct Shared {
  DeltaRound round;
  Floats<4> filter[3][kDeltaTaps][32];
  Quad gates[kRoundTokens][32];
  Quad stored_inputs[kHistory + kMaxDraftTokens][3][32];
  float2 stored_rates[kMaxDraftTokens];
};

static_assert(sizeof(Shared) <= 99 * 1024 && offsetof(Shared, gates) % 16 == 0);

// A lane has four channels of each DeltaPart.
class Head {
 public:
  __device__ __forceinline__ Head(const Arguments& arguments, const RecurrentWork& work, Shared& shared)
      : op_(arguments.op),
        layout_(arguments.layout),
        work_(work),
        shared_(shared),
        head_(blockIdx.x % op_.shape.value_heads),
        key_head_(head_ / (op_.shape.value_heads / op_.shape.key_heads)),
        decay_rate_(op_.decay_rate[head_]),
        decay_bias_(op_.decay_bias[head_]),
        gain_(load_floats<4>(op_.norm_gain + lane_index() * 4, op_.shape.value_size - lane_index() * 4)) {}

  __device__ __forceinline__ int tokens() const { return work_.kept + work_.tokens; }
  __device__ __forceinline__ int settled_tokens() const { return tokens() - work_.tentative; }

  __device__ __forceinline__ std::byte* state(int index) const {
    return static_cast<std::byte*>(op_.states) + index * layout_.state_bytes + head_ * layout_.bytes;
  }

  __device__ __forceinline__ void fetch_stored() const {
    const int taps = op_.shape.taps;
#pragma unroll 1
    for (int item = warp_index(); item < 3 * kDeltaTaps; item += kDeltaWarps) {
      const int part = item % 3;
      const int tap = item / 3 - (kDeltaTaps - taps);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        fetch(shared_.filter[part][item / 3][lane_index()][index],
              op_.filter + (column_of(part) + index) * taps + tap, tap >= 0 && has(part));
      }
    }
#pragma unroll 1
    for (int item = warp_index(); item < 3 * (kHistory + work_.kept); item += kDeltaWarps) {
      const int row = item / 3 - (kDeltaTaps - taps);
      fetch(shared_.stored_inputs[item / 3][item % 3][lane_index()],
            stored_input(work_.source, row, item % 3), work_.source >= 0 && row >= 0 && has(item % 3));
    }
    if (threadIdx.x < work_.kept)
      fetch(shared_.stored_rates[threadIdx.x], stored_rates(work_.source) + threadIdx.x, true);
    commit_copies();
  }

  __device__ __forceinline__ void store_inputs() const {
    const int history = op_.shape.taps - 1;
    for (int item = warp_index(); item < 3 * (history + work_.tentative); item += kDeltaWarps) {
      if (has(item % 3))
        *stored_input(work_.target, item / 3, item % 3) =
            input(settled_tokens() - history + item / 3, item % 3);
    }
    if (threadIdx.x < work_.tentative)
      stored_rates(work_.target)[threadIdx.x] = rates(settled_tokens() + threadIdx.x);
  }

  __device__ __forceinline__ void prepare_round(int first, int count) const {
    const int gate_column = op_.shape.channels() + head_ * op_.shape.value_size;
    const int channel = threadIdx.x % 16 * 8;
#pragma unroll 1
    for (int token = max(0, work_.kept - first) + threadIdx.x / 16; token < count; token += kThreads / 16) {
      const bool exists = channel < op_.shape.value_size;
      copy_async(shared_address(shared_.gates[token] + channel / 4),
                 projected(first + token, gate_column + (exists ? channel : 0)), exists);
    }
    commit_copies();
    if (const int token = threadIdx.x - (kThreads - kRoundTokens); token >= 0)
      prepare_rates(token, token < count ? rates(first + token) : float2{});
#pragma unroll 1
    for (int item = warp_index(); item / 3 * kRunTokens < count; item += kDeltaWarps)
      convolve(item % 3, first, item / 3 * kRunTokens, count);
  }

  // Brings a later round's inputs as far as L2.
  __device__ __forceinline__ void prefetch_round(int first) const {
    const int token = first + threadIdx.x / 4;
    const int part = threadIdx.x % 4;
    if (token >= tokens()) return;
    const void* start = op_.rates.as<float>() + row_of(token) * op_.rates.columns + head_;
    if (part < 3) start = projected(token, column_of(part) - lane_index() * 4);
    const int step = part < 3 ? op_.shape.key_size : op_.shape.value_heads * 4;
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(start),
                 "l"(static_cast<const std::byte*>(start) + step));
  }

  __device__ __forceinline__ void write_outputs(int first, int count) const {
    const int size = op_.shape.value_size;
#pragma unroll 4
    for (int token = max(0, work_.kept - first) + warp_index(); token < count; token += kDeltaWarps) {
      Floats<4> values = widen(prepared(kValues, token));
      const Floats<4> gates = widen(shared_.gates[token][lane_index()]);
      const float scale = rsqrtf(__fdividef(sum_of_squares(values), size) + op_.norm_epsilon);
#pragma unroll
      for (int index = 0; index < 4; ++index) values[index] *= scale * gain_[index] * silu(gates[index]);
      BFloat16* head = op_.out.as<BFloat16>() + row_of(first + token) * op_.out.columns + head_ * size;
      if (has(kValues)) reinterpret_cast<Quad*>(head)[lane_index()] = narrow(values);
    }
  }

 private:
  __device__ __forceinline__ bool has(int part) const {
    return lane_index() * 4 < (part == kValues ? op_.shape.value_size : op_.shape.key_size);
  }

  __device__ __forceinline__ int column_of(int part) const {
    const DeltaShape& shape = op_.shape;
    return part * shape.key_heads * shape.key_size + lane_index() * 4 +
           (part == kValues ? head_ * shape.value_size : key_head_ * shape.key_size);
  }

  __device__ __forceinline__ int64_t row_of(int token) const { return work_.token_row + token - work_.kept; }

  __device__ __forceinline__ const Quad* projected(int token, int column) const {
    return reinterpret_cast<const Quad*>(op_.projected.as<BFloat16>() +
                                         row_of(token) * op_.projected.columns + column);
  }

  __device__ __forceinline__ Quad* stored_input(int index, int row, int part) const {
    const int channel = row * (2 * op_.shape.key_size + op_.shape.value_size) + part * op_.shape.key_size;
    return reinterpret_cast<Quad*>(state(index) + layout_.inputs) + channel / 4 + lane_index();
  }

  __device__ __forceinline__ float2* stored_rates(int index) const {
    return reinterpret_cast<float2*>(state(index) + layout_.rates);
  }

  __device__ __forceinline__ Quad input(int token, int part) const {
    const Quad* source = token < work_.kept ? &shared_.stored_inputs[kHistory + token][part][lane_index()]
                                            : projected(token, column_of(part));
    return has(part) && token < tokens() ? *source : Quad{};
  }

  __device__ __forceinline__ float2 rates(int token) const {
    if (token < work_.kept) return shared_.stored_rates[token];
    const float* row = op_.rates.as<float>() + row_of(token) * op_.rates.columns + head_;
    return {row[0], row[op_.shape.value_heads]};
  }

  __device__ __forceinline__ Quad& prepared(int part, int token) const {
    return reinterpret_cast<Quad*>(shared_.round.heads[part][token])[lane_index()];
  }

  __device__ __forceinline__ static float sum_of_squares(const Floats<4>& values) {
    float sum = 0;
#pragma unroll
    for (int index = 0; index < 4; ++index) sum = fmaf(values[index], values[index], sum);
    return warp_reduce(sum, Sum{});
  }

  __device__ __forceinline__ void prepare_rates(int token, float2 given) const {
    const float argument = given.y + decay_bias_;
    const float softplus = fmaxf(argument, 0.0F) + log1pf(__expf(-fabsf(argument)));
    // Nothing outlasts a decay this strong, and a stronger one would cost the running sum its precision.
    float running = fmaxf(-decay_rate_ * softplus, -80.0F);
    shared_.round.strengths[token] = sigmoid(given.x);
    shared_.round.log_decays[token] = running;
#pragma unroll
    for (int distance = 1; distance < kChunkTokens; distance *= 2) {
      const float earlier = __shfl_up_sync(kWholeWarp, running, distance, kChunkTokens);
      if (token % kChunkTokens >= distance) running += earlier;
    }
    shared_.round.running_log_decays[token] = running;
  }

  __device__ __forceinline__ void convolve(int part, int first, int start, int count) const {
    Quad inputs[kHistory + kRunTokens];
#pragma unroll
    for (int index = 0; index < kHistory + kRunTokens; ++index)
      inputs[index] = input(first + start - kHistory + index, part);
    const float scale = part == kQueries ? rsqrtf(op_.shape.key_size) : 1.0F;
#pragma unroll
    for (int token = 0; token < kRunTokens; ++token) {
      if (token == 1 && start + 1 == count) break;
      Floats<4> values = {};
#pragma unroll
      for (int tap = 0; tap < kDeltaTaps; ++tap) {
        const Floats<4> weights = shared_.filter[part][tap][lane_index()];
        const Floats<4> given = widen(inputs[token + tap]);
#pragma unroll
        for (int index = 0; index < 4; ++index)
          values[index] = fmaf(weights[index], given[index], values[index]);
      }
      activate(Activation::kSilu, values);
      const float factor = part == kValues ? 1.0F : scale * rsqrtf(sum_of_squares(values) + 1e-6F);
#pragma unroll
      for (int index = 0; index < 4; ++index) values[index] *= factor;
      prepared(part, start + token) = narrow(values);
    }
  }

  const GatedDelta& op_;
  const HeadLayout& layout_;
  RecurrentWork work_;
  Shared& shared_;
  int head_;
  int key_head_;
  float decay_rate_;
  float decay_bias_;
  Floats<4> gain_;
};

__global__ __launch_bounds__(kThreads,
                             2) void gated_delta_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const DeltaShape& shape = arguments.op.shape;
  // The plan and the states were written before the step's first kernel started, so they may be read early.
  const RecurrentWork work = arguments.works[blockIdx.x / shape.value_heads];
  if (work.tokens == 0) return stand_aside();
  const Head head(arguments, work, shared);
  const bool has_channels = warp_index() * 16 < shape.value_size;
  DeltaMatrix matrix(
      work.source >= 0 && has_channels ? reinterpret_cast<const float*>(head.state(work.source)) : nullptr,
      shape.key_size);
  head.fetch_stored();
  release_and_wait();
  wait_for_copies<0>();
  __syncthreads();

#pragma unroll 1
  for (int first = 0; first < head.tokens(); first += kRoundTokens) {
    const int count = min(kRoundTokens, head.tokens() - first);
    const int settled = head.settled_tokens() - first;
    const int chunked =
        arguments.token_by_token ? 0 : max(0, min(settled, kRoundTokens)) / kChunkTokens * kChunkTokens;
    head.prepare_round(first, count);
    head.prefetch_round(first + kRoundTokens);
    __syncthreads();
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
      if (token == settled) matrix.store(reinterpret_cast<float*>(head.state(work.target)));
    }
    wait_for_copies<0>();
    __syncthreads();
    head.write_outputs(first, count);
    __syncthreads();
  }
  head.store_inputs();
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
