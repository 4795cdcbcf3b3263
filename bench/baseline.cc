#include "bench/baseline.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "base/file.h"

namespace katydid::bench {
namespace {

std::string trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(" \t\n");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\n") - first + 1);
}

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Spreadsheets write semicolons in some countries, and tabs when cells are pasted. The header comes first.
char separator_of(std::string_view text) {
  const size_t first = text.find_first_of(",;\t");
  return first == std::string_view::npos ? ',' : text[first];
}

// Every line, or several where a quoted cell spans them.
std::vector<Baseline::Row> split_rows(std::string_view text, const std::string& path) {
  const char separator = separator_of(text);
  std::vector<Baseline::Row> rows = {{1, {""}}};
  int32_t line = 1;
  bool quoted = false;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text.substr(index, 2) == "\r\n") continue;
    const char letter = text[index] == '\r' ? '\n' : text[index];
    if (letter == '\n') ++line;
    std::vector<std::string>& cells = rows.back().cells;
    if (quoted && text.substr(index, 2) == "\"\"") {
      cells.back() += text[index++];
    } else if (letter == '"' && (quoted || trimmed(cells.back()).empty())) {
      quoted = !quoted;
    } else if (letter == separator && !quoted) {
      cells.emplace_back();
    } else if (letter == '\n' && !quoted) {
      rows.push_back({line, {""}});
    } else {
      cells.back() += letter;
    }
  }
  if (quoted) fail("{}, line {}: a quote is never closed", path, rows.back().line);
  return rows;
}

// "m=1" must not find "m=16", nor "768" find "1768".
bool has_word(const std::string& line, const std::string& word) {
  for (size_t start = line.find(word); start != std::string::npos; start = line.find(word, start + 1)) {
    const bool joined_before = start > 0 && is_digit(line[start - 1]) && is_digit(word.front());
    const bool joined_after = is_digit(word.back()) && is_digit(line[start + word.size()]);
    if (!joined_before && !joined_after) return true;
  }
  return false;
}

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

}  // namespace

Baseline::Baseline(const std::filesystem::path& path) : path_(path.string()) {
  for (Row& row : split_rows(read_text_file(path), path_)) {
    std::transform(row.cells.begin(), row.cells.end(), row.cells.begin(), trimmed);
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (row.cells.empty()) continue;
    if (header_.empty()) {
      for (std::string& name : row.cells) {
        std::transform(name.begin(), name.end(), name.begin(),
                       [](unsigned char letter) { return std::tolower(letter); });
      }
      header_ = row.cells;
    } else if (row.cells.size() > header_.size()) {
      refuse(row, formatted("{} cells, but the first line, which must name the columns, has {}",
                            row.cells.size(), header_.size()));
    } else {
      row.cells.resize(header_.size());
      rows_.push_back(std::move(row));
    }
  }
}

std::vector<Baseline::Row> Baseline::rows(std::string_view filter) const {
  std::vector<Row> kept;
  std::copy_if(rows_.begin(), rows_.end(), std::back_inserter(kept),
               [&](const Row& row) { return matches_filter(csv_line(row.cells), filter); });
  if (kept.empty()) fail("{} has no row{}", path_, words_of(filter).empty() ? "s" : " that matches --filter");
  return kept;
}

bool Baseline::has_column(std::string_view column) const {
  return std::find(header_.begin(), header_.end(), column) != header_.end();
}

const std::string& Baseline::text(const Row& row, std::string_view column) const {
  const auto found = std::find(header_.begin(), header_.end(), column);
  if (found == header_.end()) fail("{} has no column '{}' in its first line", path_, column);
  if (std::count(header_.begin(), header_.end(), column) > 1) fail("{} has two columns '{}'", path_, column);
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
    const size_t equals = word.find('=');
    if (equals == 0 || equals == std::string::npos)
      refuse(row, formatted("{} must hold sizes such as m=16, not '{}'", column, word));
    const std::string name = word.substr(0, equals);
    if (sizes.contains(name)) refuse(row, formatted("{} gives {} twice", column, name));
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
    const bool quoted = cell.find_first_of(",\"\n") != std::string::npos;
    if (quoted) line += '"';
    for (const char letter : cell) line.append(letter == '"' ? 2 : 1, letter);
    if (quoted) line += '"';
  }
  return line;
}

bool matches_filter(const std::string& line, std::string_view filter) {
  return std::ranges::all_of(words_of(filter), [&](const std::string& word) { return has_word(line, word); });
}

ResultFile::ResultFile(const std::string& path, const std::string& baseline) {
  if (path.empty()) return;
  std::error_code ignored;
  if (std::filesystem::equivalent(path, baseline, ignored)) fail("--out would overwrite --baseline");
  file_.open(path);
  if (!file_) fail("cannot write --out {}", path);
}

void ResultFile::record(const std::vector<std::string>& cells) {
  if (file_.is_open() && !(file_ << csv_line(cells) << '\n' << std::flush)) fail("cannot write to --out");
}

double geometric_mean(const std::vector<double>& values) {
  double logarithms = 0;
  for (const double value : values) logarithms += std::log(value);
  return std::exp(logarithms / static_cast<double>(values.size()));
}

void RatioSummary::add(const std::string& group, double ratio) {
  if (!ratios_.contains(group)) groups_.push_back(group);
  ratios_[group].push_back(ratio);
}

std::string RatioSummary::table() const {
  if (ratios_.empty()) fail("no row of --baseline could be run");
  std::string table =
      formatted("{:<36}{:>6}{:>16}{:>8}\n", "Peer's time over ours", "rows", "geometric mean", "worst");
  for (const std::string& group : groups_) {
    const std::vector<double>& ratios = ratios_.at(group);
    table += formatted("{:<36}{:>6}{:>16.3f}{:>8.3f}\n", group, ratios.size(), geometric_mean(ratios),
                       *std::min_element(ratios.begin(), ratios.end()));
  }
  return table;
}

}  // namespace katydid::bench
