#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace katydid::bench {

// A CSV file of other programs' timings: a header, whose names are read in lower case, then a row for each
// case.
class Baseline {
 public:
  struct Row {
    int32_t line = 0;
    std::vector<std::string> cells;
  };

  explicit Baseline(const std::filesystem::path& path);

  const std::vector<std::string>& header() const { return header_; }
  bool has_column(std::string_view column) const;
  // Those whose cells, joined by commas, contain every space-separated word of `filter`. Fails if there are
  // none.
  std::vector<Row> rows(std::string_view filter) const;

  // These fail with the file, line and column.
  const std::string& text(const Row& row, std::string_view column) const;
  double number(const Row& row, std::string_view column) const;  // positive
  int32_t count(const Row& row, std::string_view column) const;
  // A cell such as "m=16 n=4096".
  std::map<std::string, int32_t> sizes(const Row& row, std::string_view column) const;
  [[noreturn]] void refuse(const Row& row, std::string_view reason) const;

 private:
  double parse(const Row& row, std::string_view name, std::string_view text, bool whole) const;

  std::string path_;
  std::vector<std::string> header_;
  std::vector<Row> rows_;
};

// One line of CSV, without its end.
std::string csv_line(const std::vector<std::string>& cells);

// Whether `line` contains every space-separated word of `filter`. Numbers match whole.
bool matches_filter(const std::string& line, std::string_view filter);

// The CSV file of --out, if there is one. Each line is written at once, so a run that is stopped keeps them.
class ResultFile {
 public:
  ResultFile(const std::string& path, const std::string& baseline);

  void record(const std::vector<std::string>& cells);

 private:
  std::ofstream file_;
};

double geometric_mean(const std::vector<double>& values);

// Peers' times over ours, by group.
class RatioSummary {
 public:
  void add(const std::string& group, double ratio);
  // A line for each group, in the order of their first rows: its geometric mean and its worst row.
  std::string table() const;

 private:
  std::vector<std::string> groups_;
  std::map<std::string, std::vector<double>> ratios_;
};

}  // namespace katydid::bench
