#include "models/model.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "models/drafts/draft_network.h"
#include "models/families/families.h"
#include "models/matching.h"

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
    return parameters.active_weights(facts.vocabulary, facts.experts_per_token, counts);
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

}  // namespace

size_t ModelFacts::state_bytes_per_token() const {
  size_t total = 0;
  for (const LayerState& state : states) total += state.bytes_per_token;
  return total;
}

size_t ModelFacts::window_bytes_per_token() const {
  size_t total = 0;
  for (const LayerState& state : states)
    total += state.kind == StateKind::kSlidingWindow ? state.bytes_per_token : 0;
  return total;
}

size_t ModelFacts::recurrent_state_bytes(int32_t draft_tokens) const {
  if (!delta_shape) return 0;
  return std::ranges::count(states, StateKind::kRecurrent, &LayerState::kind) *
         delta_shape->state_bytes(draft_tokens);
}

Model::Model(const Config& config) : Model(config, read_quantization(config)) {}

Model::Model(const Config& config, const Quantization& quantization, const PoolingSettings& pooling,
             const DraftSource* draft, const Placement& placement)
    : parameters_(std::make_unique<Parameters>()) {
  const auto [family, headless] = find_family(config);
  facts_.placement = placement;
  facts_.pooling = pooling;
  if (headless || pooling.wanted) facts_.task = Task::kEmbed;
  const Config language_model = config.language_model();
  if (const auto layers = language_model.section("per_layer_config"); layers && !layers->keys().empty())
    language_model.refuse("per_layer_config", "is not supported");
  parameters_->quantization = quantization;
  parameters_->config_source = config.source();
  parameters_->with_prediction = draft != nullptr && draft->kind == Speculation::kNextN;
  decoder_ = std::make_unique<Decoder>(family.build(config, Loader(*parameters_, facts_)));
  if (quantization.float4() && std::ranges::none_of(parameters_->matrices, &Matrix::float4))
    config.refuse("quantization_config",
                  "asks for mxfp4 weights, which only the experts of gpt-oss can have");
  facts_.architecture = family.architecture;
  facts_.model_type = config.get<std::string>("model_type", std::string(family.model_type));
  facts_.hidden = decoder_->hidden;
  facts_.vocabulary = decoder_->vocabulary;
  count_active_weights(*parameters_, facts_);
  facts_.context_limit = decoder_->context_limit;
  facts_.context_is_fixed = decoder_->position_embedding != nullptr;
  facts_.bidirectional = decoder_->bidirectional;
  if (!facts_.bidirectional && !language_model.get<bool>("is_causal", true))
    language_model.refuse("is_causal", "must be true");
  if (facts_.bidirectional || facts_.task != Task::kGenerate) settle_pooling(facts_, *decoder_);
  if (draft != nullptr) draft_ = make_draft(*draft, *parameters_, *decoder_, facts_);
}

Model::~Model() = default;

size_t Model::weight_bytes(int32_t context) const {
  return parameters_->bytes(context) + (draft_ ? draft_->parameters().bytes(context) : 0);
}

size_t Model::activation_bytes(const Capacity& capacity, Backend& backend) const {
  const bool float8_input =
      (parameters_->awaits_float8() || (draft_ && draft_->parameters().awaits_float8())) &&
      takes_float8_input(backend);
  const HiddenRows rows(capacity);
  size_t peak_bytes = 0;
  for (int32_t program = 0; program <= (draft_ ? kDraftProgram : 0); ++program) {
    Step dry_run({capacity.tokens, capacity.logit_rows, program}, backend, float8_input);
    forward(dry_run, rows, nullptr, 0);
    peak_bytes = std::max(peak_bytes, dry_run.peak_bytes());
  }
  return peak_bytes + hidden_state_bytes(rows, 0, backend);
}

size_t Model::hidden_state_bytes(const HiddenRows& rows, int32_t pages, const Backend& backend) const {
  const size_t columns = facts_.draft ? facts_.draft->carried_size : 0;
  return (rows.first_kept() + rows.kept(pages)) * columns * size_of(backend.activation_type());
}

