#include "backends/cuda/cuda_backend.h"

#include <algorithm>
#include <cstdlib>
#include <utility>
#include <vector>

#include "backends/cuda/adapter_planner.h"
#include "backends/cuda/attention.h"
#include "backends/cuda/backend_device.h"
#include "backends/cuda/collectives.h"
#include "backends/cuda/device.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/graph.h"
#include "backends/cuda/latent.h"
#include "backends/cuda/low_rank_layout.h"
#include "backends/cuda/mixture.h"
#include "backends/cuda/packed_weight.h"
#include "backends/cuda/portable/gated_delta.h"
#include "backends/cuda/portable/rows.h"
#include "backends/cuda/sampler.h"
#include "backends/cuda/step_graphs.h"
#include "backends/cuda/step_plan.h"
#include "base/error.h"
#include "ops/batch_check.h"
#include "ops/group_batch.h"
#include "ops/op_check.h"

namespace katydid {
namespace cuda {
namespace {

// The driver's own memory for kernels, which it loads on first use, and for each graph.
constexpr size_t kKernelAllowance = size_t{64} << 20;
constexpr size_t kGraphAllowance = size_t{8} << 20;

struct RecordedStep {
  GraphShape shape;
  Graph graph;
  Sample sample;  // where it leaves its logits, for the rows that wait for masks
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const CudaOptions& options)
      : options_(options),
        device_(options.device_index, options.portable_only, options.overlap_launches, options.sharers),
        packer_(device_),
        gemm_(device_, options.deterministic),
        mixture_(device_, gemm_),
        collectives_(device_, options.deterministic) {}

  ~CudaBackend() override {
    cudaSetDevice(device_.index());
    if (collectives_.has_failed()) collectives_.abandon();
    cudaStreamSynchronize(device_.stream());
  }

  std::string description() const override { return device_.name(); }
  bool is_gpu() const override { return true; }
  DType activation_type() const override { return DType::kBFloat16; }

  MemoryInfo memory() const override {
    device_.make_current();
    MemoryInfo info;
    check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "measuring memory");
    return info;
  }

  Buffer allocate(size_t bytes) override {
    device_.make_current();
    return allocate_device(bytes);
  }

  void upload(void* destination, const void* source, size_t bytes) override {
    device_.make_current();
    device_.copy(destination, source, bytes);
    device_.synchronize();
  }

  void download(void* destination, const void* source, size_t bytes) override {
    upload(destination, source, bytes);
  }

  std::unique_ptr<Weight> pack(const HostWeight& weight) override {
    device_.make_current();
    check_weight(weight);
    return packer_.pack(weight);
  }

  void repack(const HostWeight& source, Weight& weight) override {
    device_.make_current();
    check_replacement(source, weight);
    device_.synchronize();
    packer_.fill(source, static_cast<PackedWeight&>(weight));
  }

  size_t scratch_bytes(const Capacity& capacity) const override {
    const size_t plans = capacity.attention_groups > 1 ? 2 : 1;
    return AttentionRunner::device_bytes(device_, capacity) +
           plans * StepPlanner::plan_bytes(device_, capacity) + Sampler::device_bytes(capacity) +
           AdapterPlanner::device_bytes(capacity) +
           (capacity.latent_shape ? LatentRunner::device_bytes(device_, capacity) : 0) + kKernelAllowance +
           kGraphAllowance * graph_shapes(capacity, options_.max_graph_batch).size();
  }

  size_t scratch_bytes(const MixtureOfExperts& op) const override { return MixtureRunner::scratch_bytes(op); }

  size_t scratch_bytes(const LatentAttention& op) const override { return LatentRunner::scratch_bytes(op); }

  size_t scratch_bytes(const AddLowRank& op) const override { return low_rank_scratch_bytes(op); }

  void join(Communicator& ranks) override {
    device_.make_current();
    collectives_.join(ranks);
  }

  void reserve(const Capacity& capacity) override {
    device_.make_current();
    device_.synchronize();
    check_capacity(capacity);
    capacity_ = capacity;
    graphs_.clear();
    planner_.emplace(device_, capacity, options_.deterministic);
    group_planner_.reset();
    if (capacity.attention_groups > 1) group_planner_.emplace(device_, capacity, options_.deterministic);
    attention_.emplace(device_, capacity, options_.deterministic);
    sampler_.emplace(device_, capacity);
    adapters_.reset();
    if (capacity.adapter_slots > 0) adapters_.emplace(device_, capacity);
    latent_.reset();
    if (capacity.latent_shape) latent_.emplace(device_, gemm_, capacity);
  }

