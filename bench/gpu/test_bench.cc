#include "bench/gpu/test_bench.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <thread>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/graph.h"
#include "backends/cuda/portable/rows.h"
#include "base/error.h"
#include "bench/random_cache.h"
#include "ops/reference/reference_backend.h"

namespace katydid::bench {
namespace {

// Inputs are stretches of one pool of BF16 noise. Its length is prime, so no two rows of a tensor start
// alike.
constexpr int64_t kNoiseElements = 4'000'037;

int32_t usable_device() {
  if (const auto obstacle = cuda_obstacle()) fail("this benchmark needs a GPU: {}", *obstacle);
  return 0;
}

}  // namespace

TestBench::TestBench(const KernelOptions& options, const std::vector<std::string>& header)
    : device_(usable_device(), options.portable_only),
      packer_(device_),
      gemm_(device_, false),
      noise_(cuda::allocate_device(kNoiseElements * sizeof(uint16_t))),
      out_(options.out, options.baseline) {
  std::vector<uint16_t> noise(kNoiseElements);
  for (size_t index = 0; index < noise.size(); ++index)
    noise[index] = narrow_to_bfloat16(random_normal(1, index));
  device_.copy(noise_.get(), noise.data(), noise.size() * sizeof(uint16_t));
  record(header);
  std::puts(device_.name().c_str());
}

OwnedTensor TestBench::output(DType type, int32_t rows, int32_t columns) const {
  OwnedTensor tensor{{nullptr, type, rows, columns}};
  tensor.memory = cuda::allocate_device(tensor.bytes());
  tensor.data = tensor.memory.get();
  poison(tensor);
  return tensor;
}

void TestBench::poison(const Tensor& tensor) const {
  cuda::check(cudaMemsetAsync(tensor.data, 0xFF, tensor.bytes(), device_.stream()), "poisoning an output");
}

OwnedTensor TestBench::random_input(DType type, int32_t rows, int32_t columns) {
  OwnedTensor wide = output(DType::kBFloat16, rows, columns);
  auto start = static_cast<int64_t>(random_bits(4, inputs_made_++) % kNoiseElements);
  for (int64_t done = 0; done < wide.elements(); start = 0) {
    const int64_t count = std::min(wide.elements() - done, kNoiseElements - start);
    device_.copy(wide.as<uint16_t>() + done, static_cast<uint16_t*>(noise_.get()) + start,
                 count * sizeof(uint16_t));
    done += count;
  }
  if (type == DType::kBFloat16) return wide;
  OwnedTensor converted = output(type, rows, columns);
  cuda::portable::run_convert(device_, wide, converted);
  device_.synchronize();
  return converted;
}

std::vector<float> TestBench::read_row(const Tensor& tensor, int32_t row) const {
  const auto download = [&](void* destination, const void* source, size_t bytes) {
    device_.copy(destination, source, bytes);
    device_.synchronize();
  };
  return bench::read_row(download, tensor, row);
}

int32_t TestBench::sets_for(size_t bytes_per_set) {
  return static_cast<int32_t>(std::clamp<size_t>(300'000'000 / bytes_per_set + 1, 2, 64));
}

double TestBench::microseconds(int32_t sets, const std::function<void(int32_t)>& call, bool briefly) {
  const int32_t calls = round_up(8, sets);
  const cuda::Graph graph(device_, [&] {
    for (int32_t index = 0; index < calls; ++index) call(index);
  });
  const int32_t dropped = briefly ? 1 : 2;
  const int32_t kept = briefly ? 3 : 7;
  const cuda::Event start(true);
  // A GPU that has just worked hard runs at a lower clock, so each case waits out the one before it.
  std::this_thread::sleep_until(rested_at_);
  const auto began = std::chrono::steady_clock::now();
  const cuda::Event end(true);
  std::vector<double> times;
  for (int32_t replay = 0; replay < dropped + kept; ++replay) {
    start.record(device_);
    graph.replay(device_);
    end.record(device_);
    end.wait();
    if (replay >= dropped) times.push_back(end.milliseconds_since(start) * 1000.0 / calls);
  }
  const auto ended = std::chrono::steady_clock::now();
  rested_at_ = ended + (briefly ? 1 : 3) * (ended - began);
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

HostWeight random_weight(int32_t experts, int32_t rows, int32_t columns, bool gated, bool float8,
                         uint64_t seed) {
  HostWeight weight{.gated = gated, .experts = experts, .quantize = float8};
  const int32_t parts = gated ? 2 : 1;
  for (int32_t part = 0; part < experts * parts; ++part) {
    weight.parts.push_back({.rows = rows / parts,
                            .columns = columns,
                            .row_stride = columns,
                            .seed = random_bits(seed, part),
                            .amplitude = std::sqrt(3.0F / static_cast<float>(columns))});
  }
  return weight;
}

void with_reference(const std::function<void(Backend&)>& work) {
  const std::unique_ptr<Backend> reference = make_reference_backend();
  reference->reserve(
      {.tokens = 1, .slots = 1, .logit_rows = 1, .context = 1, .page_size = 1, .vocabulary = 1});
  reference->launch({.sequences = {{.new_tokens = 1}}, .tokens = {0}, .pages = {0}},
                    [&](const StepShape& /*shape*/) { work(*reference); });
}

}  // namespace katydid::bench
