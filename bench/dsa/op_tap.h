#pragma once

#include <memory>
#include <utility>

#include "ops/forwarding_backend.h"

namespace katydid::bench {

// Stands between a latent layer and its backend, and remembers the layer's last ops. They say where its
// weights and its intermediate results are.
class OpTap final : public ForwardingBackend {
 public:
  // Unless `running`, the layer's ops are remembered and nothing more.
  OpTap(std::unique_ptr<Backend> inner, bool running)
      : ForwardingBackend(std::move(inner)), running_(running) {}

  const LatentAttention& attention() const { return attention_; }
  // The Linear before the attention, if the layer ran that, and the one after.
  const Linear& first_projection() const { return first_projection_; }
  const Linear& last_projection() const { return last_linear_; }

  using ForwardingBackend::run;
  void run(const Quantize& op) override { pass_on(op); }
  void run(const Linear& op) override { pass_on(last_linear_ = op); }

  void run(const LatentAttention& op) override {
    first_projection_ = last_linear_;
    pass_on(attention_ = op);
  }

 private:
  template <typename Op>
  void pass_on(const Op& op) {
    if (running_) ForwardingBackend::run(op);
  }

  bool running_;
  LatentAttention attention_;
  Linear first_projection_;
  Linear last_linear_;
};

}  // namespace katydid::bench
