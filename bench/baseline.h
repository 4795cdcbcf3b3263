#pragma once

#include <cstdint>
#include <filesystem>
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

// Peers' times over ours, by group.
class RatioSummary {
 public:
  void add(const std::string& group, double ratio) { ratios_[group].push_back(ratio); }
  // A line for each group: its geometric mean and its worst row.
  std::string table() const;

 private:
  std::map<std::string, std::vector<double>> ratios_;
};

}  // namespace katydid::bench
