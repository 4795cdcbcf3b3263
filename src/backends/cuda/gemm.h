#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/device.h"
#include "backends/cuda/packed_weight.h"
#include "base/tensor.h"
#include "ops/expert_ops.h"
#include "ops/ops.h"

namespace katydid::cuda {

// The most blocks that divide one tile's K.
inline constexpr int32_t kMostSplits = 8;
// In one GEMM, whose outputs would then take tens of gigabytes.
inline constexpr int32_t kMostTiles = 1 << 20;

// An FP8 input's scales where they do not follow its elements. That of a row which matrix m multiplies is
// values[m * matrix_skip + slab * slab_stride + row]. Every slab's run starts on 16 bytes.
struct SeparateScales {
  const float* values = nullptr;
  int32_t slab_stride = 0;
  int32_t matrix_skip = 0;
};

// Linear, for one matrix or for groups. The input has the weights' type. The output is BF16 or FP32, or FP8
// for gated FP8 weights and for heads of whole scale blocks.
struct Gemm {
  Tensor input;
  PackedMatrices weights;
  const float* bias = nullptr;  // [matrix][row]
  Activation activation = Activation::kNone;
  Tensor out;
  Grouping grouping;  // without groups, one matrix multiplies every row

  // The groups can be read, and weights fetched, without waiting: they came with the step's plan, or the
  // kernel just before this one is a GEMM on the same groups, which lets its successor start only after it
  // has waited for them.
  bool groups_settled = false;

  // Its one group may have no rows. It should then be out of the way at once, and needs small blocks for
  // that.
  bool optional = false;

  // When positive, each matrix is a head that multiplies every row: it reads the input from so many columns
  // after the head before it, and its outputs follow that head's. Heads are BF16 and have no gate, bias or
  // groups.
  int32_t input_stride = 0;

  // The groups usually have one in so many of their total_rows, as other ranks' experts take the rest.
  int32_t rarity = 1;
  // The groups may be so much smaller than total_rows that a block for every possible tile would cost more
  // than the product.
  bool mostly_empty = false;

  SeparateScales separate_scales;  // optional

  KATYDID_SHARED const float* input_scales(int32_t matrix) const {
    if (separate_scales.values == nullptr) return input.scales();
    return separate_scales.values + int64_t{matrix} * separate_scales.matrix_skip;
  }
  KATYDID_SHARED int32_t input_scale_stride() const {
    return separate_scales.values == nullptr ? input.scale_stride() : separate_scales.slab_stride;
  }

  KATYDID_SHARED bool grouped() const { return grouping.groups != nullptr; }
  KATYDID_SHARED bool per_head() const { return input_stride > 0; }
  KATYDID_SHARED int32_t first_input_byte(int32_t matrix) const { return matrix * input_stride * 2; }
  KATYDID_SHARED int32_t first_output_column(int32_t matrix) const {
    return per_head() ? matrix * weights.rows : 0;
  }
  // The groups or heads.
  int32_t products() const { return per_head() ? weights.matrices : grouping.count; }

  // The outputs that a tile of so many weight rows yields.
  KATYDID_SHARED int32_t tile_outputs(int32_t tile_rows) const {
    return weights.gated ? tile_rows / 2 : tile_rows;
  }
  KATYDID_SHARED int32_t column_tiles(int32_t tile_rows) const {
    return divide_up(weights.rows, tile_outputs(tile_rows));
  }

  int32_t typical_group_rows() const {
    return grouped() ? divide_up(grouping.total_rows, grouping.count * rarity) : input.rows;
  }

  // No division of the rows among the groups needs more tiles than this.
  int32_t most_token_tiles(int32_t tile_tokens) const {
    if (!grouped()) return products() * divide_up(input.rows, tile_tokens);
    const int32_t used = grouping.count < grouping.total_rows ? grouping.count : grouping.total_rows;
    return used + (grouping.total_rows - used) / tile_tokens;
  }
};

namespace hopper {
class TilingChooser;
}

// Runs GEMMs on the best kernel that the device has for each.
class GemmRunner {
 public:
  // With `repeatable`, no sum is split along K, so a row's result never depends on the other rows.
  GemmRunner(const Device& device, bool repeatable);

  void run(const Gemm& gemm) const;
  // Whether a GEMM on this input keeps off the one workspace, and so may go on a second stream.
  bool can_run_beside_others(const Tensor& input) const;
  bool repeatable() const { return repeatable_; }

 private:
  const Device& device_;
  bool repeatable_;
  Buffer workspace_{nullptr, nullptr};
  std::shared_ptr<hopper::TilingChooser> chooser_;  // only on Hopper
};

}  // namespace katydid::cuda
