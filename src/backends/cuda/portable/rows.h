#pragma once

// The ops that work on each row by itself.

#include "backends/cuda/device.h"
#include "backends/cuda/step_plan.h"
#include "ops/ops.h"

namespace katydid::cuda::portable {

// `last_tokens` is the token that each slot last sampled.
void run_embed(const Device& device, const Embed& op, const StepPlan& plan, const int32_t* last_tokens);
void run_add_norm(const Device& device, const AddNorm& op);
void run_gather(const Device& device, const GatherLogitRows& op, const StepPlan& plan);
// RowOrder::kToGroup takes the group's plan.
void run_copy_rows(const Device& device, const CopyRows& op, const StepPlan& plan);
// Multiplies a BF16 tensor by the sigmoid of another.
void run_gates(const Device& device, const Tensor& gates, const Tensor& out);
// Copies the first columns of a BF16 tensor into another of any type, quantising if that is FP8.
void run_convert(const Device& device, const Tensor& input, const Tensor& out);

// The scales of FP8 rows that come in equal groups, at any distances.
struct ScaleGrid {
  float* values = nullptr;
  int32_t group_rows = INT32_MAX;
  int64_t group_stride = 0;
  int64_t row_stride = 1;
  int64_t block_stride = 0;

  KATYDID_SHARED float* at(int32_t row, int32_t block) const {
    const int32_t group = row < group_rows ? 0 : row / group_rows;
    return values + group * group_stride + (row - group * group_rows) * row_stride + block * block_stride;
  }
};

// The same for FP8 whose scales lie elsewhere. With `powers_of_two` they are IndexScale's.
void run_quantize(const Device& device, const Tensor& input, const Tensor& out, const ScaleGrid& scales,
                  bool powers_of_two = false);

}  // namespace katydid::cuda::portable
