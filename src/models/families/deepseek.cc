#include <algorithm>
#include <utility>

#include "base/format.h"
#include "models/experts.h"
#include "models/families/families.h"
#include "models/families/llama_style.h"
#include "models/latent_attention.h"

namespace katydid {
namespace {

// What a family assumes where its config is silent. These are DeepSeek-V3's.
struct DeepseekStyle {
  LlamaDefaults decoder{
      .vocabulary = 129280, .intermediate = 18432, .positions = 4096, .hidden = 7168, .layers = 61};
  LatentDefaults attention;
  int32_t dense_layers = 3;
  int32_t prediction_layers = 1;
  RouterScore score = RouterScore::kSigmoid;
  int32_t experts = 256;
  int32_t expert_intermediate = 2048;
  int32_t shared_experts = 1;
  int32_t groups = 8;
  int32_t kept_groups = 4;
  double routed_scale = 2.5;
};

// Returns the setting, or the first of `supported` when there is none.
std::string read_choice(const Config& config, std::string_view key,
                        const std::vector<std::string>& supported) {
  auto value = config.get<std::string>(key, supported.front());
  if (std::find(supported.begin(), supported.end(), value) == supported.end())
    config.refuse(key, formatted("is {}, which this architecture does not support", value));
  return value;
}

int32_t read_count(const Config& config, std::string_view key, int32_t fallback) {
  const auto count = config.get<int32_t>(key, fallback);
  if (count < 0) config.refuse(key, "must not be negative");
  return count;
}

ExpertSettings read_experts(const Config& config, const DeepseekStyle& style) {
  const bool sigmoid = style.score == RouterScore::kSigmoid;
  ExpertSettings experts = read_expert_settings(config, "n_routed_experts", style.experts,
                                                sigmoid ? 8 : config.size("num_experts_per_tok"));
  experts.intermediate = read_extent(config, "moe_intermediate_size", style.expert_intermediate);
  experts.routing.score = style.score;
  experts.routing.normalize = config.get<bool>("norm_topk_prob", sigmoid);
  experts.routing.scale = static_cast<float>(config.positive("routed_scaling_factor", style.routed_scale));
  // DeepSeek's own code would then drop the scale, while transformers ignores the setting.
  if (!sigmoid && experts.routing.normalize) config.refuse("norm_topk_prob", "must be false for DeepSeek-V2");
  read_choice(config, "scoring_func", {sigmoid ? "sigmoid" : "softmax"});
  const std::string method = sigmoid ? read_choice(config, "topk_method", {"noaux_tc"})
                                     : read_choice(config, "topk_method", {"greedy", "group_limited_greedy"});
  if (method != "greedy") read_expert_groups(config, style.groups, style.kept_groups, experts);
  return experts;
}

bool has_experts(const Config& config, const DeepseekStyle& style, int32_t layer) {
  if (config.size("moe_layer_freq", 1) != 1) config.refuse("moe_layer_freq", "must be 1");
  const auto type = read_layer_entry(config, "mlp_layer_types", layer, {"dense", "sparse"});
  return type ? type == "sparse" : layer >= read_count(config, "first_k_dense_replace", style.dense_layers);
}

std::unique_ptr<Sublayer> routed_and_shared(const Config& config, const DeepseekStyle& style,
                                            const Loader& module, const Extent& hidden,
                                            Activation activation) {
  const ExpertSettings experts = read_experts(config, style);
  MixtureParts parts = routed_experts(module, experts, hidden, activation);
  if (style.score == RouterScore::kSigmoid)
    parts.selection_bias = module.selection_bias("gate", "e_score_correction_bias", experts.count);
  constexpr std::string_view kShared = "n_shared_experts";
  if (!config.is_null(kShared) && read_count(config, kShared, style.shared_experts) > 0) {
    Extent width =
        channels_of(config, read_extent(config, kShared, style.shared_experts), experts.intermediate);
    width.unit = 1;  // they are stored as one MLP, which can be divided anywhere
    parts.shared = {.network = gated_mlp(module.at("shared_experts"), hidden, width, activation)};
  }
  return mixture_of_experts(std::move(parts));
}

// Whether a layer selects tokens for itself. A config may say so in three ways, of which the first given
// wins.
bool has_indexer(const Config& config, int32_t layer) {
  std::string_view key = "indexer_types";
  bool own = true;
  if (const auto type = read_layer_entry(config, key, layer, {"full", "shared"})) {
    own = type == "full";
  } else if (key = "index_topk_pattern"; config.has(key)) {
    // Either a list like the other, or one string with a letter for each layer.
    const auto entries = config.get<std::vector<std::string>>(key);
    if (entries.size() != 1 || entries[0].find_first_not_of("FS") != std::string::npos) {
      own = read_layer_entry(config, key, layer, {"full", "shared"}) == "full";
    } else {
      if (layer >= std::ssize(entries[0])) config.refuse(key, "is shorter than num_hidden_layers");
      own = entries[0][layer] == 'F';
    }
  } else {
    key = "index_skip_topk_offset";
    own = std::max(layer + 1 - read_count(config, key, 2), 0) %
              std::max(read_count(config, "index_topk_freq", 1), 1) ==
          0;
  }
  if (!own && layer == 0) config.refuse(key, "must give the first layer an indexer of its own");
  return own;
}

PredictionLayer prediction_layer(const Config& config, const DeepseekStyle& style, const LlamaSettings& llama,
                                 const LatentSettings& latent, const Loader& layer) {
  PredictionLayer prediction{.embedding_norm = llama.norm(layer, "enorm"),
                             .hidden_norm = llama.norm(layer, "hnorm"),
                             .join = llama.join(layer, "eh_proj"),
                             .final_norm = llama.norm(layer, "shared_head.norm")};
  prediction.blocks.push_back(
      {llama.norm(layer, "input_layernorm"),
       std::make_unique<LatentLayer>(layer.at("self_attn"), latent, latent.top_k > 0)});
  prediction.blocks.push_back(
      {llama.norm(layer, "post_attention_layernorm"),
       routed_and_shared(config, style, layer.at("mlp"), llama.hidden, llama.activation)});
  return prediction;
}

// Llama's layout, with latent attention, and experts in all but the first layers.
Decoder build_deepseek_style(const Config& config, const Loader& root, const DeepseekStyle& style) {
  if (config.get<bool>("mlp_bias", false))
    config.refuse("mlp_bias", "is not supported for this architecture");
  for (const char* key : {"sliding_window", "swiglu_limit", "llama_4_scaling"}) {
    if (config.has(key)) config.refuse(key, "is not supported for this architecture");
  }
  const LatentSettings settings = read_latent_settings(
      config, root, style.attention, read_extent(config, "hidden_size", style.decoder.hidden),
      config.size("max_position_embeddings", style.decoder.positions),
      config.positive("rms_norm_eps", style.decoder.epsilon));
  const bool sparse = settings.top_k > 0;
  const LlamaStyle layout{
      .defaults = style.decoder,
      .feed_forward =
          [&](const Loader& layer, int32_t index, const Extent& hidden, Activation activation) {
            return has_experts(config, style, index)
                       ? routed_and_shared(config, style, layer.at("mlp"), hidden, activation)
                       : nullptr;
          },
      // The layers that predict further tokens, of which only NEXTN uses the first.
      .unused_layers = read_count(config, "num_nextn_predict_layers", style.prediction_layers)};
  Decoder decoder = build_llama_layers(config, root, layout, [&](const Loader& module, int32_t index) {
    read_layer_entry(config, "layer_types", index, {sparse ? "deepseek_sparse_attention" : "full_attention"});
    return std::make_unique<LatentLayer>(module, settings, sparse && has_indexer(config, index));
  });
  decoder.context_limit = settings.rotary_table->rope.context_limit;
  decoder.selected_tokens = settings.top_k;
  if (const std::optional<Loader> loader = root.for_prediction(); loader && layout.unused_layers > 0) {
    const Loader layer = loader->at(formatted("model.layers.{}", decoder.blocks.size() / 2));
    decoder.prediction = prediction_layer(config, style, LlamaSettings(config, layout), settings, layer);
  }
  return decoder;
}

}  // namespace

// Routes by softmax.
Decoder build_deepseek_v2(const Config& config, const Loader& root) {
  return build_deepseek_style(config, root,
                              {.decoder = {.vocabulary = 102400, .intermediate = 11008, .positions = 2048},
                               .attention = {.heads = 32},
                               .dense_layers = 0,
                               .prediction_layers = 0,
                               .score = RouterScore::kSoftmax,
                               .experts = 64,
                               .expert_intermediate = 1407,
                               .shared_experts = 2,
                               .groups = 1,
                               .kept_groups = 1,
                               .routed_scale = 1});
}

// Routes by sigmoid, with a bias that evens out the load.
Decoder build_deepseek_v3(const Config& config, const Loader& root) {
  return build_deepseek_style(config, root, {});
}

// DeepSeek-V3 with sparse attention.
Decoder build_deepseek_v32(const Config& config, const Loader& root) {
  DeepseekStyle style{.attention = {.index_heads = 64}};
  style.decoder.positions = 163840;
  return build_deepseek_style(config, root, style);
}

// GLM-5: DeepSeek-V3.2 in other sizes, whose indexer rotates neighbours.
Decoder build_glm_moe_dsa(const Config& config, const Loader& root) {
  return build_deepseek_style(config, root,
                              {.decoder = {.vocabulary = 154880,
                                           .intermediate = 12288,
                                           .positions = 202752,
                                           .hidden = 6144,
                                           .layers = 78,
                                           .epsilon = 1e-5},
                               .attention = {.heads = 64,
                                             .query_rank = 2048,
                                             .key_size = 192,
                                             .value_size = 256,
                                             .index_heads = 32,
                                             .index_rotates_neighbours = true},
                               .groups = 1,
                               .kept_groups = 1});
}

}  // namespace katydid
