#include <algorithm>
#include <set>
#include <utility>

#include "base/format.h"
#include "bench/profile/report.h"

namespace katydid::bench {
namespace {

constexpr size_t kNameWidth = 58;

struct Row {
  std::string name;
  int64_t calls = 0;
  Work work;                 // of all its calls
  std::vector<double> sums;  // microseconds in each step
  double microseconds = 0;
  std::vector<Row> kernels;
};

Row& row_named(std::vector<Row>& rows, const std::string& name, size_t steps) {
  const auto found = std::ranges::find(rows, name, &Row::name);
  return found != rows.end() ? *found
                             : rows.emplace_back(Row{.name = name, .sums = std::vector<double>(steps)});
}

void settle(std::vector<Row>& rows) {
  for (Row& row : rows) row.microseconds = median(row.sums);
  std::ranges::stable_sort(rows, std::greater(), &Row::microseconds);
}

// All steps issue the same ops, so the first gives the calls and their work.
std::vector<Row> rows_of(const CaseProfile& profile) {
  std::vector<Row> rows;
  const size_t steps = profile.steps.size();
  std::set<const OpCall*> counted;
  for (size_t step = 0; step < steps; ++step) {
    for (const Slice& slice : charged(profile.steps[step])) {
      const OpCall* call = slice.call.get();
      Row& row = row_named(rows, call != nullptr ? call->name + " " + call->shape : "outside the ops", steps);
      row.sums[step] += slice.end - slice.start;
      if (step == 0 && counted.insert(call).second) {
        if (call != nullptr) row.work += call->work_in(profile.attended);
        ++row.calls;
      }
      if (slice.kernel.empty()) continue;
      Row& kernel = row_named(row.kernels, "    " + slice.kernel, steps);
      kernel.sums[step] += slice.end - slice.start;
      if (step == 0) ++kernel.calls;
    }
  }
  settle(rows);
  for (Row& row : rows) settle(row.kernels);
  return rows;
}

// The time within a step during which no slice is under way.
double idle_microseconds(std::vector<Slice> slices) {
  std::ranges::sort(slices, {}, &Slice::start);
  double idle = 0;
  double busy_until = slices.empty() ? 0 : slices.front().start;
  for (const Slice& slice : slices) {
    idle += std::max(0.0, slice.start - busy_until);
    busy_until = std::max(busy_until, slice.end);
  }
  return idle;
}

std::string line_of(const Row& row, double total) {
  const auto rate = [&](double amount, double unit, int32_t digits) {
    return amount > 0 && row.microseconds > 0 ? formatted("{:.{}f}", amount / row.microseconds / unit, digits)
                                              : "";
  };
  std::string line = formatted(
      "{:<{}} {:>5} {:>10.1f} {:>9.3f} {:>5.1f}% {:>7} {:>8}", row.name, kNameWidth, row.calls,
      row.microseconds / static_cast<double>(std::max<int64_t>(row.calls, 1)), row.microseconds / 1e3,
      100 * row.microseconds / total, rate(row.work.bytes, 1e3, 1), rate(row.work.operations, 1e6, 3));
  return line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string profile_table(const CaseProfile& profile) {
  const std::vector<Row> rows = rows_of(profile);
  double total = 0;
  for (const Row& row : rows) total += row.microseconds;
  std::vector<double> idle;
  idle.reserve(profile.steps.size());
  for (const std::vector<Slice>& step : profile.steps) idle.push_back(idle_microseconds(step));

  std::string text = formatted(
      "{}: {:.3f} ms a step, {:.0f} tokens/s; profiled {:.3f} ms", profile.name,
      profile.plain_microseconds / 1e3,
      static_cast<double>(profile.batch.tokens.size()) * 1e6 / profile.plain_microseconds, total / 1e3);
  if (std::ranges::any_of(rows, [](const Row& row) { return !row.kernels.empty(); }))
    text += formatted(", of which no kernel ran for {:.3f} ms", median(idle) / 1e3);
  text += formatted("\n{:<{}} {:>5} {:>10} {:>9} {:>6} {:>7} {:>8}\n", "op", kNameWidth, "calls", "us each",
                    "ms", "share", "GB/s", "TFLOPS");
  for (const Row& row : rows) {
    text += line_of(row, total);
    for (const Row& kernel : row.kernels) text += line_of(kernel, total);
  }
  return text;
}

}  // namespace katydid::bench
