#include "models/layouts.h"

#include <algorithm>
#include <set>

#include "base/alternatives.h"
#include "models/declaration.h"

namespace katydid {
namespace {

// Sizes up to this are named, and beyond it up to the one that was asked for.
constexpr int32_t kAdvisedRanks = 16;

}  // namespace

std::string flags_of(const Layout& layout) {
  std::string flags = formatted("--tp-size {}", layout.ranks);
  if (layout.expert_groups > 1) flags += formatted(" --ep-size {}", layout.expert_groups);
  if (layout.attention_groups > 1)
    flags += formatted(" --dp-size {} --enable-dp-attention", layout.attention_groups);
  return flags;
}

std::optional<std::string> LayoutSearch::obstacle(const Layout& layout) const {
  try {
    declare_model(config, quantization, pooling, draft, {layout});
  } catch (const LayoutError& error) {
    return error.what();
  }
  return std::nullopt;
}

std::vector<Layout> LayoutSearch::valid_layouts(int32_t ranks) const {
  // The two counts bear on different weights, and heads always suit a group of one rank. So each count can be
  // tried by itself, which matters as a large model takes a while to declare.
  std::vector<int32_t> expert_groups;
  for (int32_t groups = 1; groups <= ranks; ++groups) {
    if (ranks % groups == 0 && !obstacle({ranks, groups, ranks})) expert_groups.push_back(groups);
  }
  std::vector<Layout> layouts;
  for (int32_t groups = 1; groups <= ranks && !expert_groups.empty(); ++groups) {
    if (ranks % groups != 0 || (groups < ranks && obstacle({ranks, expert_groups.front(), groups}))) continue;
    for (const int32_t experts : expert_groups) layouts.push_back({ranks, experts, groups});
  }
  return layouts;
}

std::string LayoutSearch::advice(int32_t ranks) const {
  std::set<int32_t> plain;
  for (int32_t size = 1; size <= std::max(ranks, kAdvisedRanks); ++size) {
    if (!obstacle({size})) plain.insert(size);
  }
  std::set<int32_t> expert_groups;
  std::set<int32_t> attention_groups;
  for (const Layout& layout : valid_layouts(ranks)) {
    expert_groups.insert(layout.expert_groups);
    attention_groups.insert(layout.attention_groups);
  }
  std::string alone = formatted("By itself, --tp-size can be {}", alternatives(plain));
  if (ranks == 1 || expert_groups.empty()) return alone;
  return formatted("With --tp-size {}, --ep-size can be {}, and --dp-size with --enable-dp-attention {}. {}",
                   ranks, alternatives(expert_groups), alternatives(attention_groups), alone);
}

}  // namespace katydid
