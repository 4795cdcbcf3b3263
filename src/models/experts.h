#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "models/layers.h"

namespace katydid {

// The settings that every mixture of experts has.
struct ExpertSettings {
  Extent count;
  Extent intermediate;
  Routing routing;
};

// Reads the number of experts and num_experts_per_tok. Refuses what no backend can route.
ExpertSettings read_expert_settings(const Config& config, std::string_view count_key, int32_t default_count,
                                    int32_t default_per_token);

// Adds n_group and topk_group to the settings.
void read_expert_groups(const Config& config, int32_t default_groups, int32_t default_kept,
                        ExpertSettings& settings);

// The one of num_experts and num_local_experts that the config uses.
std::string_view expert_count_key(const Config& config);

// An MLP that every token goes through, weighted by the sigmoid of `gate` if there is one.
struct SharedExpert {
  std::unique_ptr<Sublayer> network;
  Projection gate;
};

struct MixtureParts {
  Projection router;
  Routing routing;
  const Vector* selection_bias = nullptr;  // optional
  ExpertWeights experts;
  Activation activation = Activation::kSilu;
  std::optional<SharedExpert> shared;
};

// The router "gate" and the "experts" within `module`.
MixtureParts routed_experts(const Loader& module, const ExpertSettings& settings, const Extent& hidden,
                            Activation activation, const ExpertNames& names = {});

std::unique_ptr<Sublayer> mixture_of_experts(MixtureParts parts);

}  // namespace katydid