  void warm_up(const Forward& forward) override {
    device_.make_current();
    graphs_.clear();
    for (const GraphShape& shape : graph_shapes(capacity_, options_.max_graph_batch)) {
      plan({}, shape.shape, shape.form);
      graphs_.push_back({shape, Graph(device_, [&] { forward(plan_.shape); }), sample_});
      device_.synchronize();
    }
  }

  void launch(const Batch& batch, const Forward& forward) override {
    KATYDID_CHECK(sampler_.has_value() && sampler_->uncollected_steps() < 2 && awaiting_masks_ == nullptr);
    check_batch(batch, capacity_);
    device_.make_current();
    for (const SamplerSetup& setup : batch.sampler_setups) sampler_->set_up(setup);
    delivered_ = {};

    const int32_t group_tokens = group_planner_ ? most_group_tokens(batch, capacity_.attention_groups) : 0;
    const auto recorded = std::ranges::find_if(
        graphs_, [&](const RecordedStep& step) { return step.shape.serves(batch, group_tokens); });
    if (recorded != graphs_.end()) {
      plan(batch, recorded->shape.shape, recorded->shape.form);
      recorded->graph.replay(device_);
      sample_ = recorded->sample;
    } else {
      plan(batch,
           {static_cast<int32_t>(batch.tokens.size()), static_cast<int32_t>(batch.sampling.size()),
            batch.program},
           StepForm::kExact);
      forward(plan_.shape);
    }
    if (batch.masks > 0) {
      awaiting_masks_ = &batch;
    } else {
      sampler_->send_results(batch, sample_, delivered_);
    }
  }

  void supply_masks(std::span<const uint32_t> masks) override {
    KATYDID_CHECK(awaiting_masks_ != nullptr &&
                  std::ssize(masks) == int64_t{awaiting_masks_->masks} * mask_words(capacity_.vocabulary));
    device_.make_current();
    sampler_->sample_masked_rows(sample_, plan_, masks);
    sampler_->send_results(*std::exchange(awaiting_masks_, nullptr), sample_);
  }

  StepResult collect() override {
    KATYDID_CHECK(sampler_->uncollected_steps() > 0);
    device_.make_current();
    collectives_.wait_for(sampler_->oldest_end());
    return sampler_->collect();
  }

  void run(const Embed& op) override {
    portable::run_embed(device_, op, plan_, sampler_->memory().last_tokens);
  }

  void run(const AddNorm& op) override {
    check_op(op, activation_type());
    if (!op.partial) return portable::run_add_norm(device_, op);
    check_op(AllReduce{op.pending}, activation_type());
    collectives_.run(op);
  }

  void run(const Quantize& op) override {
    check_op(op, activation_type());
    portable::run_convert(device_, op.input, op.out);
  }

  void run(const Linear& op) override {
    check_op(op, activation_type());
    multiply(op, {});
  }

  void run(const AddLowRank& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(adapters_.has_value());
    adapters_->run(op);
  }

  void run(const GroupedLinear& op) override {
    check_op(op, activation_type());
    multiply(op.linear, op.grouping);
  }

  void run(const MixtureOfExperts& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(op.input.rows == plan_.shape.token_rows);
    mixture_.run(op, plan_.places);
  }

  void run(const Attention& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(op.scale > 0 && op.qkv.rows == group_plan_.shape.token_rows);
    if (op.qkv.rows == 0) return;
    const StepPlanner& planner = group_planner_ ? *group_planner_ : *planner_;
    attention_->run(op, op.window > 0 ? planner.with_window_pages(group_plan_) : group_plan_);
  }

  void run(const LatentAttention& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(op.scale > 0 && op.projected.rows == group_plan_.shape.token_rows);
    KATYDID_CHECK(op.shape == capacity_.latent_shape);
    if (op.projected.rows > 0) latent_->run(op, group_plan_);
  }

  void run(const GatedDelta& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(op.shape == capacity_.delta_shape && op.projected.rows == group_plan_.shape.token_rows);
    if (op.projected.rows == 0) return;
    portable::run_gated_delta(device_, op, group_plan_, capacity_.draft_tokens, options_.deterministic);
  }

