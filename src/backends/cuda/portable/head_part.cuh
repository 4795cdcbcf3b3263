#pragma once

// Norms, rotates and rounds new queries, keys and values.

#include <bit>

#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::portable {

// One lane's part of a head: two runs of channels, which are each other's partners if they are rotated. Heads
// are numbered as in Attention::qkv.
class HeadPart {
 public:
  // The lanes that share a head.
  static int lanes(const Attention& op) {
    const int parts =
        divide_up(op.rotary_size / 2, kRun) + divide_up(op.shape.head_size - op.rotary_size, 2 * kRun);
    return static_cast<int>(std::bit_ceil(static_cast<uint32_t>(parts)));
  }

  // Reads only what no kernel writes.
  __device__ __forceinline__ HeadPart(const Attention& op, int lanes, int position) : op_(op), lanes_(lanes) {
    const int part = static_cast<int>(threadIdx.x) & (lanes - 1);
    const int half = op.rotary_size / 2;
    rotated_ = part * kRun < half;
    first_[0] = rotated_ ? part * kRun : op.rotary_size + (part - divide_up(half, kRun)) * 2 * kRun;
    first_[1] = first_[0] + (rotated_ ? half : kRun);
    count_[0] = (rotated_ ? half : op.shape.head_size) - first_[0];
    count_[1] = rotated_ ? count_[0] : count_[0] - kRun;
    angles_ = load_floats<2 * kRun>(op.rotary_table + (int64_t{position} * half + first_[0]) * 2,
                                    rotated_ ? 2 * count_[0] : 0);
  }

  // The whole warp calls it, whether or not its heads exist.
  __device__ __forceinline__ void prepare(int token_row, int head, bool exists) {
    const AttentionShape& shape = op_.shape;
    query_ = head < shape.query_heads;
    value_ = head >= shape.query_heads + shape.key_value_heads;
    const BFloat16* source =
        op_.qkv.as<BFloat16>() + int64_t{token_row} * op_.qkv.columns + head * shape.head_size;
    const Vector<kRun, BFloat16> loaded[2] = {load_packed<kRun>(source + first_[0], exists ? count_[0] : 0),
                                              load_packed<kRun>(source + first_[1], exists ? count_[1] : 0)};
    runs_[0] = widen(loaded[0]);
    runs_[1] = widen(loaded[1]);
    if (op_.query_gain != nullptr) normalise();
    if (value_ || !rotated_) return;
#pragma unroll
    for (int index = 0; index < kRun; ++index) {
      const float low = runs_[0][index];
      const float high = runs_[1][index];
      runs_[0][index] = low * angles_[2 * index] - high * angles_[2 * index + 1];
      runs_[1][index] = high * angles_[2 * index] + low * angles_[2 * index + 1];
    }
  }

  // Writes the part into its head, in the form that attention reads.
  template <bool kFloat8>
  __device__ __forceinline__ void store(void* head) const {
    if constexpr (!kFloat8) {
      store_as(static_cast<BFloat16*>(head), 1);
    } else if (query_) {
      store_as(static_cast<__half*>(head), 1);
    } else {
      store_as(static_cast<__nv_fp8_e4m3*>(head), __frcp_rn(value_ ? op_.value_scale : op_.key_scale));
    }
  }

 private:
  static constexpr int kRun = 8;

  __device__ __forceinline__ void normalise() {
    Floats<kRun> gains[2];
    float squares = 0;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      gains[run] = load_floats<kRun>((query_ ? op_.query_gain : op_.key_gain) + first_[run], count_[run]);
#pragma unroll
      for (int index = 0; index < kRun; ++index) squares += runs_[run][index] * runs_[run][index];
    }
    squares = warp_reduce(squares, Sum{}, lanes_);
    if (value_) return;
    const float scale = rsqrtf(squares / static_cast<float>(op_.shape.head_size) + op_.norm_epsilon);
#pragma unroll
    for (int index = 0; index < 2 * kRun; ++index)
      runs_[index / kRun][index % kRun] *= scale * gains[index / kRun][index % kRun];
  }

  template <typename Element>
  __device__ __forceinline__ void store_as(Element* head, float multiplier) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      Floats<kRun> values;
#pragma unroll
      for (int index = 0; index < kRun; ++index) values[index] = runs_[run][index] * multiplier;
      store_floats(head + first_[run], values, count_[run]);
    }
  }

  const Attention& op_;
  int lanes_;
  bool rotated_;
  int first_[2];
  int count_[2];  // from there to the end of the channels of its kind
  Floats<2 * kRun> angles_;
  bool query_ = false;
  bool value_ = false;
  Floats<kRun> runs_[2];
};

}  // namespace katydid::cuda::portable
