// Tiles for many tokens, where the time goes into the tensor cores. Two warpgroups take 64 tokens each and
// never wait for each other, so one scales or stores while the other multiplies.

#include <bit>
#include <utility>

#include "backends/cuda/hopper/gemm_kernel.cuh"
#include "backends/cuda/hopper/wgmma.cuh"

namespace katydid::cuda::hopper {
namespace {

// A warp's two buffers for boxes of 16 output rows. One fills while the copy engine drains the other.
template <int kBoxBytes>
class BoxWriter {
 public:
  __device__ BoxWriter(const GemmArguments& arguments, std::byte* shared, int warp)
      : map_(arguments.out), buffers_(shared + arguments.layout.outputs + warp * kDirectBufferBytes) {
    if (elect_one()) wait_for_store_sources<0>();
  }

  // `fill(place)` writes the box, where place(row, byte) is that byte's address.
  template <typename Fill>
  __device__ __forceinline__ void write(int box, int first_row, int first_byte, Fill fill) {
    constexpr int kBuffers = kDirectBufferBytes / (16 * kBoxBytes);
    if (box >= kBuffers && elect_one()) wait_for_store_sources<kBuffers - 1>();
    __syncwarp();
    std::byte* buffer = buffers_ + box % kBuffers * 16 * kBoxBytes;
    fill([&](int row, int byte) {
      const int pattern = kBoxBytes == 128 ? row % 8 : row / 2 % 4;
      return buffer + row * kBoxBytes + (byte ^ (pattern * 16));
    });
    fence_for_async_access();
    __syncwarp();
    if (elect_one()) store_box(map_, {first_byte + box * kBoxBytes, first_row, 0}, shared_address(buffer));
  }

 private:
  const CUtensorMap& map_;
  std::byte* buffers_;
};

template <bool kIsFloat8, int kTileRows>
class WideTile {
 public:
  static constexpr bool kFloat8 = kIsFloat8;
  static constexpr WeightForm kForm = kFloat8 ? WeightForm::kBlockScaled : WeightForm::kPlain;
  static constexpr int kTokens = kWideTokens;
  static constexpr int kRows = kTileRows;
  static constexpr int kWarpGroups = 2;
  static constexpr int kThreads = 384;  // registers move between whole warpgroups, so the loaders need one
  static constexpr int kBlocksPerMultiprocessor = 1;

  __device__ __forceinline__ void multiply(Ring<kForm, kTokens, kRows>& ring, int slabs,
                                           const GemmTile& tile) {
    if (warp_ / 4 * 64 >= tile.tokens) {
#pragma unroll 1
      for (; slabs > 0; --slabs) ring.release(ring.next_full().empty());
    } else if constexpr (kFloat8) {
#pragma unroll 1
      for (bool next_is_full = false; slabs > 0; --slabs) add_scaled_slab(ring, next_is_full);
    } else {
      // Each product is started before the last is awaited, so a stage is released one step late.
      Barrier earlier{};
      pin(sums_);
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        const auto stage = ring.next_full();
        multiply_slabs<false>(sums_, stage.own_tokens, stage.own_weights, true);
        wait_for_products<1>();
        if (slab > 0) ring.release(earlier);
        earlier = stage.empty();
      }
      wait_for_products<0>();
      pin(sums_);
      ring.release(earlier);
    }
  }

  __device__ __forceinline__ void spill(float* destination, int tokens) const {
    constexpr int kPitch = sums_pitch(kTokens, kRows);
    if (warp_ * 16 >= tokens) return;
    float* corner = destination + own_token() * kPitch + lane_index() % 4 * 2;
#pragma unroll
    for (int index = 0; index < kSums; index += 2) {
      *reinterpret_cast<float2*>(corner + index / 2 % 2 * 8 * kPitch + index / 4 * 8) = {sums_[index],
                                                                                         sums_[index + 1]};
    }
  }

  __device__ __forceinline__ void store_directly(const GemmArguments& arguments, std::byte* shared,
                                                 const GemmTile& tile) {
    const Gemm& gemm = arguments.gemm;
    if (warp_ * 16 >= tile.tokens || tile.first_output >= gemm.weights.rows) return;
    if (gemm.weights.channel_scales != nullptr) {
      adjust(gemm, tile, gemm.weights.channel_scales,
             [](float sum, float scale) { return __fmul_rn(sum, scale); });
    }
    if (gemm.bias != nullptr)
      adjust(gemm, tile, gemm.bias, [](float sum, float bias) { return __fadd_rn(sum, bias); });
    if constexpr (!kFloat8 && kRows == kScaleBlock) {
      if (gemm.out.type == DType::kFloat8) return store_float8(arguments, shared, tile);
    }
    if (!gemm.weights.gated) return store_bfloat16<kRows>(arguments, shared, tile);
    if constexpr (kRows % 64 == 0) {
#pragma unroll
      for (int index = 0; index < kSums / 2; ++index)
        sums_[index] = silu(sums_[index]) * sums_[index + kSums / 2];
      if constexpr (kFloat8 && kRows / 2 == kScaleBlock) {
        if (gemm.out.type == DType::kFloat8) return store_float8(arguments, shared, tile);
      }
      store_bfloat16<kRows / 2>(arguments, shared, tile);
    }
  }

 private:
  static constexpr int kSums = kRows / 2;

  // This lane's first; its second is 8 later.
  __device__ __forceinline__ int own_token() const { return warp_ * 16 + lane_index() / 4; }

