#include "models/families/families.h"

namespace katydid {
namespace {

LinearForm biased(Shard shard, Role role = Role::kBody) {
  return {.shard = shard, .bias = true, .role = role};
}

Extent read_hidden(const Config& config) { return read_extent(config, "hidden_size", 768); }

// BERT normalises after each sublayer, so a block takes the norm that closes the one before it.
Decoder build_encoder(const Config& config, const Loader& body) {
  const Extent vocabulary = read_extent(config, "vocab_size", 30522);
  const Extent positions = read_extent(config, "max_position_embeddings", 512);
  const Extent types = read_extent(config, "type_vocab_size", 2);
  const Extent hidden = read_hidden(config);
  const Extent inner = read_extent(config, "intermediate_size", 3072);
  const Extent head_count = read_extent(config, "num_attention_heads", 12);
  const Heads heads = make_heads(config, head_count, head_count, derived_head_size(hidden, head_count));
  const Activation activation = read_activation(config, "hidden_act", "gelu");
  const double epsilon = config.positive("layer_norm_eps", 1e-12);
  for (const char* key : {"is_decoder", "add_cross_attention"}) {
    if (config.get<bool>(key, false)) config.refuse(key, "is not supported");
  }
  if (config.get<std::string>("position_embedding_type", "absolute") != "absolute")
    config.refuse("position_embedding_type", "must be absolute");

  const Loader tables = body.at("embeddings");
  Decoder encoder{
      .vocabulary = vocabulary.size,
      .hidden = hidden.size,
      .context_limit = positions.size,
      .embedding = tables.embedding("word_embeddings", vocabulary, hidden, Shard::kVocabulary),
      .position_embedding = tables.embedding("position_embeddings", positions, hidden, Shard::kReplicated),
      .bidirectional = true,
      .post_norm = true,
      .type_embedding = tables.embedding("token_type_embeddings", types, hidden, Shard::kReplicated)};
  Norm norm = tables.layer_norm("LayerNorm", hidden, epsilon);
  for (const Loader& layer : body.layers("encoder.layer", config, "num_hidden_layers", 12)) {
    const SelfAttentionParts attention{
        .heads = heads,
        .qkv = layer.at("attention.self")
                   .linear({{"query", heads.query}, {"key", heads.query}, {"value", heads.query}}, hidden,
                           biased(Shard::kHeads)),
        .out = layer.linear({{"attention.output.dense", hidden}}, heads.query, biased(Shard::kHeadInput)),
        .bidirectional = true};
    const Projection up = layer.linear({{"intermediate.dense", inner}}, hidden, biased(Shard::kOutput));
    const Projection down = layer.linear({{"output.dense", hidden}}, inner, biased(Shard::kInput));
    encoder.blocks.push_back({norm, self_attention(layer, attention)});
    encoder.blocks.push_back(
        {layer.layer_norm("attention.output.LayerNorm", hidden, epsilon), mlp(up, activation, down)});
    norm = layer.layer_norm("output.LayerNorm", hidden, epsilon);
  }
  encoder.final_norm = norm;
  // As older checkpoints have them.
  body.ignore("embeddings.position_ids");
  body.also_named("LayerNorm.weight", "LayerNorm.gamma");
  body.also_named("LayerNorm.bias", "LayerNorm.beta");
  return encoder;
}

// sentence-transformers names the function in one of two places. Without one, scores are logits.
bool wants_sigmoid(const Config& config) {
  const std::optional<Config> section = config.section("sentence_transformers");
  const bool newer = section && section->has("activation_fn");
  const Config& holder = newer ? *section : config;
  const std::string_view key = newer ? "activation_fn" : "sbert_ce_default_activation_function";
  const auto name = holder.get<std::string>(key, ".Identity");
  if (!name.ends_with(".Identity") && !name.ends_with(".Sigmoid"))
    holder.refuse(key, "must be Identity or Sigmoid");
  return name.ends_with(".Sigmoid");
}

}  // namespace

// Embeddings are pooled from the last layer, without the pooler that pre-training left.
Decoder build_bert(const Config& config, const Loader& root) {
  root.ignore("pooler.dense.weight");
  root.ignore("pooler.dense.bias");
  return build_encoder(config, root.body("bert"));
}

Decoder build_bert_classifier(const Config& config, const Loader& root) {
  const Loader body = root.body("bert");
  const Extent hidden = read_hidden(config);
  const std::optional<Config> names = config.section("id2label");
  const Extent labels = read_extent(
      config, "num_labels", names ? std::max<int32_t>(1, static_cast<int32_t>(names->keys().size())) : 2);
  Decoder encoder = build_encoder(config, body);
  encoder.pooler = body.linear({{"pooler.dense", hidden}}, hidden, biased(Shard::kReplicated, Role::kWide));
  encoder.head = root.linear({{"classifier", labels}}, hidden, biased(Shard::kReplicated, Role::kWide));
  encoder.sigmoid_scores = wants_sigmoid(config);
  return encoder;
}

}  // namespace katydid
