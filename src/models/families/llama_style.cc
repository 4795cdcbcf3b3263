#include "models/families/llama_style.h"

namespace katydid {
namespace {

Heads read_heads(const Config& config, const Extent& hidden, const LlamaDefaults& defaults) {
  const Extent query = read_extent(config, "num_attention_heads", defaults.query_heads);
  const bool ungrouped = defaults.key_value_heads == 0 || config.is_null("num_key_value_heads");
  const Extent key_value =
      read_extent(config, "num_key_value_heads", ungrouped ? query.size : defaults.key_value_heads);
  const bool sized = config.has("head_dim") || defaults.head_size != 0;
  return make_heads(
      config, query, key_value,
      sized ? read_extent(config, "head_dim", defaults.head_size) : derived_head_size(hidden, query));
}

int32_t window_of_layer(const Config& config, const SlidingWindow& window, int32_t layer) {
  const auto type = read_layer_entry(config, "layer_types", layer, {"full_attention", "sliding_attention"});
  if (!type) {
    const bool slides =
        layer >= window.first_layer && layer < window.end_layer && layer % window.layer_step == 0;
    return slides ? window.size : 0;
  }
  if (type == "full_attention") return 0;
  if (window.size == 0)
    config.refuse("layer_types", "has sliding_attention, but the model has no sliding_window");
  return window.size;
}

}  // namespace

int32_t read_window_size(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
}

std::unique_ptr<Sublayer> gated_mlp(const Loader& module, const Extent& hidden, const Extent& intermediate,
                                    Activation activation, bool bias) {
  const Projection up = module.linear({{"gate_proj", intermediate}, {"up_proj", intermediate}}, hidden,
                                      {.shard = Shard::kOutput, .bias = bias, .gated = true});
  return mlp(up, activation,
             module.linear({{"down_proj", hidden}}, intermediate, {.shard = Shard::kInput, .bias = bias}));
}

Decoder build_llama_style(const Config& config, const Loader& root, const LlamaStyle& style) {
  const Extent hidden = read_extent(config, "hidden_size", style.defaults.hidden);
  const Heads heads = read_heads(config, hidden, style.defaults);
  const double epsilon = config.positive("rms_norm_eps", style.defaults.epsilon);
  const int32_t positions = config.size("max_position_embeddings", style.defaults.positions);
  const RotaryTable* rotary_table =
      root.rotary_table(read_rope(config, heads.size.size, positions, style.defaults.rope_theta));

  const auto attention = [&](const Loader& module, int32_t index) {
    return self_attention(
        module, {.heads = heads,
                 .qkv = module.linear(
                     {{"q_proj", heads.query}, {"k_proj", heads.key_value}, {"v_proj", heads.key_value}},
                     hidden, {.shard = Shard::kHeads, .bias = style.qkv_bias}),
                 .out = module.linear({{"o_proj", hidden}}, heads.query,
                                      {.shard = Shard::kInput, .bias = style.output_bias}),
                 .query_norm = style.query_key_norm ? module.rms_norm("q_norm", heads.size, epsilon) : Norm(),
                 .key_norm = style.query_key_norm ? module.rms_norm("k_norm", heads.size, epsilon) : Norm(),
                 .rotary_table = rotary_table,
                 .window = window_of_layer(config, style.window, index)});
  };
  Decoder decoder = build_llama_layers(config, root, style, attention);
  decoder.context_limit = rotary_table->rope.context_limit;
  return decoder;
}

Decoder build_llama_layers(
    const Config& config, const Loader& root, const LlamaStyle& style,
    const std::function<std::unique_ptr<Sublayer>(const Loader& module, int32_t index)>& attention) {
  const Extent vocabulary = read_extent(config, "vocab_size", style.defaults.vocabulary);
  const Extent hidden = read_extent(config, "hidden_size", style.defaults.hidden);
  const Extent intermediate = read_extent(config, "intermediate_size", style.defaults.intermediate);
  const Activation activation = read_activation(config, "hidden_act", "silu");
  const double epsilon = config.positive("rms_norm_eps", style.defaults.epsilon);
  const auto feed_forward = [&](const Loader& layer, int32_t index) {
    std::unique_ptr<Sublayer> own =
        style.feed_forward ? style.feed_forward(layer, index, hidden, activation) : nullptr;
    return own ? std::move(own)
               : gated_mlp(layer.at("mlp"), hidden, intermediate, activation, style.mlp_bias);
  };

  const Loader body = root.body("model");
  Decoder decoder = start_decoder(root, body, "embed_tokens", vocabulary, hidden,
                                  config.get<bool>("tie_word_embeddings", false));
  int32_t index = 0;
  for (const Loader& layer :
       body.layers("layers", config, "num_hidden_layers", style.defaults.layers, style.unused_layers)) {
    decoder.blocks.push_back(
        {layer.rms_norm("input_layernorm", hidden, epsilon), attention(layer.at("self_attn"), index)});
    decoder.blocks.push_back(
        {layer.rms_norm("post_attention_layernorm", hidden, epsilon), feed_forward(layer, index)});
    ++index;
  }
  decoder.final_norm = body.rms_norm("norm", hidden, epsilon);
  for (const char* buffer : {"rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"}) {
    body.ignore(buffer);
  }
  return decoder;
}

}  // namespace katydid
