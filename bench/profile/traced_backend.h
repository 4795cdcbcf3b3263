#pragma once

#include <memory>
#include <utility>

#include "bench/profile/tracer.h"
#include "ops/forwarding_backend.h"

namespace katydid::bench {

// Tells a tracer of each op, once it has one.
class TracedBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Tracer& attach(std::unique_ptr<Tracer> tracer) { return *(tracer_ = std::move(tracer)); }

  using ForwardingBackend::run;
  void run(const Embed& op) override { pass_on(op); }
  void run(const AddNorm& op) override { pass_on(op); }
  void run(const Quantize& op) override { pass_on(op); }
  void run(const Linear& op) override { pass_on(op); }
  void run(const GroupedLinear& op) override { pass_on(op); }
  void run(const MixtureOfExperts& op) override { pass_on(op); }
  void run(const Attention& op) override { pass_on(op); }
  void run(const LatentAttention& op) override { pass_on(op); }
  void run(const GatedDelta& op) override { pass_on(op); }
  void run(const CopyRows& op) override { pass_on(op); }
  void run(const GatherLogitRows& op) override { pass_on(op); }
  void run(const AllReduce& op) override { pass_on(op); }
  void run(const AllGather& op) override { pass_on(op); }
  void run(const Sample& op) override { pass_on(op); }

 private:
  template <typename Op>
  void pass_on(const Op& op) {
    if (tracer_) tracer_->begin(std::make_shared<OpCall>(describe(op)));
    ForwardingBackend::run(op);
    if (tracer_) tracer_->end();
  }

  std::unique_ptr<Tracer> tracer_;
};

}  // namespace katydid::bench
