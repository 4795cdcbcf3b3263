#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "bench/profile/op_call.h"

namespace katydid::bench {

// A stretch of a step's time, in microseconds on any one clock.
struct Slice {
  std::shared_ptr<const OpCall> call;  // null outside the ops; an op's kernels share one
  std::string kernel;                  // empty unless kernels are timed one by one
  double start = 0;
  double end = 0;
};

// Times the ops of one backend's steps.
class Tracer {
 public:
  virtual ~Tracer() = default;

  virtual std::string method() const = 0;  // "kernel records"
  // Told of every op as it is issued, which for a graph is long before it runs.
  virtual void begin(std::shared_ptr<const OpCall> call) = 0;
  virtual void end() = 0;
  // `step` launches one step and collects it.
  virtual std::vector<Slice> trace(const std::function<void()>& step) = 0;
};

// For a backend that computes within `run`.
std::unique_ptr<Tracer> make_host_tracer();

// For one from make_cuda_backend, whose graphs must then be recorded anew, on this thread. It takes CUPTI's
// record of each kernel where it can, unless told to put events between the ops.
std::unique_ptr<Tracer> make_gpu_tracer(Backend& backend, bool events);

// Gives each kernel that ran the call of its launch, and a shorter name. Kernels of one name start in the
// order of their launches.
void attribute_kernels(const std::vector<Slice>& launches, std::vector<Slice>& kernels);

// Kernels overlap, since each may start while its predecessor runs. So each is charged the time from the end
// before its own, and the results, in that order, cover the step exactly once.
std::vector<Slice> charged(std::vector<Slice> slices);

}  // namespace katydid::bench
