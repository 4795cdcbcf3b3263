#include "backends/cuda/latent.h"

#include <algorithm>
#include <functional>

#include "backends/cuda/carver.h"
#include "backends/cuda/hopper/latent_attender.h"
#include "backends/cuda/portable/latent_store.h"
#include "backends/cuda/portable/rows.h"

namespace katydid::cuda {

LatentAttender::LatentAttender(const Device& device, const Capacity& capacity) {
  if constexpr (KATYDID_HOPPER) {
    if (hopper::LatentAttender::supports(device, capacity))
      hopper_ = std::make_shared<hopper::LatentAttender>(device, capacity);
  }
  if (!hopper_) portable_.emplace(device, capacity);
}

size_t LatentAttender::device_bytes(const Device& device, const Capacity& capacity) {
  if constexpr (KATYDID_HOPPER) {
    if (hopper::LatentAttender::supports(device, capacity))
      return hopper::LatentAttender::device_bytes(device, capacity);
  }
  return portable::LatentAttender::device_bytes(device, capacity);
}

void LatentAttender::plan([[maybe_unused]] const Batch& batch, [[maybe_unused]] StepShape shape) {
  if constexpr (KATYDID_HOPPER) {
    if (hopper_) hopper_->plan(batch, shape);
  }
}

void LatentAttender::run(const LatentHeads& heads, const StepPlan& plan) const {
  if constexpr (KATYDID_HOPPER) {
    if (hopper_) hopper_->run(heads, plan);
  }
  if (portable_) portable_->run(heads, plan);
}

// No two of these overlap, since the indexer's kernels run beside the query path's.
struct LatentRunner::Scratch {
  Tensor query_latent;
  Tensor queries;
  Tensor absorbed;
  Tensor attended;
  Tensor values;  // op.out itself, unless they are quantised by a launch of their own
  Tensor index_keys;
  float* index_parts = nullptr;
  Tensor index_queries;
  void* indexer = nullptr;

  Scratch(Carver& carver, const LatentAttention& op) : queries(op.projected), values(op.out) {
    const LatentShape& shape = op.shape;
    const auto take = [&](int32_t columns, DType type = DType::kBFloat16) {
      return carver.take_tensor(type, op.projected.rows, columns);
    };
    if (op.query_up != nullptr) {
      query_latent =
          take(op.query_up->columns, op.query_up->float8_input ? DType::kFloat8 : DType::kBFloat16);
      queries = take(op.query_up->rows);
    }
    absorbed = take(shape.heads * shape.rank);
    attended = take(shape.heads * shape.rank);
    // A GEMM's tile holds one head, and so can quantise only where no scale spans two.
    if (op.out.type == DType::kFloat8 && op.value_up->rows % kScaleBlock != 0) values = take(op.out.columns);
    if (op.indexer.present()) {
      index_keys = take(shape.index_size + shape.index_heads, DType::kFloat32);
      // Even when there are too many rows to use it, so that scratch never shrinks as rows grow.
      Tensor few = op.indexer.input;
      few.rows = std::min(few.rows, portable::kMostProjectedTokens);
      index_parts = carver.take<float>(size_t{1} * portable::index_projection_parts(few) * few.rows *
                                       index_keys.columns);
      index_queries = take(shape.index_heads * shape.index_size);
      indexer = carver.take<std::byte>(IndexRunner::scratch_bytes(op));
    }
  }
};

LatentRunner::LatentRunner(const Device& device, const GemmRunner& gemm, const Capacity& capacity)
    : device_(device), gemm_(gemm), attender_(device, capacity), side_(device) {
  if (capacity.latent_shape->top_k > 0) indexer_.emplace(device, capacity);
}

size_t LatentRunner::device_bytes(const Device& device, const Capacity& capacity) {
  return LatentAttender::device_bytes(device, capacity) +
         (capacity.latent_shape->top_k > 0 ? IndexRunner::device_bytes(device, capacity) : 0);
}

size_t LatentRunner::scratch_bytes(const LatentAttention& op) {
  Carver carver;
  const Scratch measured(carver, op);
  return carver.used();
}

void LatentRunner::plan(const Batch& batch, StepShape shape, bool drafts) {
  attender_.plan(batch, shape);
  if (indexer_) indexer_->plan(batch, shape, drafts);
}

void LatentRunner::run(const LatentAttention& op, const StepPlan& plan) const {
  Carver carver(op.scratch);
  const Scratch scratch(carver, op);
  const int32_t query_stride = op.key_up->columns + op.shape.rotary_size;

  const Indexer& indexer = op.indexer;
  // Cutting K would make a token's index key depend on the size of its batch.
  const int32_t parts =
      indexer.present() && !gemm_.repeatable() ? portable::index_projection_parts(indexer.input) : 0;
  portable::normalise_and_store(device_, op, plan, scratch.query_latent,
                                parts > 0 ? scratch.index_parts : nullptr);

  const std::function<void()> make_queries = [&] {
    if (op.query_up != nullptr)
      gemm_.run(
          {.input = scratch.query_latent, .weights = PackedWeight::of(*op.query_up), .out = scratch.queries});
    multiply_heads(scratch.queries, query_stride, *op.key_up, scratch.absorbed);
  };
  const std::function<void()> select = [&] {
    if (indexer.present()) select_tokens(op, plan, scratch, parts);
  };
  if (indexer.present() && gemm_.can_run_beside_others(indexer.input) &&
      gemm_.can_run_beside_others(scratch.query_latent)) {
    // Which path goes on the side stream, and so is queued first, was chosen by measurement.
    side_.branch(parts > 0 ? make_queries : select);
    (parts > 0 ? select : make_queries)();
    side_.join();
  } else {
    make_queries();
    select();
  }

  attender_.run({.shape = op.shape,
                 .absorbed = scratch.absorbed,
                 .queries = scratch.queries,
                 .query_stride = query_stride,
                 .rotary_table = op.rotary_table,
                 .pairs = op.pairs,
                 .scale = op.scale,
                 .cache = op.cache,
                 .selection = op.selection,
                 .out = scratch.attended},
                plan);
  multiply_heads(scratch.attended, op.shape.rank, *op.value_up, scratch.values);
  if (scratch.values.type != op.out.type) portable::run_convert(device_, scratch.values, op.out);
}

// Writes only the index cache and the selection. With no `key_parts`, the keys have yet to be projected.
void LatentRunner::select_tokens(const LatentAttention& op, const StepPlan& plan, const Scratch& scratch,
                                 int32_t key_parts) const {
  IndexKeys keys{scratch.index_parts, key_parts};
  if (key_parts == 0) {
    gemm_.run({.input = op.indexer.input,
               .weights = PackedWeight::of(*op.indexer.key_and_weights),
               .out = scratch.index_keys});
    keys = {scratch.index_keys.as<float>()};
  }
  gemm_.run({.input = scratch.query_latent,
             .weights = PackedWeight::of(*op.indexer.query),
             .out = scratch.index_queries,
             .grouping = indexer_->scored_rows(),
             .groups_settled = true,
             .optional = true});
  indexer_->prepare(op, plan, keys, scratch.index_queries, scratch.indexer);
  indexer_->select(op, plan, scratch.indexer);
}

void LatentRunner::multiply_heads(const Tensor& input, int32_t stride, const Weight& weight,
                                  const Tensor& out) const {
  gemm_.run({.input = input, .weights = PackedWeight::of(weight), .out = out, .input_stride = stride});
}

}  // namespace katydid::cuda
