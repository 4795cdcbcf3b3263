#include "bench/baseline.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "base/file.h"

namespace katydid::bench {
namespace {

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\r");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\r") - first + 1);
}

std::vector<std::string> split_line(std::string_view line) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (size_t index = 0; index < line.size(); ++index) {
    if (quoted && line.substr(index, 2) == "\"\"") {
      cells.back() += line[index++];
    } else if (line[index] == '"') {
      quoted = !quoted;
    } else if (line[index] == ',' && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += line[index];
    }
  }
  std::transform(cells.begin(), cells.end(), cells.begin(), trimmed);
  return cells;
}

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

}  // namespace

Baseline::Baseline(const std::filesystem::path& path) : path_(path.string()) {
  std::istringstream lines(read_text_file(path));
  int32_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    Row row{++number, split_line(line)};
    if (std::all_of(row.cells.begin(), row.cells.end(), [](const std::string& cell) { return cell.empty(); }))
      continue;
    if (header_.empty()) {
      header_ = row.cells;
    } else if (row.cells.size() > header_.size()) {
      refuse(row, formatted("{} cells under a header of {}", row.cells.size(), header_.size()));
    } else {
      row.cells.resize(header_.size());
      rows_.push_back(std::move(row));
    }
  }
}

std::vector<Baseline::Row> Baseline::rows(std::string_view filter) const {
  const std::vector<std::string> words = words_of(filter);
  std::vector<Row> kept;
  std::copy_if(rows_.begin(), rows_.end(), std::back_inserter(kept), [&](const Row& row) {
    const std::string line = csv_line(row.cells);
    return std::all_of(words.begin(), words.end(), [&](const std::string& word) {
      // "m=1" must not find "m=16".
      for (size_t at = line.find(word); at != std::string::npos; at = line.find(word, at + 1)) {
        if (std::isdigit(word.back()) == 0 || std::isdigit(line[at + word.size()]) == 0) return true;
      }
      return false;
    });
  });
  if (kept.empty()) fail("{} has no row{}", path_, words.empty() ? "s" : " that matches --filter");
  return kept;
}

const std::string& Baseline::text(const Row& row, std::string_view column) const {
  const auto found = std::find(header_.begin(), header_.end(), column);
  if (found == header_.end())
    fail("{} has no column '{}' in its first line, of comma-separated names", path_, column);
  return row.cells[found - header_.begin()];
}

double Baseline::parse(const Row& row, std::string_view name, std::string_view text, bool whole) const {
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool in_range = value > 0 && value <= INT32_MAX && (!whole || value == std::floor(value));
  if (error != std::errc() || end != text.data() + text.size() || !in_range) {
    refuse(row, formatted("{} must be a positive {}, not '{}'", name, whole ? "integer" : "number", text));
  }
  return value;
}

double Baseline::number(const Row& row, std::string_view column) const {
  return parse(row, column, text(row, column), false);
}

int32_t Baseline::count(const Row& row, std::string_view column) const {
  return static_cast<int32_t>(parse(row, column, text(row, column), true));
}

std::map<std::string, int32_t> Baseline::sizes(const Row& row, std::string_view column) const {
  std::map<std::string, int32_t> sizes;
  for (const std::string& word : words_of(text(row, column))) {
    const size_t equals = std::min(word.find('='), word.size() - 1);
    const std::string name = word.substr(0, equals);
    sizes[name] = static_cast<int32_t>(parse(row, name, word.substr(equals + 1), true));
  }
  return sizes;
}

void Baseline::refuse(const Row& row, std::string_view reason) const {
  fail("{}, line {}: {}", path_, row.line, reason);
}

std::string csv_line(const std::vector<std::string>& cells) {
  std::string line;
  for (const std::string& cell : cells) {
    if (&cell != cells.data()) line += ',';
    const bool quoted = cell.find_first_of(",\"") != std::string::npos;
    if (quoted) line += '"';
    for (const char letter : cell) line.append(letter == '"' ? 2 : 1, letter);
    if (quoted) line += '"';
  }
  return line;
}

std::string RatioSummary::table() const {
  std::string table =
      formatted("{:<36}{:>6}{:>16}{:>8}\n", "Peer's time over ours", "rows", "geometric mean", "worst");
  for (const auto& [group, ratios] : ratios_) {
    double logarithms = 0;
    for (const double ratio : ratios) logarithms += std::log(ratio);
    table += formatted("{:<36}{:>6}{:>16.3f}{:>8.3f}\n", group, ratios.size(),
                       std::exp(logarithms / static_cast<double>(ratios.size())),
                       *std::min_element(ratios.begin(), ratios.end()));
  }
  return table;
}

}  // namespace katydid::bench
