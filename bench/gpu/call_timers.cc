#include "bench/gpu/call_timers.h"

#include "backends/cuda/backend_device.h"
#include "backends/cuda/graph.h"

namespace katydid::bench {
namespace {

// Runs `count` of the calls in turn, so that the last to run is the last of them.
void take_turns(size_t calls, size_t count, const std::function<void(size_t)>& run) {
  for (size_t left = count; left > 0; --left) run(calls - 1 - (left - 1) % calls);
}

double milliseconds_each(const cuda::Device& device, const Tensor& out, size_t calls, size_t count,
                         const std::function<void(size_t)>& run) {
  const cuda::Event start(true);
  const cuda::Event end(true);
  // What is checked afterwards must come from the timed calls.
  cuda::check(cudaMemsetAsync(out.data, 0xFF, out.bytes(), device.stream()), "poisoning an output");
  device.synchronize();
  start.record(device);
  take_turns(calls, count, run);
  end.record(device);
  end.wait();
  return end.milliseconds_since(start) / static_cast<double>(count);
}

}  // namespace

CallTimer replay_timer(const Backend& backend) {
  return [&device = cuda::device_of(backend)](const std::vector<Call>& calls, const Tensor& out) {
    take_turns(calls.size(), 8, [&](size_t index) { calls[index](); });
    std::vector<cuda::Graph> graphs;
    graphs.reserve(calls.size());
    for (const Call& call : calls) graphs.emplace_back(device, call);
    const auto replay = [&](size_t index) { graphs[index].replay(device); };
    take_turns(calls.size(), std::max<size_t>(3, calls.size()), replay);
    return milliseconds_each(device, out, calls.size(), 10, replay);
  };
}

CallTimer eager_timer(const Backend& backend) {
  return [&device = cuda::device_of(backend)](const std::vector<Call>& calls, const Tensor& out) {
    const auto launch = [&](size_t index) { calls[index](); };
    take_turns(calls.size(), 1, launch);
    return milliseconds_each(device, out, calls.size(), 2, launch);
  };
}

}  // namespace katydid::bench