  // FP8 tensor cores keep too few bits for a long sum, and each slab has scales of its own.
  __device__ __forceinline__ void add_scaled_slab(Ring<kForm, kTokens, kRows>& ring, bool& next_is_full) {
    // The widest tiles leave no registers for a second full set of sums.
    constexpr int kPasses = kRows > 192 ? 2 : 1;
    constexpr int kPassSums = kSums / kPasses;
    constexpr int kRun = scale_run(kTokens, kRows);
    const auto stage = ring.next_full(next_is_full);
    float scales[kRows / kRun][2];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float unscaled[kPassSums];
      multiply_slabs<true>(unscaled, stage.own_tokens, stage.own_weights + pass * 2 * kPassSums * kSlabBytes,
                           false);
      if (pass == 0) {
        const auto weight_scales =
            *at_shared<Floats<std::bit_ceil(uint32_t{kRows / kRun})>>(stage.weight_scales());
#pragma unroll
        for (int index = 0; index < 2 * kRows / kRun; ++index) {
          scales[index / 2][index % 2] =
              at_shared<float>(stage.token_scales())[own_token() + index % 2 * 8] * weight_scales[index / 2];
        }
      }
      if (pass == kPasses - 1) next_is_full = ring.next_is_full();
      wait_for_products<0>();
      pin(unscaled);
      if (pass == kPasses - 1) ring.release(stage.empty());
#pragma unroll
      for (int index = pass * kPassSums; index < (pass + 1) * kPassSums; ++index) {
        sums_[index] =
            fmaf(scales[2 * index / kRun][index / 2 % 2], unscaled[index % kPassSums], sums_[index]);
      }
    }
  }

  // Combines each sum with its weight row's entry in a [matrix][row] table. Rows come in even numbers here.
  template <typename Combine>
  __device__ __forceinline__ void adjust(const Gemm& gemm, const GemmTile& tile, const float* table,
                                         Combine combine) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WeightRow first = weight_row<kRows>(gemm, tile, half * kRows / 2 + lane_index() % 4 * 2);
      const float* entries = table + first.matrix * gemm.weights.rows + first.row;
#pragma unroll
      for (int block = 0; block < kRows / 16; ++block) {
        const bool exists = first.row + block * 8 < gemm.weights.rows;
        const float2 pair = exists ? *reinterpret_cast<const float2*>(entries + block * 8) : float2{};
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          float& sum = sums_[half * kSums / 2 + block * 4 + index];
          sum = combine(sum, index % 2 == 0 ? pair.x : pair.y);
        }
      }
    }
  }

  template <int kOutputs>
  __device__ __forceinline__ void store_bfloat16(const GemmArguments& arguments, std::byte* shared,
                                                 const GemmTile& tile) const {
    constexpr int kBoxBytes = direct_box_bytes(kOutputs * 2);
    const int column = arguments.gemm.first_output_column(tile.matrix) + tile.first_output;
    BoxWriter<kBoxBytes> writer(arguments, shared, warp_);
#pragma unroll
    for (int box = 0; box < kOutputs * 2 / kBoxBytes; ++box) {
      writer.write(box, tile.first_token + warp_ * 16, column * 2, [&](auto place) {
#pragma unroll
        for (int step = 0; step < kBoxBytes / 32; ++step) {
          store_matrices(shared_address(place(lane_index() % 16, step * 32 + lane_index() / 16 * 16)),
                         sums_ + box * kBoxBytes / 4 + step * 8);
        }
      });
    }
  }

  // The outputs of a token are one scale block, held by four lanes. Those past the edge are zero, as their
  // weights are.
  __device__ __forceinline__ void store_float8(const GemmArguments& arguments, std::byte* shared,
                                               const GemmTile& tile) const {
    const Tensor& out = arguments.gemm.out;
    const int column = arguments.gemm.first_output_column(tile.matrix) + tile.first_output;
    BoxWriter<kScaleBlock> writer(arguments, shared, warp_);
    writer.write(0, tile.first_token + warp_ * 16, column, [&](auto place) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float largest = 0;
#pragma unroll
        for (int index = 0; index < kScaleBlock / 4; ++index) {
          largest = fmaxf(largest, fabsf(sums_[index / 2 * 4 + side * 2 + index % 2]));
        }
        const BlockScale block(warp_reduce(largest, Largest{}, 4));
        const int token = own_token() + side * 8;
        if (lane_index() % 4 == 0 && token < tile.tokens) {
          out.scales()[column / kScaleBlock * out.scale_stride() + tile.first_token + token] = block.scale;
        }
#pragma unroll
        for (int step = 0; step < kScaleBlock / 8; ++step) {
          const float* pair = sums_ + step * 4 + side * 2;
          *reinterpret_cast<uint16_t*>(place(token % 16, step * 8 + lane_index() % 4 * 2)) =
              pack_float8(pair[0] * block.multiplier, pair[1] * block.multiplier);
        }
      }
    });
  }

  float sums_[kSums] = {};
  int warp_ = warp_index();
};

template <bool kFloat8, size_t... kIndices>
GemmKernel find(int rows, std::index_sequence<kIndices...>) {
  GemmKernel kernel;
  ((rows == kWideRows[kIndices] ? kernel = kernel_of<WideTile<kFloat8, kWideRows[kIndices]>>() : kernel),
   ...);
  return kernel;
}

}  // namespace

GemmKernel wide_kernel(bool float8, int32_t rows) {
  const auto shapes = std::make_index_sequence<kWideRows.size()>();
  return float8 ? find<true>(rows, shapes) : find<false>(rows, shapes);
}

}  // namespace katydid::cuda::hopper
