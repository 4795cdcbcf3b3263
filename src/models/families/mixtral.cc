#include "models/experts.h"
#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {

// Mistral with a mixture of experts in every layer.
Decoder build_mixtral(const Config& config, const Loader& root) {
  constexpr int32_t kIntermediate = 14336;
  ExpertSettings experts = read_expert_settings(config, expert_count_key(config), 8, 2);
  experts.intermediate = read_extent(config, "intermediate_size", kIntermediate);
  experts.routing.normalize = true;
  root.also_named(".block_sparse_moe.", ".mlp.");
  return build_llama_style(
      config, root,
      {.defaults = {.vocabulary = 32000,
                    .intermediate = kIntermediate,
                    .positions = 131072,
                    .key_value_heads = 8,
                    .epsilon = 1e-5,
                    .rope = {.theta = 1e6}},
       .window = {.size = config.size("sliding_window", 0)},
       .feed_forward = [&](const Loader& layer, int32_t /*index*/, const Extent& hidden,
                           Activation activation) {
         return mixture_of_experts(routed_experts(layer.at("block_sparse_moe"), experts, hidden, activation,
                                                  {.gate = "w1", .up = "w3", .down = "w2"}));
       }});
}

}  // namespace katydid
