#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "base/json.h"
#include "bench/profile/report.h"

namespace katydid::bench {
namespace {

constexpr int32_t kStepTrack = 1;
constexpr int32_t kOpTrack = 2;
constexpr int32_t kFirstKernelTrack = 3;

// Writes one case. Its steps lie end to end, without the profiler's work between them.
class CaseWriter {
 public:
  CaseWriter(Json& events, int32_t process, const std::string& name) : events_(events), process_(process) {
    add_name("process_name", 0, name);
    add_name("thread_name", kStepTrack, "steps");
    add_name("thread_name", kOpTrack, "ops");
  }

  void add_step(std::vector<Slice> slices) {
    if (slices.empty()) return;
    std::ranges::stable_sort(slices, {}, &Slice::start);
    const double origin = slices.front().start;
    for (Slice& slice : slices) {
      slice.start = slice.start - origin + now_;
      slice.end = slice.end - origin + now_;
      if (!slice.kernel.empty()) add_slice(free_kernel_track(slice), slice.kernel, slice);
    }
    const std::vector<Slice> shares = charged(slices);
    for (auto next = shares.begin(); next != shares.end();) {
      Slice op = *next;
      for (; next != shares.end() && next->call == op.call; ++next) op.end = next->end;
      add_slice(kOpTrack, op.call ? op.call->name : "outside the ops", op);
    }
    add_slice(kStepTrack, "step", {.start = now_, .end = shares.back().end});
    now_ = shares.back().end;
  }

 private:
  void add_name(const char* kind, int32_t track, const std::string& name) {
    events_.push_back(
        {{"ph", "M"}, {"name", kind}, {"pid", process_}, {"tid", track}, {"args", {{"name", name}}}});
  }

  void add_slice(int32_t track, const std::string& name, const Slice& slice) {
    // Perfetto rounds to nanoseconds, and drops a slice that then overlaps the next.
    const double start = std::round(slice.start * 1e3);
    const double length = std::round(slice.end * 1e3) - start;
    events_.push_back({{"ph", "X"},
                       {"name", name},
                       {"pid", process_},
                       {"tid", track},
                       {"ts", start / 1e3},
                       {"dur", length / 1e3}});
    if (slice.call) events_.back()["args"] = {{"op", slice.call->name}, {"shape", slice.call->shape}};
  }

  // The slices of a track must not overlap, and kernels do.
  int32_t free_kernel_track(const Slice& slice) {
    const auto index = static_cast<int32_t>(
        std::ranges::find_if(busy_until_, [&](double end) { return end <= slice.start; }) -
        busy_until_.begin());
    if (index == std::ssize(busy_until_)) {
      busy_until_.emplace_back();
      add_name("thread_name", kFirstKernelTrack + index, formatted("kernels {}", index + 1));
    }
    busy_until_[index] = slice.end;
    return kFirstKernelTrack + index;
  }

  Json& events_;
  int32_t process_;
  double now_ = 0;
  std::vector<double> busy_until_;  // for each track of kernels
};

}  // namespace

std::string trace_json(const std::vector<CaseProfile>& profiles) {
  Json events = Json::array();
  int32_t process = 0;
  for (const CaseProfile& profile : profiles) {
    CaseWriter writer(events, ++process, profile.name);
    for (const std::vector<Slice>& step : profile.steps) writer.add_step(step);
  }
  return json_text({{"displayTimeUnit", "ns"}, {"traceEvents", std::move(events)}}) + "\n";
}

}  // namespace katydid::bench
