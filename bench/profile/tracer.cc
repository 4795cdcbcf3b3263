#include "bench/profile/tracer.h"

#include <cxxabi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <map>
#include <utility>

namespace katydid::bench {
namespace {

class HostTracer final : public Tracer {
 public:
  std::string method() const override { return "the clock"; }
  void begin(std::shared_ptr<const OpCall> call) override { call_ = std::move(call); }
  void end() override { mark(); }

  std::vector<Slice> trace(const std::function<void()>& step) override {
    slices_.clear();
    origin_ = Clock::now();
    step();
    mark();
    return std::move(slices_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  void mark() {
    const std::chrono::duration<double, std::micro> now = Clock::now() - origin_;
    slices_.push_back(
        {std::exchange(call_, nullptr), "", slices_.empty() ? 0 : slices_.back().end, now.count()});
  }

  Clock::time_point origin_;
  std::shared_ptr<const OpCall> call_;
  std::vector<Slice> slices_;
};

// Without its return type, its parameters and the namespaces that all our kernels share.
std::string short_name(const std::string& mangled) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), std::free);
  std::string name = demangled ? demangled.get() : mangled;
  for (const std::string_view noise : {"void ", "(anonymous namespace)::", "katydid::", "cuda::"}) {
    for (size_t at = name.find(noise); at != std::string::npos; at = name.find(noise, at))
      name.erase(at, noise.size());
  }
  return name.substr(0, name.rfind('('));
}

}  // namespace

std::unique_ptr<Tracer> make_host_tracer() { return std::make_unique<HostTracer>(); }

void attribute_kernels(const std::vector<Slice>& launches, std::vector<Slice>& kernels) {
  std::ranges::stable_sort(kernels, {}, &Slice::start);
  std::map<std::string, std::deque<std::shared_ptr<const OpCall>>> calls;
  for (const Slice& launch : launches) calls[launch.kernel].push_back(launch.call);
  // Should the profiler spell names otherwise than the runtime does, the order is all there is to go by.
  const bool by_order =
      kernels.size() == launches.size() &&
      std::ranges::any_of(kernels, [&](const Slice& kernel) { return !calls.contains(kernel.kernel); });
  for (size_t index = 0; index < kernels.size(); ++index) {
    Slice& kernel = kernels[index];
    if (by_order) {
      kernel.call = launches[index].call;
    } else if (auto& waiting = calls[kernel.kernel]; !waiting.empty()) {
      kernel.call = waiting.front();
      waiting.pop_front();
    }
    kernel.kernel = short_name(kernel.kernel);
  }
}

std::vector<Slice> charged(std::vector<Slice> slices) {
  if (slices.empty()) return slices;
  double previous_end = std::ranges::min_element(slices, {}, &Slice::start)->start;
  std::ranges::stable_sort(slices, {}, &Slice::end);
  for (Slice& slice : slices) slice.start = std::exchange(previous_end, slice.end);
  return slices;
}

}  // namespace katydid::bench
