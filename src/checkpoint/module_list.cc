#include "checkpoint/module_list.h"

#include <fnmatch.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>

#include "base/error.h"

namespace katydid {
namespace {

constexpr std::string_view kExpressionPrefix = "re:";

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

bool matches(const pcre2_code* expression, std::string_view text) {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> found(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(expression, code_units(text), text.size(), 0, 0, found.get(), nullptr);
  if (result < PCRE2_ERROR_NOMATCH) fail("a pattern of module names is too costly to try on {}", text);
  return result >= 0;
}

std::string_view without_outer_dots(std::string_view entry) {
  if (entry.starts_with('.')) entry.remove_prefix(1);
  if (entry.ends_with('.')) entry.remove_suffix(1);
  return entry;
}

}  // namespace

void ModuleList::add(const Config& config, std::string_view key, Dialect dialect) {
  for (const std::string& entry : config.get<std::vector<std::string>>(key, {})) {
    const bool plain = entry.find_first_of("*?+[(|^$\\") == std::string::npos;
    if (dialect == Dialect::kCompressedTensors && entry.starts_with(kExpressionPrefix)) {
      add_expression(config, key, std::string_view(entry).substr(kExpressionPrefix.size()));
    } else if (dialect == Dialect::kCompressedTensors && entry == "Linear") {
      everything_ = true;
    } else if (dialect == Dialect::kAwq && plain) {
      // A router's name starts those of gate_proj and gate_up_proj, which such lists do not mean.
      if (!entry.empty()) substrings_.push_back(entry.ends_with("gate") ? entry + "." : entry);
    } else if (dialect == Dialect::kTransformers && plain) {
      fragments_.emplace(without_outer_dots(entry));
    } else if (dialect == Dialect::kTransformers || dialect == Dialect::kAwq) {
      // A shell pattern's leading star is common here, and is no regular expression.
      add_expression(config, key, entry.starts_with('*') ? "." + entry : entry);
    } else if (dialect == Dialect::kModelOpt && !plain) {
      shell_patterns_.push_back(entry);
    } else {
      names_.insert(entry);
    }
  }
}

bool ModuleList::contains(const std::string& module) const {
  return everything_ || names_.contains(module) || has_fragment_of(module) || has_substring_of(module) ||
         std::any_of(shell_patterns_.begin(), shell_patterns_.end(),
                     [&](const auto& pattern) { return fnmatch(pattern.c_str(), module.c_str(), 0) == 0; }) ||
         std::any_of(expressions_.begin(), expressions_.end(),
                     [&](const auto& expression) { return matches(expression.get(), module); });
}

void ModuleList::add_expression(const Config& config, std::string_view key, std::string_view expression) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(code_units(expression), expression.size(), PCRE2_ANCHORED, &error, &offset, nullptr);
  if (code == nullptr) config.refuse(key, formatted("has {}, which is not a regular expression", expression));
  expressions_.emplace_back(code, pcre2_code_free);
}

bool ModuleList::has_substring_of(const std::string& module) const {
  if (substrings_.empty()) return false;
  const std::string name = module + ".";  // as its tensors' names start
  return std::ranges::any_of(substrings_,
                             [&](const std::string& entry) { return name.find(entry) != std::string::npos; });
}

bool ModuleList::has_fragment_of(std::string_view module) const {
  if (fragments_.empty()) return false;
  while (true) {
    for (size_t end = 1; end <= module.size(); ++end) {
      if ((end == module.size() || module[end] == '.') && fragments_.contains(module.substr(0, end)))
        return true;
    }
    const size_t dot = module.find('.');
    if (dot == std::string_view::npos) return false;
    module.remove_prefix(dot + 1);
  }
}

}  // namespace katydid
