#include "bench/dsa/commands.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "backends/cuda/cuda_backend.h"
#include "base/error.h"
#include "bench/dsa/report.h"
#include "bench/gpu/call_timers.h"

namespace katydid::bench {
namespace {

constexpr size_t kMostProgressLines = 100;

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

// Cases, and the rows that they come from unless they are the grid's.
struct Work {
  std::vector<DsaCase> cases;
  std::vector<Baseline::Row> rows;

  Work() : cases(decode_grid()) {}

  Work(const Baseline& table, std::vector<Baseline::Row> read) : rows(std::move(read)) {
    for (const Baseline::Row& row : rows) cases.push_back(read_dsa_case(table, row));
  }

  void narrow(const DsaOptions& options) {
    const Work all = *this;
    cases.clear();
    rows.clear();
    for (const size_t index : choose_cases(all.cases, options.filter, options.sample)) {
      cases.push_back(all.cases[index]);
      if (!all.rows.empty()) rows.push_back(all.rows[index]);
    }
  }
};

std::unique_ptr<Backend> open_gpu(const DsaOptions& options) {
  if (const auto obstacle = cuda_obstacle()) fail("this benchmark needs a GPU: {}", *obstacle);
  std::unique_ptr<Backend> backend = make_cuda_backend({.portable_only = options.portable_only});
  print(backend->description() + "\n");
  return backend;
}

// As run_dsa_cases, with a line of progress now and then.
DsaVerdict run_aloud(std::unique_ptr<Backend> backend, CallTimer (*make_timer)(const Backend&),
                     const std::vector<DsaCase>& cases, const DsaOptions& options,
                     const std::function<void(size_t, double)>& record) {
  size_t done = 0;
  const CallTimer timer = make_timer(*backend);
  return run_dsa_cases(std::move(backend), timer, cases, options.run, [&](size_t index, double milliseconds) {
    record(index, milliseconds);
    if (++done % divide_up(cases.size(), kMostProgressLines) == 0) {
      print(formatted("{:>5}/{} {:<72}{:>10.1f} us\n", done, cases.size(), cases[index].name(),
                      1000 * milliseconds));
    }
    if (done == cases.size()) print("Checking against the reference\n");
  });
}

void conclude(const DsaVerdict& verdict) {
  for (const std::string& fault : verdict.faults) print(fault + "\n");
  if (!verdict.faults.empty())
    fail("{} of the {} rows that were checked are wrong", verdict.faults.size(), verdict.checked);
  print(formatted("The {} rows that were checked agree with the reference\n", verdict.checked));
}

// Refuses a table of prompts, and one that gives a case twice.
Work read_decode_table(const Baseline& table) {
  Work work(table, table.rows(""));
  std::map<std::string, int32_t> lines;
  for (size_t index = 0; index < work.rows.size(); ++index) {
    const Baseline::Row& row = work.rows[index];
    if (work.cases[index].new_tokens != 1) table.refuse(row, "isl must be 1; prompts are for dsa-prefill");
    table.number(row, "latency");
    const auto [first, added] = lines.emplace(work.cases[index].name(), row.line);
    if (!added) table.refuse(row, formatted("repeats the case of line {}", first->second));
  }
  return work;
}

// Our milliseconds, by the names of their cases.
struct Times {
  std::string device;
  std::map<std::string, double> of_case;
};

Times read_times(const std::string& path) {
  const Baseline table(path);
  const Work work = read_decode_table(table);
  Times times{table.has_column("device") ? table.text(work.rows.front(), "device") : "GPU"};
  for (size_t index = 0; index < work.rows.size(); ++index)
    times.of_case[work.cases[index].name()] = table.number(work.rows[index], "latency");
  return times;
}

std::vector<DsaComparison> compare(const Baseline& baseline, const Work& work, const Times& times) {
  std::vector<DsaComparison> compared;
  for (size_t index = 0; index < work.rows.size(); ++index) {
    const auto ours = times.of_case.find(work.cases[index].name());
    if (ours == times.of_case.end()) continue;
    compared.push_back({work.cases[index], baseline.number(work.rows[index], "latency"), ours->second});
  }
  if (compared.empty()) fail("--times and --baseline have no case in common");
  if (compared.size() < work.rows.size())
    print(formatted("Left out: {} rows that --times lacks\n", work.rows.size() - compared.size()));
  return compared;
}

void check_decode_flags(const DsaOptions& options) {
  if (options.baseline.empty() && !options.chart.empty()) fail("--chart needs --baseline");
  if (options.baseline.empty() && !options.times.empty()) fail("--times needs --baseline");
  if (!options.times.empty() &&
      (!options.out.empty() || options.run.cold || options.run.full_block || options.portable_only)) {
    fail("--times runs nothing, and so takes none of --out, --cold, --full-block and --portable");
  }
  if (options.chart.empty()) return;
  for (const std::string& table : {options.baseline, options.times, options.out}) {
    std::error_code ignored;
    if (options.chart == table || std::filesystem::equivalent(options.chart, table, ignored))
      fail("--chart would overwrite {}", table);
  }
}

void write_chart(const DsaOptions& options, const Baseline& baseline, const Work& work,
                 const std::vector<DsaComparison>& compared, const std::string& device) {
  const ChartLabels labels{.peer = baseline.has_column("framework")
                                       ? baseline.text(work.rows.front(), "framework")
                                       : "the baseline",
                           .peer_file = std::filesystem::path(options.baseline).filename().string(),
                           .device = device};
  std::ofstream file(options.chart);
  if (!(file << dsa_chart(compared, labels) << std::flush)) fail("cannot write --chart {}", options.chart);
}

}  // namespace

void benchmark_dsa_decode(const DsaOptions& options) {
  check_decode_flags(options);
  std::optional<Baseline> baseline;
  if (!options.baseline.empty()) baseline.emplace(options.baseline);
  Work work = baseline ? read_decode_table(*baseline) : Work();
  work.narrow(options);

  Times times;
  std::optional<DsaVerdict> verdict;
  if (options.times.empty()) {
    std::unique_ptr<Backend> backend = open_gpu(options);
    times.device = backend->description();
    ResultFile out(options.out, options.baseline);
    out.record(decode_header());
    verdict =
        run_aloud(std::move(backend), replay_timer, work.cases, options, [&](size_t index, double time) {
          out.record(decode_cells(work.cases[index], times.device, time));
          times.of_case[work.cases[index].name()] = time;
        });
  } else {
    times = read_times(options.times);
  }

  if (baseline) {
    const std::vector<DsaComparison> compared = compare(*baseline, work, times);
    print(dsa_summary(compared));
    const bool right = !verdict || verdict->faults.empty();
    if (right && !options.chart.empty()) write_chart(options, *baseline, work, compared, times.device);
  } else {
    std::vector<double> all;
    for (const auto& [name, time] : times.of_case) all.push_back(1000 * time);
    print(formatted("Geometric mean of {} rows: {:.1f} us\n", all.size(), geometric_mean(all)));
  }
  if (verdict) conclude(*verdict);
}

void benchmark_dsa_prefill(const DsaOptions& options) {
  if (options.baseline.empty()) fail("--baseline is required");
  const Baseline baseline(options.baseline);
  std::vector<Baseline::Row> rows = baseline.rows("");
  std::unique_ptr<Backend> backend = open_gpu(options);
  const std::string device = backend->description();
  std::erase_if(rows, [&](const Baseline::Row& row) {
    return strcasestr(device.c_str(), baseline.text(row, "gpu").c_str()) == nullptr;
  });
  if (rows.empty()) fail("{} has no row whose gpu is part of this one's name", options.baseline);
  Work work(baseline, std::move(rows));
  work.narrow(options);

  // Peers differ in what they time, so each has a summary of its own. Ours is filled in as it comes.
  std::map<std::string, std::map<size_t, DsaComparison>> peers;
  for (const std::string& column : baseline.header()) {
    for (size_t index = 0; column.ends_with("_ms") && index < work.rows.size(); ++index) {
      if (baseline.text(work.rows[index], column).empty()) continue;
      peers[column][index] = {work.cases[index], baseline.number(work.rows[index], column)};
    }
  }
  ResultFile out(options.out, options.baseline);
  const auto record = [&](std::vector<std::string> cells, std::string last) {
    cells.push_back(std::move(last));
    out.record(cells);
  };
  record(baseline.header(), "katydid_ms");
  std::vector<double> times(work.cases.size());
  const DsaVerdict verdict =
      run_aloud(std::move(backend), eager_timer, work.cases, options, [&](size_t index, double time) {
        record(work.rows[index].cells, formatted("{:.5f}", time));
        times[index] = time;
      });
  for (const auto& [column, of_row] : peers) {
    std::vector<DsaComparison> compared;
    for (const auto& [index, row] : of_row) compared.push_back({row.timed, row.peer, times[index]});
    print(formatted("Against {}:\n{}", column, dsa_summary(compared)));
  }
  conclude(verdict);
}

}  // namespace katydid::bench
