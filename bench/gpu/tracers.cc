// The two ways to time the ops of a step on a GPU.

#include <algorithm>
#include <map>
#include <utility>

#include "backends/cuda/backend_device.h"
#include "backends/cuda/launch_observer.h"
#include "base/error.h"
#include "base/log.h"
#include "bench/gpu/kernel_records.h"
#include "bench/profile/tracer.h"

namespace katydid::bench {
namespace {

// Keeps notes in the order in which the GPU meets them: one made while a graph is recorded comes up whenever
// that is replayed.
template <typename Note>
class GpuTracer : public Tracer, private cuda::LaunchObserver {
 public:
  GpuTracer() { current = this; }
  ~GpuTracer() override { current = nullptr; }
  GpuTracer(const GpuTracer&) = delete;
  GpuTracer& operator=(const GpuTracer&) = delete;

 protected:
  bool in_graph() const { return in_graph_; }
  std::vector<Note>& notes() { return in_graph_ ? recorded_ : queued_; }

  std::vector<Note> notes_of(const std::function<void()>& step) {
    queued_.clear();
    step();
    cuda::check(cudaDeviceSynchronize(), "running a step");
    return std::exchange(queued_, {});
  }

 private:
  void began_graph() override { in_graph_ = true; }

  void ended_graph(const void* graph) override {
    graphs_[graph] = std::exchange(recorded_, {});
    in_graph_ = false;
  }

  void replayed(const void* graph) override {
    const std::vector<Note>& recorded = graphs_[graph];
    queued_.insert(queued_.end(), recorded.begin(), recorded.end());
  }

  bool in_graph_ = false;
  std::vector<Note> queued_;
  std::vector<Note> recorded_;
  std::map<const void*, std::vector<Note>> graphs_;
};

struct Launch {
  std::shared_ptr<const OpCall> call;
  const void* kernel;
};

// Leaves the step exactly as it is served.
class RecordTracer final : public GpuTracer<Launch> {
 public:
  // Some drivers let CUPTI start and then tell it nothing, so this tries it on a kernel.
  explicit RecordTracer(Backend& backend) : backend_(backend) {
    run_one_kernel();
    if (KernelRecords::take().empty()) fail("CUPTI records no kernels");
  }

  std::string method() const override { return "CUPTI's kernel records"; }
  void begin(std::shared_ptr<const OpCall> call) override { call_ = std::move(call); }
  void end() override { call_ = nullptr; }

  std::vector<Slice> trace(const std::function<void()>& step) override {
    // CUPTI holds up the first launch after its records were taken by a millisecond.
    run_one_kernel();
    std::vector<Slice> launches;
    for (const Launch& launch : notes_of(step)) {
      const char* name = "";
      if (cudaFuncGetName(&name, launch.kernel) != cudaSuccess) cudaGetLastError();
      launches.push_back({launch.call, name});
    }
    std::vector<Slice> kernels = KernelRecords::take();
    if (!kernels.empty()) kernels.erase(std::ranges::min_element(kernels, {}, &Slice::start));
    if (kernels.size() < launches.size()) {
      log_message(LogLevel::kWarning, "CUPTI recorded {} of a step's {} kernels; --events does without it",
                  kernels.size(), launches.size());
    }
    attribute_kernels(launches, kernels);
    return kernels;
  }

 private:
  void launched(const void* kernel) override { notes().push_back({call_, kernel}); }

  void run_one_kernel() {
    backend_.pack({.parts = {{.rows = 1, .columns = 1, .row_stride = 1}}});
    cuda::check(cudaDeviceSynchronize(), "trying CUPTI");
  }

  Backend& backend_;
  KernelRecords records_;
  std::shared_ptr<const OpCall> call_;
};

struct Mark {
  std::shared_ptr<const OpCall> call;  // that ends here
  std::shared_ptr<CUevent_st> event;
};

// An event keeps the kernels on its two sides from overlapping, which costs some microseconds an op.
class EventTracer final : public GpuTracer<Mark> {
 public:
  explicit EventTracer(const cuda::Device& device) : device_(device) {}

  std::string method() const override { return "events between the ops"; }

  void begin(std::shared_ptr<const OpCall> call) override {
    if (notes().empty()) mark();
    call_ = std::move(call);
  }

  void end() override { mark(); }

  std::vector<Slice> trace(const std::function<void()>& step) override {
    const std::vector<Mark> marks = notes_of(step);
    std::vector<Slice> slices;
    double start = 0;
    for (size_t index = 1; index < marks.size(); ++index) {
      float milliseconds = 0;
      cuda::check(cudaEventElapsedTime(&milliseconds, marks[index - 1].event.get(), marks[index].event.get()),
                  "reading a timer");
      slices.push_back({marks[index].call, "", start, start + 1e3 * milliseconds});
      start = slices.back().end;
    }
    return slices;
  }

 private:
  void launched(const void* /*kernel*/) override {}

  void mark() {
    cudaEvent_t event = nullptr;
    cuda::check(cudaEventCreate(&event), "creating an event");
    notes().push_back({std::exchange(call_, nullptr), {event, cudaEventDestroy}});
    // A graph keeps the time of external events alone.
    cuda::check(cudaEventRecordWithFlags(event, device_.stream(),
                                         in_graph() ? cudaEventRecordExternal : cudaEventRecordDefault),
                "recording an event");
  }

  const cuda::Device& device_;
  std::shared_ptr<const OpCall> call_;
};

}  // namespace

std::unique_ptr<Tracer> make_gpu_tracer(Backend& backend, bool events) {
  try {
    if (!events) return std::make_unique<RecordTracer>(backend);
  } catch (const Error& error) {
    log_message(LogLevel::kWarning, "timing with events, which slow a step down: {}", error.what());
  }
  return std::make_unique<EventTracer>(cuda::device_of(backend));
}

}  // namespace katydid::bench
