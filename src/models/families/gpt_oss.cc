#include "base/format.h"
#include "models/experts.h"
#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {

// Llama with sinks, a window in every second layer, and experts that have biases and may be MXFP4.
Decoder build_gpt_oss(const Config& config, const Loader& root) {
  constexpr int32_t kWidth = 2880;
  constexpr std::string_view kYarn =
      R"({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096})";
  for (const auto& [key, fixed] :
       {std::pair("swiglu_limit", kSwishLimit), std::pair("swiglu_alpha", kSwishSlope)}) {
    if (config.get<float>(key, fixed) != fixed) config.refuse(key, formatted("must be {}", fixed));
  }
  if (read_activation(config, "hidden_act", "silu") != Activation::kSilu)
    config.refuse("hidden_act", "must be silu");
  ExpertSettings experts = read_expert_settings(config, expert_count_key(config), 128, 4);
  experts.intermediate = read_extent(config, "intermediate_size", kWidth);
  experts.routing.normalize = true;
  root.route_to(experts.routing.experts_per_token);

  const auto mixture = [&](const Loader& layer, int32_t /*index*/, const Extent& hidden,
                           Activation /*activation*/) {
    return mixture_of_experts(
        {.router =
             layer.linear({{"mlp.router", experts.count}}, hidden, {.bias = true, .role = Role::kRouter}),
         .routing = experts.routing,
         .experts = layer.interleaved_experts("mlp.experts", experts.count, experts.intermediate, hidden),
         .activation = Activation::kClampedSwish});
  };
  const bool bias = config.get<bool>("attention_bias", true);
  return build_llama_style(config, root,
                           {.defaults = {.vocabulary = 201088,
                                         .intermediate = kWidth,
                                         .positions = 131072,
                                         .key_value_heads = 8,
                                         .head_size = 64,
                                         .hidden = kWidth,
                                         .layers = 36,
                                         .query_heads = 64,
                                         .epsilon = 1e-5,
                                         .rope = {.theta = 150000, .scaling = kYarn}},
                            .qkv_bias = bias,
                            .output_bias = bias,
                            .window = {.size = read_window_size(config, 128), .layer_step = 2},
                            .feed_forward = mixture,
                            .sinks = true});
}

}  // namespace katydid
