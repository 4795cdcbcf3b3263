#include "backends/cuda/hopper/gemm_launch.h"

#include <algorithm>
#include <cstdlib>

#include "backends/cuda/hopper/tensor_map.h"
#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

ByteGrid grid_of(const Tensor& tensor) {
  return {tensor.data, tensor.columns * static_cast<int64_t>(size_of(tensor.type)), tensor.rows};
}

}  // namespace

std::string Tiling::name() const {
  constexpr std::array kSharingNames = {"nothing", "weights", "tokens"};
  return formatted("tile={}x{} splits={} shares={} stages={} blocks={}", tokens, rows, splits,
                   kSharingNames[static_cast<size_t>(sharing)], stages, persistent_blocks);
}

bool supports(const Gemm& gemm) { return grid_of(gemm.input).row_bytes % 16 == 0; }

bool stores_directly(const Gemm& gemm, const Tiling& tiling) {
  const bool activation_fits = gemm.weights.gated
                                   ? gemm.activation == Activation::kSilu && tiling.rows % 64 == 0
                                   : gemm.activation == Activation::kNone;
  return tiling.wide() && tiling.splits == 1 && activation_fits && gemm.out.type != DType::kFloat32 &&
         grid_of(gemm.out).row_bytes % 16 == 0;
}

SharedLayout shared_layout(const Gemm& gemm, const Tiling& tiling) {
  const uint32_t ring = tiling.stages * stage_bytes(tiling.tokens, tiling.rows);
  const uint32_t sums = tiling.tokens * sums_pitch(tiling.tokens, tiling.rows) * sizeof(float);
  SharedLayout layout;
  if (stores_directly(gemm, tiling)) {
    layout = {.outputs = ring, .scales = ring + 8 * kDirectBufferBytes};
  } else if (tiling.persistent_blocks > 0) {
    layout = {.outputs = ring, .scales = ring + sums};
  } else {
    layout = {.outputs = 0, .scales = std::max(ring, sums)};
  }
  const bool scaled = gemm.weights.type == DType::kFloat8;
  layout.barriers = layout.scales + (scaled ? tiling.stages * stage_scale_bytes(tiling.tokens) : 0);
  layout.bytes = layout.barriers + tiling.stages * 2 * sizeof(uint64_t);
  return layout;
}

int32_t most_items(const Gemm& gemm, const Tiling& tiling) {
  return gemm.most_token_tiles(tiling.tokens * (tiling.sharing == Sharing::kWeights ? 2 : 1)) *
         divide_up(gemm.column_tiles(tiling.rows), tiling.sharing == Sharing::kTokens ? 2 : 1);
}

void run_gemm(const Device& device, const Gemm& gemm, const Tiling& tiling) {
  const PackedMatrices& weights = gemm.weights;
  const bool weights_in_halves = weights.gated || tiling.sharing == Sharing::kWeights;
  const int32_t token_span = tiling.tokens * (tiling.sharing == Sharing::kWeights ? 2 : 1);
  GemmArguments arguments{
      .weights =
          make_tensor_map({weights.data, kSlabBytes, weights.rows, int64_t{weights.matrices} * weights.slabs},
                          kSlabBytes, tiling.rows / (weights_in_halves ? 2 : 1)),
      .tokens = make_tensor_map(grid_of(gemm.input), kSlabBytes,
                                tiling.tokens / (tiling.sharing == Sharing::kTokens ? 2 : 1)),
      .gemm = gemm,
      .tiling = tiling,
      .layout = shared_layout(gemm, tiling),
      .direct = stores_directly(gemm, tiling),
      .weights_read_once = gemm.typical_group_rows() <= token_span && !getenv("K_NOHINT"),
      .release_early = getenv("K_EARLY") != nullptr};
  if (arguments.direct) {
    const auto tile_bytes = static_cast<int32_t>(gemm.tile_outputs(tiling.rows) * size_of(gemm.out.type));
    arguments.out = make_tensor_map(grid_of(gemm.out), direct_box_bytes(tile_bytes), 16);
  }

  const bool float8 = weights.type == DType::kFloat8;
  const GemmKernel kernel =
      tiling.wide() ? wide_kernel(float8, tiling.rows) : narrow_kernel(float8, tiling.tokens, tiling.rows);
  KATYDID_CHECK(kernel.function != nullptr && tiling.splits <= std::min(kMostSplits, weights.slabs));
  const int32_t cluster = tiling.sharing == Sharing::kNothing ? tiling.splits : 2;
  const int32_t blocks =
      tiling.persistent_blocks > 0 ? tiling.persistent_blocks : most_items(gemm, tiling) * cluster;
  launch(device, kernel.function,
         {dim3(blocks), kernel.threads, arguments.layout.bytes, static_cast<uint32_t>(cluster)}, arguments);
}

}  // namespace katydid::cuda::hopper
