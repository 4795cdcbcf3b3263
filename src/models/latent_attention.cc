#include "models/latent_attention.h"

#include <array>
#include <bit>
#include <cmath>

#include "base/format.h"

namespace katydid {
namespace {

constexpr int32_t kChannelStep = 16;
constexpr int32_t kMaxHeads = 1024;
constexpr int32_t kMaxHeadChannels = 512;
constexpr int32_t kMaxQueryRank = 1 << 14;
constexpr int32_t kMaxTopK = 1 << 16;
constexpr double kIndexNormEpsilon = 1e-6;

Extent read_at_most(const Config& config, std::string_view key, int32_t fallback, int32_t most) {
  Extent extent = read_extent(config, key, fallback);
  if (extent.size > most) config.refuse(key, formatted("must be at most {}", most));
  return extent;
}

Extent read_channels(const Config& config, std::string_view key, int32_t fallback, int32_t most) {
  Extent extent = read_at_most(config, key, fallback, most);
  if (extent.size % kChannelStep != 0)
    config.refuse(key, formatted("must be a multiple of {}", kChannelStep));
  return extent;
}

Extent sum_of(const Extent& first, const Extent& second) {
  return {first.size + second.size, formatted("({} plus {})", first.origin, second.origin)};
}

RotaryPairs read_pairs(const Config& config, std::string_view key, bool neighbours) {
  return config.get<bool>(key, neighbours) ? RotaryPairs::kNeighbours : RotaryPairs::kHalves;
}

void read_indexer(const Config& config, const LatentDefaults& defaults, LatentSettings& settings) {
  if (!settings.query_rank) config.refuse("q_lora_rank", "must not be null where attention is sparse");
  settings.top_k = read_at_most(config, "index_topk", 2048, kMaxTopK).size;
  settings.index_heads = read_at_most(config, "index_n_heads", defaults.index_heads, kMaxIndexHeads);
  settings.index_size = read_at_most(config, "index_head_dim", 128, kMaxIndexSize);
  if (!std::has_single_bit(static_cast<uint32_t>(settings.index_size.size)) ||
      settings.index_size.size < settings.rotary_size.size) {
    config.refuse("index_head_dim", "must be a power of two, and no less than qk_rope_head_dim");
  }
  settings.index_queries = channels_of(config, settings.index_heads, settings.index_size);
  settings.index_pairs = read_pairs(config, "indexer_rope_interleave", defaults.index_rotates_neighbours);
}

}  // namespace

LatentSettings read_latent_settings(const Config& config, const Loader& root, const LatentDefaults& defaults,
                                    const Extent& hidden, int32_t positions, double epsilon) {
  if (config.get<bool>("attention_bias", false))
    config.refuse("attention_bias", "is not supported with latent attention");
  LatentSettings settings{.hidden = hidden,
                          .heads = read_at_most(config, "num_attention_heads", defaults.heads, kMaxHeads),
                          .rank = read_channels(config, "kv_lora_rank", 512, kMaxLatentRank),
                          .rotary_size = read_channels(config, "qk_rope_head_dim", 64, kMaxLatentRotarySize),
                          .pairs = read_pairs(config, "rope_interleave", true),
                          .epsilon = epsilon};
  if (root.float8_cache() && settings.rank.size != kMaxLatentRank)
    config.refuse("kv_lora_rank", formatted("must be {} for --kv-cache-dtype fp8_e4m3", kMaxLatentRank));
  if (!config.is_null("q_lora_rank"))
    settings.query_rank = read_channels(config, "q_lora_rank", defaults.query_rank, kMaxQueryRank);
  const Extent key_size = read_channels(config, "qk_nope_head_dim", defaults.key_size, kMaxHeadChannels);
  const Extent value_size = read_channels(config, "v_head_dim", defaults.value_size, kMaxHeadChannels);
  settings.queries = channels_of(config, settings.heads, sum_of(key_size, settings.rotary_size));
  settings.keys_and_values = channels_of(config, settings.heads, sum_of(key_size, value_size));
  settings.values = channels_of(config, settings.heads, value_size);
  if (defaults.index_heads > 0) read_indexer(config, defaults, settings);
  settings.rotary_table = root.rotary_table(read_rope(config, settings.rotary_size.size, positions));
  return settings;
}

LatentLayer::LatentLayer(const Loader& module, const LatentSettings& settings, bool indexed)
    : shape_{.heads = module.local_heads(settings.queries),
             .rank = settings.rank.size,
             .rotary_size = settings.rotary_size.size,
             .float8_cache = module.float8_cache(),
             .top_k = settings.top_k,
             .index_heads = settings.index_heads.size,
             .index_size = settings.index_size.size},
      pairs_(settings.pairs),
      rotary_table_(settings.rotary_table),
      scale_(static_cast<float>(rotary_table_->rope.softmax_gain / std::sqrt(settings.queries.unit))),
      state_(module.latent_state(shape_)) {
  const LinearPart latent{.name = "kv_a_proj_with_mqa",
                          .outputs = sum_of(settings.rank, settings.rotary_size),
                          .replicated = true};
  if (const std::optional<Extent>& query_rank = settings.query_rank) {
    first_ = module.linear({{"q_a_proj", *query_rank}, latent}, settings.hidden, {});
    query_norm_ = module.rms_norm("q_a_layernorm", *query_rank, settings.epsilon);
    query_up_ = module.linear({{"q_b_proj", settings.queries}}, *query_rank, {.shard = Shard::kHeads}).weight;
    if (query_up_->reordered) fail("act-order (desc_act or actorder) is not supported for latent attention");
  } else {
    first_ = module.linear({{"q_proj", settings.queries}, latent}, settings.hidden, {.shard = Shard::kHeads});
  }
  latent_norm_ = module.rms_norm("kv_a_layernorm", settings.rank, settings.epsilon);
  const LinearPart expansion{"kv_b_proj", settings.keys_and_values};
  const int32_t key_size = settings.keys_and_values.unit - settings.values.unit;
  key_up_ = module.head_experts(expansion, settings.rank, {.rows = {0, key_size}, .transposed = true});
  value_up_ = module.head_experts(expansion, settings.rank, {.rows = {key_size, settings.values.unit}});
  out_ = module.linear({{"o_proj", settings.hidden}}, settings.values, {.shard = Shard::kHeadInput});
  if (!indexed || !settings.query_rank) return;

  // Every rank holds the whole indexer, so that all select the same tokens.
  const Loader indexer = module.at("indexer");
  const Projection key_and_weights =
      indexer.linear({{"wk", settings.index_size}, {"weights_proj", settings.index_heads}}, settings.hidden,
                     {.role = Role::kWide});
  const Projection query =
      indexer.linear({{"wq_b", settings.index_queries}}, *settings.query_rank, {.same_type_as = query_up_});
  if (query.weight->reordered) fail("act-order (desc_act or actorder) is not supported for an indexer");
  indexer_ = IndexerParts{.key_and_weights = key_and_weights.weight,
                          .query = query.weight,
                          .key_norm = indexer.layer_norm("k_norm", settings.index_size, kIndexNormEpsilon),
                          .pairs = settings.index_pairs,
                          .state = module.index_state(shape_)};
}

DType LatentLayer::own_input_type(const Step& step) const {
  return indexer_ ? step.activation_type() : step.input_type(*first_.weight);
}

void LatentLayer::forward_own(Step& step, const Tensor& input, const Tensor& out) const {
  const Tensor projected = step.take(input.rows, projected_columns());
  project(step, first_, input, projected);
  attend(step, input, projected, out);
}

void LatentLayer::attend(Step& step, const Tensor& input, const Tensor& projected, const Tensor& out) const {
  // Scratch is measured before the weights are packed, from their outlines.
  std::array<Weight, 5> outlines;
  size_t outlined = 0;
  const auto weight_of = [&](const Matrix* matrix) -> const Weight* {
    if (matrix == nullptr) return nullptr;
    return matrix->packed ? matrix->packed.get() : &(outlines.at(outlined++) = step.outline(*matrix));
  };
  LatentAttention op{.projected = projected,
                     .shape = shape_,
                     .query_gain = address_of(query_norm_.gain),
                     .query_up = weight_of(query_up_),
                     .latent_gain = address_of(latent_norm_.gain),
                     .norm_epsilon = latent_norm_.epsilon,
                     .key_up = weight_of(key_up_),
                     .value_up = weight_of(value_up_),
                     .rotary_table = address_of(rotary_table_),
                     .pairs = pairs_,
                     .scale = scale_,
                     .cache = step.state(state_),
                     .selection = step.selection(),
                     .out = step.take(input.rows, out_.weight->columns(), step.input_type(*out_.weight))};
  if (indexer_) {
    op.indexer = {.input = input,
                  .key_and_weights = weight_of(indexer_->key_and_weights),
                  .query = weight_of(indexer_->query),
                  .key_gain = address_of(indexer_->key_norm.gain),
                  .key_bias = address_of(indexer_->key_norm.bias),
                  .norm_epsilon = indexer_->key_norm.epsilon,
                  .pairs = indexer_->pairs,
                  .cache = step.state(indexer_->state)};
  }
  op.scratch = step.take_scratch(op);
  step.run(op);
  project(step, out_, op.out, out);
}

}  // namespace katydid
