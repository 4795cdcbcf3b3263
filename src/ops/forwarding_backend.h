#pragma once

#include <memory>
#include <string>
#include <utility>

#include "ops/backend.h"

namespace katydid {

// Passes every call on, so that a subclass need override only those that it changes.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> device) : device_(std::move(device)) {}

  std::string description() const override { return device_->description(); }
  bool is_gpu() const override { return device_->is_gpu(); }
  DType activation_type() const override { return device_->activation_type(); }
  MemoryInfo memory() const override { return device_->memory(); }
  Buffer allocate(size_t bytes) override { return device_->allocate(bytes); }
  void upload(void* to, const void* from, size_t bytes) override { device_->upload(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override { device_->download(to, from, bytes); }
  std::unique_ptr<Weight> pack(const HostWeight& weight) override { return device_->pack(weight); }
  void repack(const HostWeight& source, Weight& weight) override { device_->repack(source, weight); }
  size_t scratch_bytes(const Capacity& capacity) const override { return device_->scratch_bytes(capacity); }
  size_t scratch_bytes(const MixtureOfExperts& op) const override { return device_->scratch_bytes(op); }
  size_t scratch_bytes(const LatentAttention& op) const override { return device_->scratch_bytes(op); }
  size_t scratch_bytes(const AddLowRank& op) const override { return device_->scratch_bytes(op); }
  void join(Communicator& ranks) override { device_->join(ranks); }
  void reserve(const Capacity& capacity) override { device_->reserve(capacity); }
  void warm_up(const Forward& forward) override { device_->warm_up(forward); }
  void run(const Embed& op) override { device_->run(op); }
  void run(const AddNorm& op) override { device_->run(op); }
  void run(const Quantize& op) override { device_->run(op); }
  void run(const Linear& op) override { device_->run(op); }
  void run(const AddLowRank& op) override { device_->run(op); }
  void run(const GroupedLinear& op) override { device_->run(op); }
  void run(const MixtureOfExperts& op) override { device_->run(op); }
  void run(const Attention& op) override { device_->run(op); }
  void run(const LatentAttention& op) override { device_->run(op); }
  void run(const GatedDelta& op) override { device_->run(op); }
  void run(const CopyRows& op) override { device_->run(op); }
  void run(const GatherLogitRows& op) override { device_->run(op); }
  void run(const AllReduce& op) override { device_->run(op); }
  void run(const AllGather& op) override { device_->run(op); }
  void run(const Sample& op) override { device_->run(op); }
  void run(const Deliver& op) override { device_->run(op); }
  void launch(const Batch& batch, const Forward& forward) override { device_->launch(batch, forward); }
  void supply_masks(std::span<const uint32_t> masks) override { device_->supply_masks(masks); }
  StepResult collect() override { return device_->collect(); }

 private:
  std::unique_ptr<Backend> device_;
};

}  // namespace katydid
