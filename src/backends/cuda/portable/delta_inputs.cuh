#pragma once

// Brings one gated-delta head's inputs to shared memory, and keeps the last of them in its state.
//
// Tentative tokens never enter the stored matrix. Their inputs are stored beside it, and the next step begins
// by going through those that were kept. A block numbers its tokens from the first of these.

#include "backends/cuda/portable/delta_round.cuh"
#include "backends/cuda/step_plan.h"

namespace katydid::cuda::portable {

inline constexpr int kDeltaHistory = kDeltaTaps - 1;

// A head's share of a state: its matrix, the rates of its tentative tokens, and the inputs of those and of
// the tokens before. Heads that share queries and keys each keep a copy, so that no block reads what another
// writes.
struct HeadLayout {
  HeadLayout(const DeltaShape& shape, int draft_tokens)
      : rates(shape.key_size * shape.value_size * sizeof(float)),
        inputs(rates + round_up(draft_tokens, 2) * sizeof(float2)),
        row_bytes((2 * shape.key_size + shape.value_size) * sizeof(BFloat16)),
        bytes(inputs + (shape.taps - 1 + draft_tokens) * row_bytes),
        state_bytes(shape.state_bytes(draft_tokens)) {}

  int rates;
  int inputs;
  int row_bytes;
  int bytes;
  size_t state_bytes;
};

// The next round arrives while this one is worked on.
struct DeltaArrivals {
  using Row = uint4[kDeltaSize / 8];

  Row convolved[kDeltaHistory + kRoundTokens][3];  // by DeltaPart
  Row gates[3][kRoundTokens];                      // for the rounds in turn, since they are needed last
  float rates[kRoundTokens][2];
  float filter[3][kDeltaTaps][kDeltaSize];
};

// Each of a block's first 256 threads moves eight channels of one DeltaPart, for every fourth token.
class DeltaInputs {
 public:
  __device__ __forceinline__ DeltaInputs(const GatedDelta& op, const HeadLayout& layout,
                                         const RecurrentWork& work, int head, DeltaArrivals& arrivals)
      : op_(op), layout_(layout), work_(work), head_(head), arrivals_(arrivals) {}

  __device__ __forceinline__ int tokens() const { return work_.kept + work_.tokens; }
  __device__ __forceinline__ int settled_tokens() const { return tokens() - work_.tentative; }

  __device__ __forceinline__ std::byte* state(int index) const {
    return static_cast<std::byte*>(op_.states) + index * layout_.state_bytes + head_ * layout_.bytes;
  }

  __device__ __forceinline__ void fetch_stored() const {
    if (part() == kGates) {
      const int token = first_token() * 16 + chunk();
      if (token < 2 * work_.kept)
        copy_float_async(shared_address(&arrivals_.rates[token / 2][token % 2]),
                         stored_rates(work_.source) + token);
      return;
    }
    const int taps = op_.shape.taps;
    const int tap = first_token() - (kDeltaTaps - taps);
    float* weights = arrivals_.filter[part()][first_token()] + chunk() * 8;
    const float* filter = op_.filter + column() * taps + tap;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      if (tap >= 0 && exists()) {
        copy_float_async(shared_address(weights + index), filter + index * taps);
      } else {
        weights[index] = 0;
      }
    }
    const std::byte* stored = stored_input(max(work_.source, 0));
#pragma unroll 1
    for (int token = first_token() - kDeltaHistory; token < work_.kept; token += kTokensAtOnce) {
      const int row = token + taps - 1;
      copy_async(shared_address(&convolved(token)), stored + max(row, 0) * layout_.row_bytes,
                 work_.source >= 0 && row >= 0 && exists());
    }
  }

  __device__ __forceinline__ void fetch_round(int first) const {
    const int count = min(kRoundTokens, tokens() - first);
    if (count <= 0) return;
    const int begin = first == 0 ? work_.kept : part() == kGates ? 0 : -kDeltaHistory;
    const int64_t first_row = work_.token_row - work_.kept + first;
    const BFloat16* source = op_.projected.as<BFloat16>() + first_row * op_.projected.columns + column();
#pragma unroll 1
    for (int token = begin + first_token(); token < count; token += kTokensAtOnce) {
      const uint4* destination =
          part() == kGates ? &arrivals_.gates[first / kRoundTokens % 3][token][chunk()] : &convolved(token);
      copy_async(shared_address(destination), source + token * op_.projected.columns, exists());
    }
    if (const int token = threadIdx.x / 2; token < count && first + token >= work_.kept) {
      const int side = threadIdx.x % 2;
      copy_float_async(shared_address(&arrivals_.rates[token][side]),
                       op_.rates.as<float>() + (first_row + token) * op_.rates.columns +
                           side * op_.shape.value_heads + head_);
    }
    commit_copies();
  }

  // Stores what the next step needs of the round that has arrived.
  __device__ __forceinline__ void keep_round(int first, int count) const {
    const int tentative = settled_tokens() - first;
    const int oldest = tentative - (op_.shape.taps - 1);
    if (oldest >= count) return;
    if (part() == kGates) {
      const int index = first_token() * 16 + chunk();
      if (index / 2 >= tentative && index / 2 < count)
        stored_rates(work_.target)[index - 2 * tentative] = arrivals_.rates[index / 2][index % 2];
      return;
    }
    std::byte* stored = stored_input(work_.target);
#pragma unroll 1
    for (int token = max(oldest, -kDeltaHistory) + first_token(); token < count && exists();
         token += kTokensAtOnce)
      *reinterpret_cast<uint4*>(stored + (token - oldest) * layout_.row_bytes) = convolved(token);
  }

 private:
  static constexpr int kTokensAtOnce = kDeltaWarps / 2;
  static_assert(kTokensAtOnce == kDeltaTaps && kTokensAtOnce * 16 == 2 * kRoundTokens &&
                kMaxDraftTokens + kDeltaHistory <= kRoundTokens);

  __device__ __forceinline__ static int chunk() { return threadIdx.x % 16; }
  __device__ __forceinline__ static int part() { return threadIdx.x / 16 % 4; }
  __device__ __forceinline__ static int first_token() { return threadIdx.x / 64; }

  __device__ __forceinline__ bool exists() const {
    return chunk() * 8 < (part() >= kValues ? op_.shape.value_size : op_.shape.key_size);
  }
  __device__ __forceinline__ int channel() const { return exists() ? chunk() * 8 : 0; }

  __device__ __forceinline__ int column() const {
    const DeltaShape& shape = op_.shape;
    if (part() < kValues)
      return (part() * shape.key_heads + head_ * shape.key_heads / shape.value_heads) * shape.key_size +
             channel();
    return 2 * shape.key_heads * shape.key_size +
           ((part() - kValues) * shape.value_heads + head_) * shape.value_size + channel();
  }

  __device__ __forceinline__ uint4& convolved(int token) const {
    return arrivals_.convolved[kDeltaHistory + token][part()][chunk()];
  }

  __device__ __forceinline__ std::byte* stored_input(int index) const {
    return state(index) + layout_.inputs + (part() * op_.shape.key_size + channel()) * sizeof(BFloat16);
  }

  __device__ __forceinline__ float* stored_rates(int index) const {
    return reinterpret_cast<float*>(state(index) + layout_.rates);
  }

  const GatedDelta& op_;
  const HeadLayout& layout_;
  const RecurrentWork& work_;
  int head_;
  DeltaArrivals& arrivals_;
};

}  // namespace katydid::cuda::portable
