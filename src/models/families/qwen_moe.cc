#include "models/families/qwen_moe.h"

#include <algorithm>
#include <utility>

#include "models/experts.h"
#include "models/families/families.h"

namespace katydid {
namespace {

LlamaStyle qwen_moe_style(const Config& config) {
  return {.defaults = {.vocabulary = 151936, .positions = 32768, .hidden = 2048, .layers = 24},
          .window = {.size = config.get<bool>("use_sliding_window", false) ? read_window_size(config) : 0}};
}

}  // namespace

FeedForward qwen_sparse_layers(const Config& config, const QwenExpertDefaults& defaults,
                               const std::optional<Extent>& shared_intermediate) {
  if (config.find<int32_t>(expert_count_key(config)) == 0) return {};
  ExpertSettings experts =
      read_expert_settings(config, expert_count_key(config), defaults.count, defaults.per_token);
  experts.intermediate = read_extent(config, "moe_intermediate_size", defaults.intermediate);
  experts.routing.normalize = config.get<bool>("norm_topk_prob", defaults.normalize);
  const int32_t step = config.size("decoder_sparse_step", 1);
  const auto dense = config.get<std::vector<int32_t>>("mlp_only_layers", {});

  return [=](const Loader& layer, int32_t index, const Extent& hidden,
             Activation activation) -> std::unique_ptr<Sublayer> {
    if ((index + 1) % step != 0 || std::find(dense.begin(), dense.end(), index) != dense.end())
      return nullptr;
    const Loader module = layer.at("mlp");
    MixtureParts parts = routed_experts(module, experts, hidden, activation);
    if (shared_intermediate) {
      parts.shared = {
          gated_mlp(module.at("shared_expert"), hidden, *shared_intermediate, activation),
          module.linear({{"shared_expert_gate", {1, "one gate"}}}, hidden, {.role = Role::kRouter})};
    }
    return mixture_of_experts(std::move(parts));
  };
}

// Qwen2 with routed experts beside a shared one.
Decoder build_qwen2_moe(const Config& config, const Loader& root) {
  LlamaStyle style = qwen_moe_style(config);
  style.defaults.intermediate = 5632;
  style.defaults.query_heads = style.defaults.key_value_heads = 16;
  style.qkv_bias = config.get<bool>("qkv_bias", true);
  // Unlike in Qwen2, the windows are in every second layer below max_window_layers.
  style.window.end_layer = config.get<int32_t>("max_window_layers", 28);
  style.window.layer_step = 2;
  style.feed_forward = qwen_sparse_layers(config, {.count = 60, .per_token = 4, .intermediate = 1408},
                                          read_extent(config, "shared_expert_intermediate_size", 5632));
  return build_llama_style(config, root, style);
}

// Qwen3 with routed experts.
Decoder build_qwen3_moe(const Config& config, const Loader& root) {
  LlamaStyle style = qwen_moe_style(config);
  style.defaults.intermediate = 6144;
  style.defaults.key_value_heads = 4;
  style.qkv_bias = style.output_bias = config.get<bool>("attention_bias", false);
  style.query_key_norm = true;
  style.feed_forward = qwen_sparse_layers(config, {.count = 128, .per_token = 8, .intermediate = 768});
  return build_llama_style(config, root, style);
}

}  // namespace katydid
