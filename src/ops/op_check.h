#pragma once

#include "ops/adapter_ops.h"
#include "ops/collective_ops.h"
#include "ops/expert_ops.h"
#include "ops/latent_ops.h"
#include "ops/ops.h"
#include "ops/recurrent_ops.h"
#include "ops/weight.h"

// The parts of the ops' contracts that need no batch. Each throws if its argument breaks them, and costs a
// few comparisons. `activations` is the backend's activation type.

namespace katydid {

void check_weight(const HostWeight& weight);
// For Backend::repack.
void check_replacement(const HostWeight& source, const Weight& weight);
// Their messages are fit for users, since a checkpoint's config decides the shape.
void check_latent_shape(const LatentShape& shape);
void check_delta_shape(const DeltaShape& shape);

void check_op(const AddNorm& op, DType activations);
void check_op(const Quantize& op, DType activations);
void check_op(const Linear& op, DType activations);
void check_op(const AddLowRank& op, DType activations);
void check_op(const GroupedLinear& op, DType activations);
void check_op(const MixtureOfExperts& op, DType activations);
void check_op(const Attention& op, DType activations);
void check_op(const LatentAttention& op, DType activations);
void check_op(const GatedDelta& op, DType activations);
void check_op(const CopyRows& op, DType activations);
void check_op(const AllReduce& op, DType activations);
void check_op(const AllGather& op, int32_t rank, int32_t ranks);

void check_tensor(const Tensor& tensor, DType type, int64_t rows, int32_t columns);

}  // namespace katydid
