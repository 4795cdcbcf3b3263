#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/placement.h"
#include "models/pooling.h"

namespace katydid {

class Config;
struct DraftSource;
struct Quantization;

// "--tp-size 8 --ep-size 4 --dp-size 2 --enable-dp-attention", without those that are 1 but for the first.
std::string flags_of(const Layout& layout);

// Finds the layouts that a model can take, from what its constructor is given. Throws as that does of any
// fault that is not the layout's.
struct LayoutSearch {
  const Config& config;
  const Quantization& quantization;
  const PoolingSettings& pooling;
  const DraftSource* draft = nullptr;

  // Why the model cannot take it, if it cannot.
  std::optional<std::string> obstacle(const Layout& layout) const;
  // By rising attention_groups, and then expert_groups.
  std::vector<Layout> valid_layouts(int32_t ranks) const;
  // Sentences that name the sizes which would work, for whoever wanted this many ranks.
  std::string advice(int32_t ranks) const;
};

}  // namespace katydid
