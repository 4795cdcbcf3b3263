#pragma once

#include <cstdint>

namespace katydid {

// How the ranks that hold one copy of a model divide it. Each has the whole residual stream, and a share of
// every MLP and of the vocabulary. A group is a run of neighbouring ranks, and both counts divide `ranks`.
struct Layout {
  int32_t ranks = 1;
  // Each group holds a run of the routed experts, and its ranks divide those as they do an MLP.
  int32_t expert_groups = 1;
  // Each group attends to its own sequences and alone keeps their cache, and its ranks divide the heads.
  int32_t attention_groups = 1;

  bool operator==(const Layout&) const = default;
};

struct Placement {
  Layout layout;
  int32_t rank = 0;

  int32_t expert_group() const { return rank / (layout.ranks / layout.expert_groups); }
  int32_t attention_group() const { return rank / (layout.ranks / layout.attention_groups); }
};

}  // namespace katydid
