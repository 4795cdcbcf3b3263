#include "backends/cuda/gemm.h"

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/portable/gemm.h"
#include "base/error.h"

namespace katydid::cuda {

GemmRunner::GemmRunner(const Device& device, bool repeatable)
    : device_(device),
      repeatable_(repeatable),
      workspace_(device.allocate_zeroed(portable::kGemmWorkspaceBytes)) {}

void GemmRunner::run(const Gemm& gemm) const {
  KATYDID_CHECK(gemm.input.type == gemm.weights.type);
  KATYDID_CHECK(divide_up(gemm.input.columns, gemm.weights.slab_columns()) == gemm.weights.slabs);
  KATYDID_CHECK(gemm.out.columns == gemm.weights.rows && gemm.out.rows == gemm.input.rows);
  KATYDID_CHECK(gemm.out.type != DType::kFloat8 ||
                (gemm.weights.gated && gemm.weights.type == DType::kFloat8));
  if (gemm.input.rows == 0) return;
  if constexpr (KATYDID_HOPPER) {
    if (device_.hopper() && hopper::supports(gemm)) {
      hopper::run_gemm(device_, gemm, hopper::choose_tiling(device_, gemm, repeatable_));
      return;
    }
  }
  portable::run_gemm(device_, gemm, repeatable_ ? nullptr : workspace_.get());
}

}  // namespace katydid::cuda