Tensor Model::forward(Step& step, const HiddenRows& rows, void* hidden_states, int32_t pages) const {
  if (!draft_) return decoder_->forward(step);
  const Tensor running{hidden_states, step.activation_type(), rows.first_kept(), facts_.draft->carried_size};
  HiddenStore store{running, running};
  store.all.rows += store.kept.rows = rows.kept(pages);
  if (hidden_states != nullptr) store.kept.data = running.as<std::byte>() + running.bytes();
  return step.shape().program == kDraftProgram ? draft_->draft(step, *decoder_, store)
                                               : draft_->follow(step, *decoder_, store);
}

void Model::load(Safetensors* tensors, Backend& backend, int32_t context, Safetensors* draft_tensors) {
  KATYDID_CHECK(context > 0);
  if (facts_.context_is_fixed && context > facts_.context_limit) {
    fail("a context length of {} is beyond the {} positions that this model has learned", context,
         facts_.context_limit);
  }
  if (draft_) {
    // First, since a draft is the likelier to be wrong and the quicker to load.
    draft_->read_tokens(draft_tensors, facts_);
    draft_->parameters().load(draft_tensors, backend, context);
  }
  parameters_->load(tensors, backend, context);
  loaded_context_ = context;
}

bool Model::computes_as(const Model& other, Backend& backend) const {
  const auto settings_of = [&](const Model& model) {
    std::vector<double> settings;
    Step dry_run({1, 1}, backend, false, &settings);
    model.decoder_->forward(dry_run);
    for (const RotaryTable& table : model.parameters_->rotary_tables) {
      settings.insert(settings.end(), table.rope.frequencies.begin(), table.rope.frequencies.end());
      settings.insert(settings.end(), table.rope.long_frequencies.begin(), table.rope.long_frequencies.end());
      note(settings, table.rope.magnitude, table.rope.short_context);
    }
    const ModelFacts& facts = model.facts_;
    note(settings, facts.task, facts.pooling.normalise, facts.pooling.lower_case, facts.sigmoid_scores);
    return settings;
  };
  return facts_.architecture == other.facts_.architecture && settings_of(*this) == settings_of(other);
}

std::function<void()> Model::prepare_reload(Safetensors& tensors, Backend& backend) {
  KATYDID_CHECK(loaded_context_ > 0);
  auto matches = std::make_shared<std::optional<Matches>>(match_tensors(*parameters_, tensors));
  parameters_->check_same_formats(**matches);
  return [this, matches, &backend] { parameters_->fill(*matches, backend); };
}

ModelRunner::ModelRunner(const Model& model, Backend& backend, const Capacity& capacity,
                         const CacheSizes& sizes)
    : model_(model),
      backend_(backend),
      largest_{capacity.tokens, capacity.logit_rows},
      hidden_rows_(capacity),
      pages_(sizes.pages),
      arena_(backend.allocate(model.activation_bytes(capacity, backend) -
                              model.hidden_state_bytes(hidden_rows_, 0, backend))) {
  if (const size_t bytes = model.hidden_state_bytes(hidden_rows_, pages_, backend); bytes > 0)
    hidden_states_ = backend.allocate(bytes);
  KATYDID_CHECK(capacity.context <= model.loaded_context_);
  for (const LayerState& state : model.facts().states) {
    if (state.kind == StateKind::kRecurrent) {
      KATYDID_CHECK(sizes.recurrent_states > 0);
      const size_t bytes = model.facts().delta_shape->state_bytes(capacity.draft_tokens);
      states_.push_back(backend.allocate(bytes * sizes.recurrent_states));
      continue;
    }
    const bool own_pages = capacity.window_pages && state.kind == StateKind::kSlidingWindow;
    const int32_t pages = own_pages ? sizes.window_pages : sizes.pages;
    states_.push_back(backend.allocate(state.bytes_per_token * pages * capacity.page_size));
  }
}

void ModelRunner::forward(const StepShape& shape) const {
  const Tensor logits = forward_to_logits(shape);
  if (!logits.present()) return;
  if (model_.facts().task == Task::kGenerate) {
    backend_.run(Sample{logits});
  } else {
    backend_.run(Deliver{logits});
  }
}

Tensor ModelRunner::forward_to_logits(const StepShape& shape) const {
  KATYDID_CHECK(shape.token_rows <= largest_.token_rows && shape.logit_rows <= largest_.logit_rows);
  Step step(shape, backend_, arena_.get(), states_);
  return model_.forward(step, hidden_rows_, hidden_states_.get(), pages_);
}

}  // namespace katydid
