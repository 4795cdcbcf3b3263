#include "backends/cuda/stand_in.h"

#include <algorithm>

#include "backends/cuda/carver.h"
#include "backends/cuda/code_packing.h"
#include "backends/cuda/index_plan.h"
#include "backends/cuda/low_rank_layout.h"
#include "backends/cuda/step_graphs.h"
#include "base/error.h"
#include "ops/group_batch.h"

namespace katydid {
namespace cuda {
namespace {

constexpr size_t kMebibyte = size_t{1} << 20;
// The driver's context, and what the backend takes as it opens.
constexpr size_t kOpenedBytes = 620 * kMebibyte;
// NCCL's buffers and kernels. This has not been measured.
constexpr size_t kLinkBytes = 1024 * kMebibyte;
// Allocations of more than half of this take whole ones.
constexpr size_t kPageBytes = 2 * kMebibyte;
// The backend's allowance for kernels, and attention's partial results.
constexpr size_t kFixedScratchBytes = (64 + 12) * kMebibyte;
constexpr size_t kGraphBytes = 8 * kMebibyte;
constexpr size_t kIndexWaveBytes = 256 * kMebibyte;
constexpr size_t kPlanBytesPerToken = 128;

// That of the checkpoint's weight, for which a dummy may stand.
PieceFormat stored_piece_format(const HostWeight& weight, const StandInOptions& options) {
  if (weight.round_to.type == CodeType::kInt4 && options.float4_codes) {
    return piece_format(
        {.parts = {weight.parts.front()}, .round_to = {CodeType::kFloat4, block_of(CodeType::kFloat4)}});
  }
  PieceFormat format = piece_format(weight);
  format.zero_points |= options.zero_points && weight.round_to.present();
  return format;
}

// As PackedMatrices lays them out: in slabs of 128 bytes, or of pieces.
size_t packed_bytes(const HostWeight& weight, const StandInOptions& options) {
  const size_t matrices = size_t{1} * weight.experts * (weight.gated ? 2 : 1);
  const size_t rows = weight.rows() / (weight.gated ? 2 : 1);
  const size_t slabs = divide_up(weight.columns(), weight.float8() ? 128 : kPieceColumns);
  const size_t channel_scales = sizeof(float) * round_up(matrices * rows, 4);
  if (weight.float8()) {
    const bool by_row = weight.parts.front().scales.block_rows == 1;
    return matrices * slabs * (128 * rows + sizeof(float) * divide_up(rows, 16)) +
           (by_row ? channel_scales : 0);
  }
  const PieceFormat pieces = stored_piece_format(weight, options);
  if (pieces.type == CodeType::kNone) return matrices * slabs * 128 * rows;
  return matrices * slabs * pieces.row_bytes() * round_up(rows, kPieceRows) + channel_scales;
}

size_t sampler_bytes(const Capacity& capacity) {
  const size_t row = sizeof(float) * (capacity.vocabulary + kMaxListedTokens);
  return capacity.slots * (row + sizeof(LogitEdit) * kMaxLogitEdits) +
         capacity.logit_rows * (row + sizeof(uint32_t) * mask_words(capacity.vocabulary)) +
         sizeof(int32_t) * capacity.context;
}

size_t step_plan_bytes(const Capacity& capacity) {
  const size_t tables = sizeof(int32_t) * capacity.slots * divide_up(capacity.context, capacity.page_size);
  return (capacity.attention_groups > 1 ? 2 : 1) *
         (kPlanBytesPerToken * capacity.tokens + (capacity.window_pages ? 4 : 1) * tables);
}

class StandIn final : public Backend {
 public:
  explicit StandIn(const StandInOptions& options)
      : options_(options), used_bytes_(kOpenedBytes + (options.linked ? kLinkBytes : 0)) {}

  std::string description() const override { return std::string(options_.gpu.product); }
  bool is_gpu() const override { return true; }
  DType activation_type() const override { return DType::kBFloat16; }

  MemoryInfo memory() const override {
    const size_t total = options_.gpu.total_bytes();
    return {total, total - used_bytes_};
  }

  Buffer allocate(size_t bytes) override {
    take(bytes);
    return {this, [](void* /*address*/) {}};
  }

  void upload(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) override {}
  void download(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) override {}

