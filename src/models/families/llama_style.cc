#include "models/families/llama_style.h"

#include <utility>

namespace katydid {

Heads read_heads(const Config& config, const LlamaDefaults& defaults) {
  const Extent hidden = read_extent(config, "hidden_size", defaults.hidden);
  const Extent query = read_extent(config, "num_attention_heads", defaults.query_heads);
  const bool ungrouped = defaults.key_value_heads == 0 || config.is_null("num_key_value_heads");
  const Extent key_value =
      read_extent(config, "num_key_value_heads", ungrouped ? query.size : defaults.key_value_heads);
  const bool sized = config.has("head_dim") || defaults.head_size != 0;
  return make_heads(
      config, query, key_value,
      sized ? read_extent(config, "head_dim", defaults.head_size) : derived_head_size(hidden, query));
}

Rope read_rope(const Config& config, const Heads& heads, const LlamaDefaults& defaults) {
  return read_rope(config, heads.size.size, config.size("max_position_embeddings", defaults.positions),
                   defaults.rope);
}

int32_t read_window_size(const Config& config, int32_t fallback) {
  return config.is_null("sliding_window") ? 0 : config.size("sliding_window", fallback);
}

int32_t window_of_layer(const Config& config, const SlidingWindow& window, int32_t layer) {
  const auto type = read_layer_entry(config, "layer_types", layer, {"full_attention", "sliding_attention"});
  if (!type) {
    const bool slides = layer >= window.first_layer && layer < window.end_layer &&
                        layer % window.layer_step == 0 && (layer + 1) % window.full_every != 0;
    return slides ? window.size : 0;
  }
  if (type == "full_attention") return 0;
  if (window.size == 0)
    config.refuse("layer_types", "has sliding_attention, but the model has no sliding_window");
  return window.size;
}

std::unique_ptr<Sublayer> gated_mlp(const Loader& module, const Extent& hidden, const Extent& intermediate,
                                    Activation activation, bool bias) {
  const Projection up = module.linear({{"gate_proj", intermediate}, {"up_proj", intermediate}}, hidden,
                                      {.shard = Shard::kOutput, .bias = bias, .gated = true});
  return mlp(up, activation,
             module.linear({{"down_proj", hidden}}, intermediate, {.shard = Shard::kInput, .bias = bias}));
}

LlamaSettings::LlamaSettings(const Config& config, LlamaStyle family_style)
    : style(std::move(family_style)),
      hidden(read_extent(config, "hidden_size", style.defaults.hidden)),
      intermediate(read_extent(config, "intermediate_size", style.defaults.intermediate)),
      activation(read_activation(config, style.defaults.activation_key, style.defaults.activation)),
      epsilon(config.positive("rms_norm_eps", style.defaults.epsilon)) {}

Norm LlamaSettings::norm(const Loader& module, std::string_view name) const {
  return module.rms_norm(name, hidden, epsilon, style.gains);
}

SelfAttentionParts LlamaSettings::attention(const Loader& module, const Heads& heads,
                                            std::vector<LinearPart> qkv) const {
  if (qkv.empty() && style.fused_qkv)
    qkv = parts_in_turn("qkv_proj", {heads.query, heads.key_value, heads.key_value});
  if (qkv.empty()) qkv = {{"q_proj", heads.query}, {"k_proj", heads.key_value}, {"v_proj", heads.key_value}};
  SelfAttentionParts parts{
      .heads = heads,
      .qkv = module.linear(qkv, hidden, {.shard = Shard::kHeads, .bias = style.qkv_bias}),
      .out = module.linear({{"o_proj", hidden}}, heads.query,
                           {.shard = Shard::kHeadInput, .bias = style.output_bias})};
  if (style.query_key_norm) {
    parts.query_norm = module.rms_norm("q_norm", heads.size, epsilon, style.gains);
    parts.key_norm = module.rms_norm("k_norm", heads.size, epsilon, style.gains);
  }
  if (style.sinks) {
    parts.sinks = module.vector("sinks", {heads.query.size / heads.size.size, "num_attention_heads"},
                                {.shard = Shard::kHeads});
  }
  return parts;
}

std::unique_ptr<Sublayer> LlamaSettings::feed_forward(const Loader& layer, int32_t index) const {
  std::unique_ptr<Sublayer> own =
      style.feed_forward ? style.feed_forward(layer, index, hidden, activation) : nullptr;
  return own ? std::move(own) : gated_mlp(layer.at("mlp"), hidden, intermediate, activation, style.mlp_bias);
}

Projection LlamaSettings::join(const Loader& module, std::string_view name) const {
  return module.linear({{name, hidden}}, {2 * hidden.size, "twice " + hidden.origin},
                       {.role = Role::kRouter});
}

Decoder build_llama_style(const Config& config, const Loader& root, const LlamaStyle& style) {
  const LlamaSettings settings(config, style);
  const Heads heads = read_heads(config, style.defaults);
  const RotaryTable* rotary_table = root.rotary_table(read_rope(config, heads, style.defaults));
  Decoder decoder = build_llama_layers(config, root, style, [&](const Loader& module, int32_t index) {
    SelfAttentionParts parts = settings.attention(module, heads);
    parts.rotary_table = rotary_table;
    parts.window = window_of_layer(config, style.window, index);
    return self_attention(module, parts);
  });
  decoder.context_limit = rotary_table->rope.context_limit;
  return decoder;
}

Decoder build_llama_layers(
    const Config& config, const Loader& root, const LlamaStyle& style,
    const std::function<std::unique_ptr<Sublayer>(const Loader& module, int32_t index)>& attention) {
  const LlamaSettings settings(config, style);
  return build_llama_stack(
      config, root, settings, [&](const Loader& layer, int32_t index, std::vector<Block>& blocks) {
        blocks.push_back({settings.norm(layer, "input_layernorm"), attention(layer.at("self_attn"), index)});
        blocks.push_back(
            {settings.norm(layer, "post_attention_layernorm"), settings.feed_forward(layer, index)});
      });
}

Decoder build_llama_stack(const Config& config, const Loader& root, const LlamaSettings& settings,
                          const AddLayer& add_layer) {
  const LlamaStyle& style = settings.style;
  const Loader body = root.body(style.bodies);
  Decoder decoder =
      start_decoder(root, body, "embed_tokens", read_extent(config, "vocab_size", style.defaults.vocabulary),
                    settings.hidden, config.get<bool>("tie_word_embeddings", style.defaults.tied));
  int32_t index = 0;
  for (const Loader& layer :
       body.layers("layers", config, "num_hidden_layers", style.defaults.layers, style.unused_layers)) {
    add_layer(layer, index++, decoder.blocks);
  }
  decoder.final_norm = settings.norm(body, "norm");
  for (const char* buffer : {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"}) {
    body.ignore(buffer);
  }
  return decoder;
}

}  // namespace katydid