  void run(const CopyRows& op) override {
    check_op(op, activation_type());
    KATYDID_CHECK(group_planner_ || (op.order != RowOrder::kToGroup && op.order != RowOrder::kFromGroup));
    portable::run_copy_rows(device_, op, op.order == RowOrder::kToGroup ? group_plan_ : plan_);
  }

  void run(const GatherLogitRows& op) override { portable::run_gather(device_, op, plan_); }

  void run(const AllReduce& op) override {
    check_op(op, activation_type());
    collectives_.run(op);
  }

  void run(const AllGather& op) override { collectives_.run(op); }

  void run(const Sample& op) override {
    sample_ = op;
    portable::run_sample(device_, op, plan_, sampler_->memory());
  }

  void run(const Deliver& op) override {
    check_tensor(op.rows, op.rows.type == DType::kFloat32 ? DType::kFloat32 : activation_type(),
                 plan_.shape.logit_rows, capacity_.delivered_size);
    delivered_ = op.rows;
  }

  const Device& device() const { return device_; }

 private:
  void plan(const Batch& batch, StepShape shape, StepForm form) {
    plan_tokens(batch, shape, form);
    if (adapters_) adapters_->plan(batch, plan_.shape);
  }

  void plan_tokens(const Batch& batch, StepShape shape, StepForm form) {
    if (!group_planner_) {
      group_plan_ = plan_ = planner_->plan(batch, shape, form);
      if (latent_) latent_->plan(batch, shape, form == StepForm::kDrafts);
      return;
    }
    group_.take_from(batch, capacity_.attention_group, capacity_.page_size);
    if (form == StepForm::kExact) shape.group_rows = static_cast<int32_t>(group_.batch.tokens.size());
    plan_ = planner_->plan(batch, shape, form, &group_.rows);
    group_plan_ = {};
    if (shape.group_rows == 0) return;
    const StepShape own{shape.group_rows, std::min(shape.group_rows, shape.logit_rows), shape.program};
    group_plan_ = group_planner_->plan(group_.batch, own, form);
    if (latent_) latent_->plan(group_.batch, own, form == StepForm::kDrafts);
  }

  void multiply(const Linear& op, const Grouping& grouping) {
    gemm_.run({op.input, PackedWeight::of(*op.weight), op.bias, op.activation, op.out, grouping});
  }

  CudaOptions options_;
  Device device_;
  WeightPacker packer_;
  GemmRunner gemm_;
  MixtureRunner mixture_;
  Collectives collectives_;  // outlasts the graphs
  Capacity capacity_;
  std::optional<StepPlanner> planner_;
  std::optional<StepPlanner> group_planner_;  // only with several attention groups
  GroupBatch group_;
  std::optional<Sampler> sampler_;
  std::optional<LatentRunner> latent_;
  std::optional<AttentionRunner> attention_;
  std::optional<AdapterPlanner> adapters_;
  std::vector<RecordedStep> graphs_;
  StepPlan plan_;
  StepPlan group_plan_;  // the same, but for attention groups
  Sample sample_;        // of the step being launched
  Tensor delivered_;     // by the step being launched
  const Batch* awaiting_masks_ = nullptr;
};

}  // namespace

const Device& device_of(const Backend& backend) { return dynamic_cast<const CudaBackend&>(backend).device(); }

}  // namespace cuda

void prepare_cuda_for_ranks() {
  setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  // Streams that share one of the GPU's queues would hold each other up.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
}

std::optional<std::string> cuda_obstacle(int32_t device_index) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  int devices = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&devices); status != cudaSuccess) {
    cudaGetLastError();
    if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
    return formatted("the NVIDIA driver supports CUDA {}, and this binary needs {}", driver / 1000,
                     CUDART_VERSION / 1000);
  }
  if (device_index < 0 || device_index >= devices) {
    return formatted("there is no GPU {}; this machine has {}", device_index, devices);
  }
  int major = 0;
  int minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device_index);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device_index);
  if (major < 8) return formatted("the GPU has compute capability {}.{}, and 8.0 is the least", major, minor);
  return std::nullopt;
}

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options) {
  if (const auto obstacle = cuda_obstacle(options.device_index)) fail("cannot use a GPU: {}", *obstacle);
  return std::make_unique<cuda::CudaBackend>(options);
}

}  // namespace katydid
