#include "models/families/qwen_hybrid.h"

#include "models/families/families.h"
#include "models/families/qwen_moe.h"

namespace katydid {
namespace {

void refuse_variants(const Config& config) {
  if (read_activation(config, "hidden_act", "silu") != Activation::kSilu)
    config.refuse("hidden_act", "must be silu for linear attention");
  if (read_activation(config, "output_gate_type", "silu") != Activation::kSilu)
    config.refuse("output_gate_type", "must be silu or swish");
  if (!config.get<bool>("attn_output_gate", true)) config.refuse("attn_output_gate", "must be true");
  if (config.get<bool>("use_sliding_window", false)) config.refuse("use_sliding_window", "must be false");
}

LlamaStyle style_of(const Config& config, bool multimodal, QwenHybrid family) {
  refuse_variants(config);
  LlamaStyle style{.defaults = {.vocabulary = 248320,
                                .intermediate = 12288,
                                .positions = 32768,
                                .key_value_heads = 4,
                                .head_size = 256,
                                .query_heads = 16,
                                .rope = {.rotary_fraction = 0.25}},
                   .query_key_norm = true,
                   .gains = Coding::kLessOne,
                   .bodies = {"model", "model.language_model"}};
  if (multimodal) std::swap(style.bodies[0], style.bodies[1]);
  style.qkv_bias = style.output_bias = config.get<bool>("attention_bias", false);
  if (family == QwenHybrid::kQwen35) return style;

  const bool next = family == QwenHybrid::kQwen3Next;
  if (next) style.defaults.vocabulary = 151936;
  style.defaults.intermediate = 5632;
  style.defaults.key_value_heads = 2;
  style.defaults.hidden = 2048;
  style.defaults.layers = next ? 48 : 40;
  if (!next && !config.get<bool>("norm_topk_prob", true)) config.refuse("norm_topk_prob", "must be true");
  style.feed_forward = qwen_sparse_layers(
      config, {.count = next ? 512 : 256, .per_token = next ? 10 : 8, .intermediate = 512, .normalize = true},
      read_extent(config, "shared_expert_intermediate_size", 512));
  return style;
}

}  // namespace

QwenHybridLayers::QwenHybridLayers(const Config& config, const Loader& root, QwenHybrid family)
    : config_(config.language_model()),
      family_(family),
      settings_(config_, style_of(config_, config.has("text_config"), family)),
      heads_(read_heads(config_, settings_.style.defaults)),
      delta_heads_(read_delta_heads(config_)),
      rotary_table_(root.rotary_table(read_rope(config_, heads_, settings_.style.defaults))) {}

Norm QwenHybridLayers::norm(const Loader& module, std::string_view name) const {
  return settings_.norm(module, name);
}

void QwenHybridLayers::add_full_layer(const Loader& layer, int32_t index, std::vector<Block>& blocks) const {
  const Loader module = layer.at("self_attn");
  // Each head of q_proj has its query and then its gate.
  const std::vector<LinearPart> halves =
      parts_in_turn("q_proj", {heads_.query, heads_.query}, heads_.query.size / heads_.size.size);
  SelfAttentionParts parts = settings_.attention(
      module, heads_, {halves[0], {"k_proj", heads_.key_value}, {"v_proj", heads_.key_value}});
  parts.gates = module.linear(
      {halves[1]}, hidden(),
      {.shard = Shard::kHeads, .bias = settings_.style.qkv_bias, .same_type_as = parts.qkv.weight});
  parts.rotary_table = rotary_table_;
  add_layer(layer, index, self_attention(module, parts), blocks);
}

void QwenHybridLayers::add_linear_layer(const Loader& layer, int32_t index,
                                        std::vector<Block>& blocks) const {
  const DeltaInputs inputs =
      family_ == QwenHybrid::kQwen3Next ? DeltaInputs::kByKeyHead : DeltaInputs::kApart;
  add_layer(layer, index,
            linear_attention(layer.at("linear_attn"), delta_heads_, inputs, hidden(), settings_.epsilon),
            blocks);
}

void QwenHybridLayers::add_layer(const Loader& layer, int32_t index, std::unique_ptr<Sublayer> attention,
                                 std::vector<Block>& blocks) const {
  blocks.push_back({norm(layer, "input_layernorm"), std::move(attention)});
  blocks.push_back({norm(layer, "post_attention_layernorm"), settings_.feed_forward(layer, index)});
}

Decoder QwenHybridLayers::build(const Loader& root) const {
  for (const char* module : {"mtp", "model.visual", "visual"}) root.ignore_module(module);
  const int32_t interval = config_.size("full_attention_interval", 4);
  Decoder decoder = build_llama_stack(
      config_, root, settings_, [&](const Loader& layer, int32_t index, std::vector<Block>& blocks) {
        const auto type =
            read_layer_entry(config_, "layer_types", index, {"full_attention", "linear_attention"});
        if (type ? type == "full_attention" : (index + 1) % interval == 0) {
          add_full_layer(layer, index, blocks);
        } else {
          add_linear_layer(layer, index, blocks);
        }
      });
  decoder.context_limit = rotary_table_->rope.context_limit;
  if (const std::optional<Loader> loader = root.for_prediction();
      loader && config_.get<int32_t>("mtp_num_hidden_layers", 1) > 0) {
    if (config_.get<bool>("mtp_use_dedicated_embeddings", false))
      config_.refuse("mtp_use_dedicated_embeddings", "must be false for NEXTN");
    const Loader module = loader->at("mtp");
    decoder.prediction = {.embedding_norm = norm(module, "pre_fc_norm_embedding"),
                          .hidden_norm = norm(module, "pre_fc_norm_hidden"),
                          .join = settings_.join(module, "fc"),
                          .final_norm = norm(module, "norm")};
    add_full_layer(module.at("layers.0"), 0, decoder.prediction->blocks);
  }
  return decoder;
}

Decoder build_qwen3_5(const Config& config, const Loader& root) {
  return QwenHybridLayers(config, root, QwenHybrid::kQwen35).build(root);
}

Decoder build_qwen3_5_moe(const Config& config, const Loader& root) {
  return QwenHybridLayers(config, root, QwenHybrid::kQwen35Moe).build(root);
}

Decoder build_qwen3_next(const Config& config, const Loader& root) {
  return QwenHybridLayers(config, root, QwenHybrid::kQwen3Next).build(root);
}

}  // namespace katydid
