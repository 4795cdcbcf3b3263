#include "backends/cuda/hopper/gemm_launch.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/hopper/tensor_map.h"
#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

// What memory delivers while a successor starts. From 6 to 14 MB does about as well.
constexpr int64_t kReleaseLeadBytes = 8'000'000;

// Whole dense models run 2% faster with more, which covers a norm's start and the next GEMM's, as measured on
// Llama-3.1-8B. In FP8 and in mixtures it costs up to 3%.
int64_t release_lead_bytes(const Gemm& gemm, bool thin) {
  if (gemm.grouped()) return kReleaseLeadBytes;
  return kReleaseLeadBytes * (gemm.weights.form() == WeightForm::kPlain ? 3 : (thin ? 2 : 1));
}

ByteGrid grid_of(const Tensor& tensor) { return {tensor.data, row_bytes(tensor), tensor.rows}; }

GemmKernel kernel_for(const PackedMatrices& weights, const Tiling& tiling) {
  if (is_thin(weights.form(), tiling.tokens)) return thin_kernel(weights.form(), tiling.tokens, tiling.rows);
  if (weights.coded()) return coded_kernel(weights.form(), tiling.tokens, tiling.rows);
  const bool float8 = weights.type == DType::kFloat8;
  return tiling.wide() ? wide_kernel(float8, tiling.rows) : narrow_kernel(float8, tiling.tokens, tiling.rows);
}

}  // namespace

Machine::Machine(const Device& device) {
  int clock_kilohertz = 0;
  int bus_bits = 0;
  check(cudaDeviceGetAttribute(&clock_kilohertz, cudaDevAttrMemoryClockRate, device.index()),
        "reading the GPU's clock");
  check(cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, device.index()),
        "reading the GPU's bus");
  // Two transfers a cycle, of which reads reach 94%.
  bytes_per_microsecond = 0.94 * 2 * (clock_kilohertz / 1000.0) * (bus_bits / 8.0);
  const GemmKernel kernel = wide_kernel(false, kWideRows.front());
  resident_blocks[1] = device.multiprocessors();
  for (uint32_t cluster = 2; cluster <= kMostSplits; ++cluster) {
    const int32_t fitting = most_resident_blocks(reinterpret_cast<const void*>(kernel.function),
                                                 {dim3(cluster), kernel.threads, kMostSharedBytes, cluster});
    resident_blocks[cluster] =
        std::min(fitting, static_cast<int32_t>(device.multiprocessors() / cluster * cluster));
  }
}

void run_gemm(const Device& device, const Gemm& gemm, const Tiling& tiling) {
  const PackedMatrices& weights = gemm.weights;
  const bool weights_in_halves = weights.gated || tiling.sharing == Sharing::kWeights;
  const int32_t box_rows = token_box_rows(gemm, tiling);
  const bool thin = is_thin(weights.form(), tiling.tokens);
  GemmArguments arguments{
      .tokens = thin ? make_slab_map(grid_of(gemm.input), box_rows,
                                     stage_slabs(weights.form(), tiling.tokens, tiling.rows))
                     : make_tensor_map(grid_of(gemm.input), kSlabBytes, box_rows),
      .gemm = gemm,
      .tiling = tiling,
      .layout = shared_layout(gemm, tiling),
      .token_box_rows = box_rows,
      .split_reciprocal = static_cast<uint32_t>(divide_up(uint64_t{1} << 32, tiling.splits)),
      .direct = stores_directly(gemm, tiling),
      .streams_weights = streams_weights(gemm, tiling)};
  if (thin) arguments.thin_channel_scales = std::exchange(arguments.gemm.weights.channel_scales, nullptr);
  if (!weights.coded()) {
    arguments.slab_bytes = weights.row_major ? kSlabBytes : 0;
    arguments.slab_planes = weights.row_major ? 0 : 1;
    arguments.matrix_planes = weights.row_major ? 1 : weights.slabs;
    const ByteGrid grid{weights.data, int64_t{kSlabBytes} * weights.slabs / arguments.matrix_planes,
                        weights.rows, int64_t{weights.matrices} * arguments.matrix_planes};
    arguments.weights = make_tensor_map(grid, kSlabBytes, tiling.rows / (weights_in_halves ? 2 : 1));
  }
  if (arguments.direct && !weights.coded()) {
    const auto tile_bytes = static_cast<int32_t>(gemm.tile_outputs(tiling.rows) * size_of(gemm.out.type));
    arguments.out = make_tensor_map(grid_of(gemm.out), direct_box_bytes(tile_bytes), 16);
  }

  const GemmKernel kernel = kernel_for(weights, tiling);
  KATYDID_CHECK(kernel.function != nullptr && tiling.splits <= std::min(kMostSplits, weights.slabs));
  // The limit is one group's, and the caller keeps to it where the bound for all is far too high.
  KATYDID_CHECK(gemm.mostly_empty || most_items(gemm, tiling) < kMostTiles);
  const int32_t cluster = tiling.cluster();
  const int32_t blocks =
      tiling.persistent_blocks > 0 ? tiling.persistent_blocks : most_items(gemm, tiling) * cluster;
  arguments.clusters = blocks / cluster;
  const int64_t slab_bytes =
      int64_t{std::min(blocks, 2 * device.multiprocessors())} * tiling.rows * weights.row_bytes();
  const auto slabs_in = [&](int64_t bytes) {
    return static_cast<int32_t>((bytes + slab_bytes / 2) / slab_bytes);
  };
  arguments.release_lead = slabs_in(release_lead_bytes(gemm, thin));
  // A short GEMM would end before a successor that started after its wait was ready.
  const bool is_short = blocks == most_items(gemm, tiling) * cluster &&
                        divide_up(weights.slabs, tiling.splits) <= slabs_in(kReleaseLeadBytes);
  arguments.releases_at_once = (!gemm.grouped() || gemm.groups_settled) && (is_short || gemm.optional);
  launch(device, kernel.function,
         {dim3(blocks), kernel.threads, arguments.layout.bytes, static_cast<uint32_t>(cluster)}, arguments);
}

}  // namespace katydid::cuda::hopper
