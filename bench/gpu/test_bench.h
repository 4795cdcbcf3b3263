#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/device.h"
#include "backends/cuda/gemm.h"
#include "backends/cuda/packed_weight.h"
#include "bench/baseline.h"
#include "bench/checks.h"
#include "bench/gpu/benchmarks.h"

namespace katydid::bench {

struct OwnedTensor : Tensor {
  Buffer memory{nullptr, nullptr};
};

// What the GPU benchmarks share: the device, random data, the way of timing, and the report.
class TestBench {
 public:
  TestBench(const KernelOptions& options, const std::vector<std::string>& header);

  const cuda::Device& device() const { return device_; }
  const cuda::GemmRunner& gemm() const { return gemm_; }
  std::unique_ptr<cuda::PackedWeight> pack(const HostWeight& weight) { return packer_.pack(weight); }

  // Filled with NaN.
  OwnedTensor output(DType type, int32_t rows, int32_t columns) const;
  void poison(const Tensor& tensor) const;
  // Normally distributed, and already quantised if FP8.
  OwnedTensor random_input(DType type, int32_t rows, int32_t columns);
  // What one row's elements stand for.
  std::vector<float> read_row(const Tensor& tensor, int32_t row) const;

  // How many separate sets of data keep every call's operands out of L2.
  static int32_t sets_for(size_t bytes_per_set);
  // The median time of one call, when calls numbered from 0 follow each other in a graph.
  double microseconds(int32_t sets, const std::function<void(int32_t)>& call, bool briefly = false);

  // Adds a line to the output file, if there is one.
  void record(const std::vector<std::string>& cells) { out_.record(cells); }

 private:
  cuda::Device device_;
  cuda::WeightPacker packer_;
  cuda::GemmRunner gemm_;
  Buffer noise_;
  uint64_t inputs_made_ = 0;
  std::chrono::steady_clock::time_point rested_at_;
  ResultFile out_;
};

// A weight of seeded random elements that keeps outputs near 1. `rows` counts gate and up together.
HostWeight random_weight(int32_t experts, int32_t rows, int32_t columns, bool gated, bool float8,
                         uint64_t seed);

// Runs ops on the scalar reference.
void with_reference(const std::function<void(Backend&)>& work);

}  // namespace katydid::bench