  std::unique_ptr<Weight> pack(const HostWeight& source) override {
    auto weight = std::make_unique<Weight>();
    weight->rows = source.rows();
    weight->columns = source.columns();
    weight->gated = source.gated;
    weight->experts = source.experts;
    weight->float8_input = source.float8();
    weight->bytes = packed_bytes(source, options_);
    take(weight->bytes);
    return weight;
  }

  void repack(const HostWeight& /*source*/, Weight& /*weight*/) override {}

  size_t scratch_bytes(const Capacity& capacity) const override {
    size_t bytes = kFixedScratchBytes + step_plan_bytes(capacity) + sampler_bytes(capacity) +
                   kGraphBytes * graph_shapes(capacity, options_.cuda.max_graph_batch).size();
    if (capacity.latent_shape && capacity.latent_shape->top_k > 0) {
      const IndexPlanner planner(capacity, options_.gpu.multiprocessors, kIndexWaveBytes);
      bytes += sizeof(float) * kIndexTileKeys * planner.score_tiles();
    }
    return bytes;
  }

  size_t scratch_bytes(const MixtureOfExperts& op) const override {
    const int32_t choices = op.input.rows * op.routing.experts_per_token;
    const int32_t rows = choices + std::min(choices, op.gate_up->experts) * (kGroupAlignment - 1);
    Carver carver;
    carver.take_tensor(op.gate_up->float8_input ? DType::kFloat8 : DType::kBFloat16, rows, op.down->columns);
    carver.take_tensor(DType::kBFloat16, rows, op.input.columns);
    return carver.used();
  }

  size_t scratch_bytes(const LatentAttention& op) const override {
    const LatentShape& shape = op.shape;
    Carver carver;
    const auto take_columns = [&](int32_t columns, DType type = DType::kBFloat16) {
      carver.take_tensor(type, op.projected.rows, columns);
    };
    if (op.query_up != nullptr) {
      take_columns(op.query_up->columns, op.query_up->float8_input ? DType::kFloat8 : DType::kBFloat16);
      take_columns(op.query_up->rows);
    }
    take_columns(2 * shape.heads * shape.rank);
    if (op.indexer.present()) {
      take_columns(shape.index_size + shape.index_heads, DType::kFloat32);
      for (const DType type : {DType::kBFloat16, DType::kFloat8})
        take_columns(shape.index_heads * shape.index_size, type);
    }
    return carver.used();
  }

  size_t scratch_bytes(const AddLowRank& op) const override { return low_rank_scratch_bytes(op); }

  void join(Communicator& /*ranks*/) override {}

  void reserve(const Capacity& capacity) override {
    capacity_ = capacity;
    take(scratch_bytes(capacity));
  }

  void launch(const Batch& batch, const Forward& forward) override {
    GroupBatch group;
    if (capacity_.attention_groups > 1)
      group.take_from(batch, capacity_.attention_group, capacity_.page_size);
    forward({static_cast<int32_t>(batch.tokens.size()), static_cast<int32_t>(batch.sampling.size()),
             batch.program, static_cast<int32_t>(group.batch.tokens.size())});
  }

  void supply_masks(std::span<const uint32_t> /*masks*/) override {}
  StepResult collect() override { return {}; }

  void run(const Embed& /*op*/) override {}
  void run(const AddNorm& /*op*/) override {}
  void run(const Quantize& /*op*/) override {}
  void run(const Linear& /*op*/) override {}
  void run(const AddLowRank& /*op*/) override {}
  void run(const GroupedLinear& /*op*/) override {}
  void run(const MixtureOfExperts& /*op*/) override {}
  void run(const Attention& /*op*/) override {}
  void run(const LatentAttention& /*op*/) override {}
  void run(const GatedDelta& /*op*/) override {}
  void run(const CopyRows& /*op*/) override {}
  void run(const GatherLogitRows& /*op*/) override {}
  void run(const AllReduce& /*op*/) override {}
  void run(const AllGather& /*op*/) override {}
  void run(const Sample& /*op*/) override {}
  void run(const Deliver& /*op*/) override {}

 private:
  void take(size_t bytes) {
    const size_t rounded = round_up(bytes, bytes > kPageBytes / 2 ? kPageBytes : 512);
    if (rounded > memory().free_bytes) fail("the GPU has no room for another {}", formatted_bytes(bytes));
    used_bytes_ += rounded;
  }

  StandInOptions options_;
  size_t used_bytes_;  // nothing is given back
  Capacity capacity_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_stand_in(const StandInOptions& options) {
  return std::make_unique<cuda::StandIn>(options);
}

}  // namespace katydid
