#include <cmath>

#include "models/families/families.h"
#include "models/families/llama_style.h"

namespace katydid {
namespace {

LlamaStyle gemma_style(const Config& config, bool multimodal) {
  for (const char* key : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (config.has(key)) config.refuse(key, "is not supported");
  }
  if (config.get<bool>("use_bidirectional_attention", false))
    config.refuse("use_bidirectional_attention", "must be false");
  LlamaStyle style{
      .defaults = {.vocabulary = 262208,
                   .intermediate = 9216,
                   .positions = 131072,
                   .key_value_heads = 4,
                   .head_size = 256,
                   .hidden = 2304,
                   .layers = 26,
                   .query_heads = 8,
                   .activation_key = "hidden_activation",
                   .activation = "gelu_pytorch_tanh",
                   .tied = true},
      .query_key_norm = true,
      .window = {.size = read_window_size(config), .full_every = config.size("sliding_window_pattern", 6)},
      .gains = Coding::kLessOne,
      .bodies = {"model", "language_model.model", "model.language_model"}};
  if (multimodal) std::swap(style.bodies[0], style.bodies[1]);
  style.qkv_bias = style.output_bias = config.get<bool>("attention_bias", false);
  return style;
}

}  // namespace

// Qwen3 with a norm after each sublayer too, scaled embeddings, and windows that have a rotary table of their
// own.
Decoder build_gemma3(const Config& whole_config, const Loader& root) {
  const Config config = whole_config.language_model();
  const LlamaSettings settings(config, gemma_style(config, whole_config.has("text_config")));
  const Heads heads = read_heads(config, settings.style.defaults);
  const int32_t positions = config.size("max_position_embeddings", settings.style.defaults.positions);
  const RotaryTable* full =
      root.rotary_table(read_rope_of_layers(config, false, heads.size.size, positions, 1e6));
  const RotaryTable* sliding =
      root.rotary_table(read_rope_of_layers(config, true, heads.size.size, positions, 1e4));
  const double scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  root.also_named("lm_head", "language_model.lm_head");
  for (const char* module :
       {"vision_tower", "multi_modal_projector", "model.vision_tower", "model.multi_modal_projector"})
    root.ignore_module(module);

  Decoder decoder = build_llama_stack(
      config, root, settings, [&](const Loader& layer, int32_t index, std::vector<Block>& blocks) {
        const Loader module = layer.at("self_attn");
        SelfAttentionParts parts = settings.attention(module, heads);
        parts.scale = static_cast<float>(scale);
        parts.window = window_of_layer(config, settings.style.window, index);
        parts.rotary_table = parts.window > 0 ? sliding : full;
        blocks.push_back({settings.norm(layer, "input_layernorm"), self_attention(module, parts),
                          settings.norm(layer, "post_attention_layernorm").gain});
        blocks.push_back({settings.norm(layer, "pre_feedforward_layernorm"),
                          settings.feed_forward(layer, index),
                          settings.norm(layer, "post_feedforward_layernorm").gain});
      });
  decoder.embedding_scale = std::sqrt(static_cast<float>(decoder.hidden));
  // These configs count their positions with the scaling already applied.
  decoder.context_limit = positions;
  return decoder;
}

}  // namespace katydid
