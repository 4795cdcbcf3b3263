#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "base/format.h"
#include "bench/dsa/report.h"

namespace katydid::bench {
namespace {

constexpr double kWidth = 920;
constexpr double kHeight = 420;
constexpr double kMargin = 28;
constexpr double kPlotTop = 128;
constexpr double kPlotBottom = 334;
constexpr double kAxisWidth = 32;

// The background is opaque, so that the chart reads the same on a dark page.
constexpr std::string_view kStyle = R"(<style>
text{font:12px system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif;fill:#59636e}
.title{font-size:20px;font-weight:600;fill:#1f2328}.heading{font-size:13px;font-weight:600;fill:#1f2328}
.ratio{font-weight:600;fill:#1a7f37;stroke:#fff;stroke-width:4px;paint-order:stroke}
.peer{fill:#afb8c1}.ours{fill:#2da44e}
line{stroke:#e6eaef}.page{fill:#fff;stroke:#d1d9e0}
</style>
)";

struct Times {
  std::vector<double> peer;
  std::vector<double> ours;

  void add(const DsaComparison& row) {
    peer.push_back(1000 * row.peer);
    ours.push_back(1000 * row.ours);
  }
  double taller() const { return std::max(geometric_mean(peer), geometric_mean(ours)); }
  double speed_up() const { return geometric_mean(peer) / geometric_mean(ours); }
};

std::string text(double x, double y, std::string_view words, std::string_view style = "",
                 std::string_view anchor = "start") {
  std::string escaped;
  for (const char letter : words)
    escaped += letter == '&'   ? "&amp;"
               : letter == '<' ? "&lt;"
               : letter == '>' ? "&gt;"
                               : std::string(1, letter);
  return formatted("<text x=\"{:.1f}\" y=\"{:.1f}\" class=\"{}\" text-anchor=\"{}\">{}</text>\n", x, y, style,
                   anchor, escaped);
}

std::string box(double x, double y, double width, double height, std::string_view style, int32_t radius = 1) {
  return formatted(
      "<rect x=\"{:.1f}\" y=\"{:.1f}\" width=\"{:.1f}\" height=\"{:.1f}\" rx=\"{}\" class=\"{}\"/>\n", x, y,
      width, height, radius, style);
}

// 1, 2 or 5 times a power of ten, of which at most five reach `most`.
double tick_for(double most) {
  const double power = std::pow(10, std::floor(std::log10(most / 5)));
  for (const double factor : {1, 2, 5}) {
    if (5 * factor * power >= most) return factor * power;
  }
  return 10 * power;
}

int64_t next_power(int32_t base, int32_t value) {
  int64_t power = 1;
  while (power < value) power *= base;
  return power;
}

int64_t context_band(const DsaCase& timed) { return next_power(4, std::max(4, timed.past_tokens)); }

// Long contexts are timed only in small batches. Counting larger ones elsewhere would make them look faster.
int32_t batch_at_every_context(const std::vector<DsaComparison>& rows) {
  std::map<int64_t, int32_t> largest;
  for (const DsaComparison& row : rows) {
    int32_t& batch = largest[context_band(row.timed)];
    batch = std::max(batch, row.timed.batch);
  }
  return std::ranges::min(std::views::values(largest));
}

// A pair of bars for each group, under its speed-up.
std::string panel(double left, double right, const std::map<int64_t, Times>& groups, std::string_view heading,
                  std::string_view caption) {
  double most = 0;
  for (const auto& [key, times] : groups) most = std::max(most, times.taller());
  const double tick = tick_for(most);
  const auto ticks = static_cast<int32_t>(std::ceil(most / tick));
  const auto y_of = [&](double time) {
    return kPlotBottom - (kPlotBottom - kPlotTop) * time / (ticks * tick);
  };

  std::string svg = text(left, kPlotTop - 24, heading, "heading");
  left += kAxisWidth;
  for (int32_t index = 0; index <= ticks; ++index) {
    const double y = y_of(index * tick);
    svg += formatted("<line x1=\"{:.1f}\" x2=\"{:.1f}\" y1=\"{:.1f}\" y2=\"{:.1f}\"/>\n", left, right, y, y);
    svg += text(left - 6, y + 4, formatted("{:g}", index * tick), "", "end");
  }
  const double pitch = (right - left) / static_cast<double>(groups.size());
  const double bar = std::min(0.36 * pitch, 28.0);
  double middle = left + pitch / 2;
  for (const auto& [key, times] : groups) {
    const double peer = y_of(geometric_mean(times.peer));
    const double ours = y_of(geometric_mean(times.ours));
    svg += box(middle - bar - 0.5, peer, bar, kPlotBottom - peer, "peer");
    svg += box(middle + 0.5, ours, bar, kPlotBottom - ours, "ours");
    svg += text(middle, std::min(peer, ours) - 6, formatted("{:.1f}×", times.speed_up()), "ratio", "middle");
    svg += text(middle, kPlotBottom + 17, key < 1024 ? formatted("{}", key) : formatted("{}K", key / 1024),
                "", "middle");
    middle += pitch;
  }
  return svg + text((left + right) / 2, kPlotBottom + 37, caption, "heading", "middle");
}

}  // namespace

std::string dsa_chart(const std::vector<DsaComparison>& rows, const ChartLabels& labels) {
  Times all;
  std::map<int64_t, Times> by_batch;
  std::map<int64_t, Times> by_context;
  const int32_t common_batch = batch_at_every_context(rows);
  for (const DsaComparison& row : rows) {
    all.add(row);
    by_batch[next_power(2, row.timed.batch)].add(row);
    if (row.timed.batch <= common_batch) by_context[context_band(row.timed)].add(row);
  }
  std::string svg = formatted(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} {1}\">\n{2}",
      kWidth, kHeight, kStyle);
  svg += box(0.5, 0.5, kWidth - 1, kHeight - 1, "page", 8);
  svg +=
      text(kMargin, 42,
           formatted("Sparse attention decodes {:.2f}× as fast as {}", all.speed_up(), labels.peer), "title");
  svg += text(kMargin, 64,
              formatted("Geometric means over {} cases, on one {}. Shorter bars are faster.", rows.size(),
                        labels.device));
  const double legend = kWidth - kMargin - 96;
  svg += box(legend, 31, 11, 11, "peer") + text(legend + 17, 41, labels.peer);
  svg += box(legend, 53, 11, 11, "ours") + text(legend + 17, 63, "Katydid");
  const double divide = 0.56 * kWidth;
  svg +=
      panel(kMargin, divide - kMargin / 2, by_batch, "Microseconds for one layer", "Sequences in the batch");
  svg += panel(divide + kMargin / 2, kWidth - kMargin, by_context,
               formatted("The same, in batches of up to {}", common_batch),
               "Cached tokens in a sequence, up to");
  svg += text(
      kMargin, kHeight - 18,
      formatted("The grey times are read from {}, and were not measured in this run.", labels.peer_file));
  return svg + "</svg>\n";
}

}  // namespace katydid::bench
