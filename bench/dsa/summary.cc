#include <algorithm>
#include <span>

#include "base/format.h"
#include "bench/dsa/report.h"

namespace katydid::bench {
namespace {

constexpr int32_t kTopK = 2048;
constexpr size_t kWorstRows = 10;

std::string batch_band(int32_t batch) {
  return batch <= 8 ? "1 to 8" : batch <= 64 ? "9 to 64" : batch <= 256 ? "65 to 256" : "over 256";
}

}  // namespace

std::string dsa_summary(std::vector<DsaComparison> rows) {
  RatioSummary summary;
  // An empty name leaves the row out.
  const auto add_groups = [&](auto order_of, auto name_of) {
    std::ranges::stable_sort(rows, {}, [&](const DsaComparison& row) { return order_of(row.timed); });
    for (const DsaComparison& row : rows) {
      if (const std::string name = name_of(row.timed); !name.empty()) summary.add(name, row.speed_up());
    }
  };
  const auto by_step = [](const DsaCase& timed) { return timed.past_tokens; };
  const auto by_batch = [](const DsaCase& timed) { return timed.batch; };
  const auto types = [](const DsaCase& timed) { return timed.name().substr(0, timed.name().find(" heads")); };
  add_groups(by_step, [](const DsaCase& /*timed*/) { return "all"; });
  add_groups(by_step, [](const DsaCase& timed) {
    return formatted("step {} {}", timed.past_tokens < kTopK ? "<" : ">=", kTopK);
  });
  add_groups(by_batch, [](const DsaCase& timed) { return timed.batch <= 256 ? "batch up to 256" : ""; });
  add_groups(by_batch, [](const DsaCase& timed) { return "batch " + batch_band(timed.batch); });
  add_groups([](const DsaCase& timed) { return timed.layer.heads; },
             [](const DsaCase& timed) { return formatted("{} heads", timed.layer.heads); });
  add_groups(types, types);

  std::string text = summary.table() + "The worst rows:\n";
  std::ranges::stable_sort(rows, {}, &DsaComparison::speed_up);
  for (const DsaComparison& row : std::span(rows).first(std::min(kWorstRows, rows.size()))) {
    text += formatted("{:<72}{:>9.1f} us  peer{:>9.1f}  {:.2f}x\n", row.timed.name(), 1000 * row.ours,
                      1000 * row.peer, row.speed_up());
  }
  return text;
}

}  // namespace katydid::bench
