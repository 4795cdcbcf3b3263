#include "backends/cuda/gemm.h"

#include <algorithm>

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/hopper/tiling_chooser.h"
#include "backends/cuda/portable/gemm.h"
#include "base/error.h"

namespace katydid::cuda {

GemmRunner::GemmRunner(const Device& device, bool repeatable) : device_(device), repeatable_(repeatable) {
  // A guest's streams could not share one.
  if (!repeatable && !device.is_guest()) workspace_ = device.allocate_zeroed(portable::kGemmWorkspaceBytes);
  if constexpr (KATYDID_HOPPER) {
    if (device.hopper())
      chooser_ = std::make_shared<hopper::TilingChooser>(hopper::Machine(device), repeatable);
  }
}

bool GemmRunner::can_run_beside_others(const Tensor& input) const {
  return chooser_ && hopper::supports(input);
}

void GemmRunner::run(const Gemm& gemm) const {
  KATYDID_CHECK(gemm.input.type == gemm.weights.type);
  KATYDID_CHECK(gemm.out.rows == gemm.input.rows);
  const PackedMatrices& weights = gemm.weights;
  if (gemm.per_head()) {
    KATYDID_CHECK(weights.form() == WeightForm::kPlain && !weights.gated && !gemm.grouped() &&
                  gemm.bias == nullptr);
    KATYDID_CHECK(gemm.input.columns >= weights.matrices * gemm.input_stride && gemm.input_stride % 8 == 0);
    KATYDID_CHECK(gemm.out.columns == weights.matrices * weights.rows && weights.rows % 16 == 0);
    KATYDID_CHECK(gemm.out.type != DType::kFloat8 || weights.rows % kScaleBlock == 0);
  } else {
    KATYDID_CHECK(divide_up(gemm.input.columns, weights.slab_columns()) == weights.slabs);
    KATYDID_CHECK(gemm.out.columns == weights.rows);
    KATYDID_CHECK(gemm.out.type != DType::kFloat8 || (weights.gated && weights.type == DType::kFloat8));
  }
  if (gemm.input.rows == 0 ||
      (gemm.grouped() && std::min(gemm.grouping.count, gemm.grouping.total_rows) == 0))
    return;
  if constexpr (KATYDID_HOPPER) {
    if (chooser_ && hopper::supports(gemm.input)) {
      hopper::run_gemm(device_, gemm, chooser_->choose(gemm));
      return;
    }
  }
  portable::run_gemm(device_, gemm, workspace_.get());
}

}  // namespace katydid::cuda
