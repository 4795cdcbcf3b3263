#include <cmath>

#include "models/families/families.h"

namespace katydid {
namespace {

// GPT-2's linear modules are stored as [inputs, outputs], and all have biases.
LinearForm conv1d(Shard shard) { return {.shard = shard, .bias = true, .transposed = true}; }

float attention_scale(const Config& config, const Heads& heads, int32_t layer) {
  double scale = config.get<bool>("scale_attn_weights", true) ? 1 / std::sqrt(heads.size.size) : 1;
  if (config.get<bool>("scale_attn_by_inverse_layer_idx", false)) scale /= layer + 1;
  return static_cast<float>(scale);
}

}  // namespace

// Learned positions, layer norms and plain MLPs.
Decoder build_gpt2(const Config& config, const Loader& root) {
  // The names that other families use are understood too, and come first.
  const auto key = [&](std::string_view common, std::string_view own) {
    return config.has(common) ? common : own;
  };
  const Extent vocabulary = read_extent(config, "vocab_size", 50257);
  const Extent positions = read_extent(config, key("max_position_embeddings", "n_positions"), 1024);
  const Extent hidden = read_extent(config, key("hidden_size", "n_embd"), 768);
  const Extent inner = read_extent(config, "n_inner", 4 * hidden.size);
  const Extent head_count = read_extent(config, key("num_attention_heads", "n_head"), 12);
  const Heads heads = make_heads(config, head_count, head_count, derived_head_size(hidden, head_count));
  const Activation activation = read_activation(config, "activation_function", "gelu_new");
  const double epsilon = config.positive("layer_norm_epsilon", 1e-5);
  if (config.get<bool>("add_cross_attention", false))
    config.refuse("add_cross_attention", "is not supported");

  const Loader body = root.body("transformer");
  Decoder decoder =
      start_decoder(root, body, "wte", vocabulary, hidden, config.get<bool>("tie_word_embeddings", true));
  decoder.position_embedding = body.embedding("wpe", positions, hidden, Shard::kReplicated);
  decoder.context_limit = positions.size;
  int32_t index = 0;
  for (const Loader& layer : body.layers("h", config, key("num_hidden_layers", "n_layer"), 12)) {
    const SelfAttentionParts attention{
        .heads = heads,
        .qkv = layer.linear({{"attn.c_attn", heads.query, 3}}, hidden, conv1d(Shard::kHeads)),
        .out = layer.linear({{"attn.c_proj", hidden}}, heads.query, conv1d(Shard::kHeadInput)),
        .scale = attention_scale(config, heads, index++)};
    const Projection up = layer.linear({{"mlp.c_fc", inner}}, hidden, conv1d(Shard::kOutput));
    const Projection down = layer.linear({{"mlp.c_proj", hidden}}, inner, conv1d(Shard::kInput));
    decoder.blocks.push_back({layer.layer_norm("ln_1", hidden, epsilon), self_attention(layer, attention)});
    decoder.blocks.push_back({layer.layer_norm("ln_2", hidden, epsilon), mlp(up, activation, down)});
  }
  decoder.final_norm = body.layer_norm("ln_f", hidden, epsilon);
  // The causal mask, as older checkpoints save it.
  body.ignore(".attn.bias");
  body.ignore(".attn.masked_bias");
  return decoder;
}

}  // namespace katydid
