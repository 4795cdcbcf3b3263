#pragma once

#include <optional>

#include "models/families/llama_style.h"

namespace katydid {

struct QwenExpertDefaults {
  int32_t count = 0;
  int32_t per_token = 0;
  int32_t intermediate = 0;
  bool normalize = false;
};

// Experts in every decoder_sparse_step-th layer, but for mlp_only_layers.
FeedForward qwen_sparse_layers(const Config& config, const QwenExpertDefaults& defaults,
                               const std::optional<Extent>& shared_intermediate = {});

}  // namespace katydid
