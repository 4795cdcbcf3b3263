#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "checkpoint/safetensors.h"
#include "models/drafts/draft_head.h"
#include "models/families/llama_style.h"

namespace katydid {
namespace {

constexpr LlamaDefaults kDefaults{.intermediate = 11008, .positions = 2048};

void check_kind(const Config& config) {
  const std::vector<std::string> names = config.get<std::vector<std::string>>("architectures", {});
  const auto is_known = [](std::string_view name) {
    return name == "LlamaForCausalLMEagle3" || name == "Eagle3LlamaForCausalLM" || name == "LlamaForCausalLM";
  };
  if (std::ranges::none_of(names, is_known))
    config.refuse("architectures", "must name LlamaForCausalLMEagle3 for --speculative-algorithm EAGLE3");
  if (config.size("num_hidden_layers", 1) != 1)
    config.refuse("num_hidden_layers", "must be 1 in an EAGLE3 head");
  if (config.get<bool>("norm_before_residual", false)) config.refuse("norm_before_residual", "must be false");
  const std::optional<Config> eagle = config.section("eagle_config");
  for (const char* key :
       {"use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"}) {
    if (eagle && !eagle->get<bool>(key, true)) eagle->refuse(key, "must be true");
  }
}

void check_fit(const Config& config, const Decoder& model) {
  for (const auto& [key, size] : {std::pair{"hidden_size", model.hidden},
                                  {"target_hidden_size", model.hidden},
                                  {"vocab_size", model.vocabulary}}) {
    if (config.size(key, size) == size) continue;
    config.refuse(key, formatted("is {}, but the model's is {}: this EAGLE3 head was trained for another",
                                 config.size(key), size));
  }
}

// A config names the layers whose output it takes, and each layer has two blocks.
std::vector<int32_t> read_tapped_blocks(const Config& config, int32_t layers) {
  constexpr std::string_view kKey = "eagle_aux_hidden_state_layer_ids";
  const Config section = config.section("eagle_config").value_or(config);
  std::vector<int32_t> blocks = section.get<std::vector<int32_t>>(kKey, {1, layers / 2 - 1, layers - 4});
  if (blocks.empty() || blocks.front() < 0 || blocks.back() >= layers ||
      std::ranges::adjacent_find(blocks, std::ranges::greater_equal()) != blocks.end()) {
    section.refuse(kKey, formatted("must list some of the model's {} layers, in rising order", layers));
  }
  for (int32_t& block : blocks) block = 2 * (block + 1);
  return blocks;
}

class Eagle3Draft final : public DraftHead {
 public:
  Eagle3Draft(const DraftSource& source, const Decoder& model, ModelFacts& facts) {
    const Config& config = *source.config;
    check_kind(config);
    check_fit(config, model);
    parameters().config_source = config.source();
    parameters().quantization = source.quantization;
    const Loader root(parameters(), facts);
    const Loader body = root.body("model");
    // Its embedding, if it has one, is a copy of the model's.
    for (const char* name : {"embed_tokens.weight", "t2d", "rotary_emb.inv_freq"}) root.ignore(name);
    root.also_named("midlayer", "layers.0");

    const LlamaSettings settings(config, {.defaults = kDefaults});
    tapped_blocks_ = read_tapped_blocks(config, static_cast<int32_t>(model.blocks.size()) / 2);
    const Extent tapped{static_cast<int32_t>(tapped_blocks_.size()) * model.hidden,
                        formatted("{} hidden states of the model", tapped_blocks_.size())};
    fusion_ = body.linear({{"fc", settings.hidden}}, tapped, {.role = Role::kRouter});
    declare_layer(config, settings, body);

    head_ = model.head;
    if (config.has("draft_vocab_size")) {
      const Extent vocabulary = read_extent(config, "draft_vocab_size", 0);
      if (vocabulary.size > model.vocabulary) config.refuse("draft_vocab_size", "must be at most vocab_size");
      head_ = root.linear({{"lm_head", vocabulary}}, settings.hidden,
                          {.shard = Shard::kVocabulary, .role = Role::kHead});
    } else {
      root.ignore("lm_head.weight");
    }
    const int64_t weights = parameters().active_weights(0);
    facts.draft = {.relative_cost = relative_cost(weights, *head_.weight, model, facts),
                   .carried_size = model.hidden};
  }

  // The tensor d2t has what to add to each of its ids to get the model's.
  void read_tokens(Safetensors* tensors, ModelFacts& facts) const override {
    std::vector<int32_t> tokens(head_.weight->sources.front().rows.size);
    std::iota(tokens.begin(), tokens.end(), 0);
    const bool whole = std::ssize(tokens) == facts.vocabulary;
    bool moved = false;
    if (tensors != nullptr && (!whole || tensors->contains("d2t"))) {
      const StoredTensor& offsets = tensors->read("d2t");
      offsets.expect_shape({std::ssize(tokens)});
      if (offsets.dtype != "I64") fail("{}: d2t must be I64, and not {}", offsets.file, offsets.dtype);
      for (int32_t& token : tokens) {
        int64_t offset = 0;
        std::memcpy(&offset, offsets.data + token * sizeof offset, sizeof offset);
        if (offset < -token || offset >= facts.vocabulary - token)
          fail("{}: d2t takes the draft's token {} out of the model's vocabulary", offsets.file, token);
        token += static_cast<int32_t>(offset);
        moved = moved || offset != 0;
      }
    }
    if (moved || !whole) facts.draft->tokens = std::move(tokens);
  }

 private:
  void declare_layer(const Config& config, const LlamaSettings& settings, const Loader& body) {
    const Loader layer = body.at("midlayer");
    const Loader module = layer.at("self_attn");
    const Heads heads = read_heads(config, kDefaults);
    const bool bias = config.get<bool>("attention_bias", false);
    const Extent joined{2 * settings.hidden.size, "twice " + settings.hidden.origin};
    const SelfAttentionParts parts{
        .heads = heads,
        .qkv =
            module.linear({{"q_proj", heads.query}, {"k_proj", heads.key_value}, {"v_proj", heads.key_value}},
                          joined, {.shard = Shard::kHeads, .bias = bias}),
        .out = module.linear({{"o_proj", settings.hidden}}, heads.query,
                             {.shard = Shard::kHeadInput, .bias = bias}),
        .rotary_table = body.rotary_table(read_rope(config, heads, kDefaults))};
    own_layer_.embedding_norm = settings.norm(layer, "input_layernorm");
    own_layer_.hidden_norm = settings.norm(layer, "hidden_norm");
    own_layer_.blocks.push_back({{}, self_attention(module, parts)});
    own_layer_.blocks.push_back(
        {settings.norm(layer, "post_attention_layernorm"), settings.feed_forward(layer, 0)});
    own_layer_.final_norm = settings.norm(body, "norm");
    layer_ = &own_layer_;
  }

  PredictionLayer own_layer_;
};

}  // namespace

std::unique_ptr<DraftNetwork> make_eagle3_draft(const DraftSource& source, const Decoder& model,
                                                ModelFacts& facts) {
  return std::make_unique<Eagle3Draft>(source, model, facts);
}

}  // namespace katydid
