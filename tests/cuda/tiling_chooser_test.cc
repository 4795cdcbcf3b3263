// Needs no GPU: tilings are chosen from a description of one.

#include "backends/cuda/hopper/tiling_chooser.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/format.h"

namespace katydid::cuda::hopper {
namespace {

Gemm random_gemm(uint64_t seed) {
  static constexpr RowGroup kGroup;
  uint64_t draws = 0;
  const auto below = [&](uint64_t limit) { return static_cast<int32_t>(random_bits(seed, draws++) % limit); };
  const auto size = [&](int32_t bits) { return 1 + below(uint64_t{1} << below(bits + 1)); };
  const DType type = below(2) == 0 ? DType::kFloat8 : DType::kBFloat16;
  Gemm gemm{.input = {nullptr, type, size(14), 16 * size(11)},
            .weights = {.type = type,
                        .gated = below(2) == 0,
                        .rows = size(17),
                        .equal_scale_rows = kScaleRows << below(4)},
            .activation = static_cast<Activation>(below(3))};
  gemm.weights.slabs = divide_up(gemm.input.columns, gemm.weights.slab_columns());
  gemm.out = {nullptr, below(4) == 0 ? DType::kFloat32 : DType::kBFloat16, gemm.input.rows,
              gemm.weights.rows};
  if (gemm.weights.gated && below(2) == 0) gemm.out.type = type;
  if (below(2) == 0) gemm.grouping = {&kGroup, size(10), gemm.input.rows};
  return gemm;
}

TEST(TilingChooser, FindsOneThatFitsForAnyShapeAndGpu) {
  Machine whole;
  whole.bytes_per_microsecond = 4.5e6;
  whole.resident_blocks = {0, 132, 132, 126, 120, 110, 102, 105, 120};
  Machine slice;
  slice.bytes_per_microsecond = 4e5;
  slice.resident_blocks = {0, 16, 16, 15, 16, 15, 12, 14, 0};
  for (const Machine& machine : {whole, slice}) {
    for (const bool repeatable : {false, true}) {
      TilingChooser chooser(machine, repeatable);
      for (uint64_t seed = 0; seed < 3000; ++seed) {
        const Gemm gemm = random_gemm(seed);
        const Tiling tiling = chooser.choose(gemm);
        SCOPED_TRACE(formatted("seed {}, {}", seed, tiling.name()));
        // A remembered choice must suit this GEMM, not only the one that it was made for.
        const std::vector<Tiling> possible = possible_tilings(machine, gemm);
        ASSERT_NE(std::find(possible.begin(), possible.end(), tiling), possible.end());
        ASSERT_LE(shared_layout(gemm, tiling).bytes, kMostSharedBytes);
        ASSERT_LE(tiling.splits, repeatable ? 1 : gemm.weights.slabs);
        ASSERT_GT(machine.resident_blocks[tiling.cluster()], 0);
        ASSERT_EQ(tiling.persistent_blocks % tiling.cluster(), 0);
      }
    }
  }
}

}  // namespace
}  // namespace katydid::cuda::hopper
