#include "models/declaration.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "models/cuts.h"
#include "models/families/families.h"

namespace katydid {
namespace {

struct Family {
  std::string_view architecture;
  std::string_view model_type;  // for a config that lists no architectures
  Decoder (*build)(const Config&, const Loader&);
};

constexpr Family kFamilies[] = {
    {"BertModel", "bert", build_bert},
    {"BertForSequenceClassification", "bert", build_bert_classifier},
    {"DeepseekV2ForCausalLM", "deepseek_v2", build_deepseek_v2},
    {"DeepseekV3ForCausalLM", "deepseek_v3", build_deepseek_v3},
    {"DeepseekV32ForCausalLM", "deepseek_v32", build_deepseek_v32},
    {"Gemma3ForCausalLM", "gemma3_text", build_gemma3},
    {"Gemma3ForConditionalGeneration", "gemma3", build_gemma3},
    {"GlmMoeDsaForCausalLM", "glm_moe_dsa", build_glm_moe_dsa},
    {"GPT2LMHeadModel", "gpt2", build_gpt2},
    {"GptOssForCausalLM", "gpt_oss", build_gpt_oss},
    {"LlamaForCausalLM", "llama", build_llama},
    {"MistralForCausalLM", "mistral", build_mistral},
    {"MixtralForCausalLM", "mixtral", build_mixtral},
    {"Phi3ForCausalLM", "phi3", build_phi3},
    {"Qwen2ForCausalLM", "qwen2", build_qwen2},
    {"Qwen2MoeForCausalLM", "qwen2_moe", build_qwen2_moe},
    {"Qwen3ForCausalLM", "qwen3", build_qwen3},
    {"Qwen3MoeForCausalLM", "qwen3_moe", build_qwen3_moe},
    {"Qwen3NextForCausalLM", "qwen3_next", build_qwen3_next},
    {"Qwen3_5ForCausalLM", "qwen3_5_text", build_qwen3_5},
    {"Qwen3_5ForConditionalGeneration", "qwen3_5", build_qwen3_5},
    {"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", build_qwen3_5_moe},
    {"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", build_qwen3_5_moe},
};

// Whether `name` is a language model's class without its head, as Qwen3Model is Qwen3ForCausalLM's.
bool is_headless(std::string_view name, const Family& family) {
  return family.architecture.ends_with("ForCausalLM") &&
         name == formatted("{}Model", family.architecture.substr(0, family.architecture.rfind("For")));
}

// The family, and whether the checkpoint is without the family's head.
std::pair<const Family&, bool> find_family(const Config& config) {
  std::vector<std::string> names = config.get<std::vector<std::string>>("architectures", {});
  const bool by_type = names.empty() && config.has("model_type");
  if (by_type) names.push_back(config.get<std::string>("model_type"));
  for (const std::string& name : names) {
    for (const Family& family : kFamilies) {
      if (name == (by_type ? family.model_type : family.architecture)) return {family, false};
      if (is_headless(name, family)) return {family, true};
    }
  }
  if (names.empty()) config.refuse("architectures", "is missing");
  std::string supported;
  for (const Family& family : kFamilies)
    supported += formatted("{}{}", supported.empty() ? "" : ", ", family.architecture);
  config.refuse(by_type ? "model_type" : "architectures",
                formatted("names {}, which is not supported; these are: {}", names.front(), supported));
}

void settle_pooling(ModelFacts& facts, Decoder& decoder) {
  const bool scores = decoder.pooler.weight != nullptr;
  const Pooling usual = decoder.bidirectional ? Pooling::kFirst : Pooling::kLast;
  decoder.pooling = scores ? usual : facts.pooling.pooling.value_or(usual);
  if (!decoder.bidirectional && decoder.pooling != usual) {
    fail("modules.json asks for a pooling other than the last token, which is all that {} supports",
         facts.architecture);
  }
  facts.task = scores ? Task::kScore : Task::kEmbed;
  facts.pooling.pooling = decoder.pooling;
  facts.pooling.normalise = facts.pooling.normalise && !scores;
  facts.pooled_size = scores ? decoder.head.weight->outputs() : decoder.hidden;
  facts.token_types = decoder.type_embedding != nullptr ? decoder.type_embedding->rows() : 0;
  facts.sigmoid_scores = decoder.sigmoid_scores;
}

void count_active_weights(const Parameters& parameters, ModelFacts& facts) {
  const auto count = [&](bool (*counts)(const Matrix&)) {
    return parameters.active_weights(facts.experts_per_token, counts);
  };
  facts.active_weights = count([](const Matrix& matrix) { return !matrix.predicts; });
  facts.active_float8_weights = count([](const Matrix& matrix) { return !matrix.predicts && matrix.float8; });
}

std::unique_ptr<DraftNetwork> make_draft(const DraftSource& source, const Parameters& parameters,
                                         const Decoder& model, ModelFacts& facts) {
  if (source.kind == Speculation::kNone) return nullptr;
  if (facts.task != Task::kGenerate) fail("--speculative-algorithm needs a model that generates");
  if (source.kind == Speculation::kNgram) return nullptr;
  if (source.kind == Speculation::kNextN) return make_prediction_draft(parameters, model, facts);
  if (source.kind == Speculation::kEagle3) return make_eagle3_draft(source, model, facts);
  return make_standalone_draft(source, find_family(*source.config).first.build, model, facts);
}

void check_groups(const Layout& layout) {
  KATYDID_CHECK(layout.ranks >= 1 && layout.expert_groups >= 1 && layout.attention_groups >= 1);
  if (layout.ranks % layout.expert_groups != 0) refuse_layout("--ep-size must divide --tp-size");
  if (layout.ranks % layout.attention_groups != 0) refuse_layout("--dp-size must divide --tp-size");
}

}  // namespace

Declaration declare_model(const Config& config, const Quantization& quantization,
                          const PoolingSettings& pooling, const DraftSource* draft,
                          const Placement& placement) {
  const auto [family, headless] = find_family(config);
  check_groups(placement.layout);
  KATYDID_CHECK(placement.rank >= 0 && placement.rank < placement.layout.ranks);
  Declaration model{.facts = {.placement = placement, .pooling = pooling},
                    .parameters = std::make_unique<Parameters>()};
  ModelFacts& facts = model.facts;
  Parameters& parameters = *model.parameters;
  if (headless || pooling.wanted) facts.task = Task::kEmbed;
  const Config language_model = config.language_model();
  if (const auto layers = language_model.section("per_layer_config"); layers && !layers->keys().empty())
    language_model.refuse("per_layer_config", "is not supported");
  parameters.quantization = quantization;
  parameters.config_source = config.source();
  parameters.with_prediction = draft != nullptr && draft->kind == Speculation::kNextN;
  model.decoder = std::make_unique<Decoder>(family.build(config, Loader(parameters, facts)));
  Decoder& decoder = *model.decoder;
  if (quantization.float4() && std::ranges::none_of(parameters.matrices, &Matrix::float4))
    config.refuse("quantization_config",
                  "asks for mxfp4 weights, which only the experts of gpt-oss can have");
  if (placement.layout.expert_groups > 1 && facts.experts_per_token == 0) refuse_layout("it has no experts");
  if (placement.layout.ranks > 1) check_summed_width(decoder.hidden);
  facts.architecture = family.architecture;
  facts.model_type = config.get<std::string>("model_type", std::string(family.model_type));
  facts.hidden = decoder.hidden;
  facts.vocabulary = decoder.vocabulary;
  count_active_weights(parameters, facts);
  facts.context_limit = decoder.context_limit;
  facts.context_is_fixed = decoder.position_embedding != nullptr;
  facts.bidirectional = decoder.bidirectional;
  if (!facts.bidirectional && !language_model.get<bool>("is_causal", true))
    language_model.refuse("is_causal", "must be true");
  if (facts.bidirectional || facts.task != Task::kGenerate) settle_pooling(facts, decoder);
  if (draft != nullptr) model.draft = make_draft(*draft, parameters, decoder, facts);
  return model;
}

}  // namespace katydid
