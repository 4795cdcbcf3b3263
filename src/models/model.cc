#include "models/model.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "models/adapters/adapter_slots.h"
#include "models/declaration.h"
#include "models/layouts.h"
#include "models/matching.h"

namespace katydid {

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
             const DraftSource* draft, const Placement& placement) {
  Declaration declared;
  try {
    declared = declare_model(config, quantization, pooling, draft, placement);
  } catch (const LayoutError& error) {
    fail("{} does not suit this model: {}. {}", flags_of(placement.layout), error.what(),
         LayoutSearch{config, quantization, pooling, draft}.advice(placement.layout.ranks));
  }
  facts_ = std::move(declared.facts);
  parameters_ = std::move(declared.parameters);
  decoder_ = std::move(declared.decoder);
  draft_ = std::move(declared.draft);
}

Model::~Model() = default;

void Model::make_room_for_adapters(const AdapterRoom& room) {
  KATYDID_CHECK(!adapter_slots_ && loaded_context_ == 0);
  std::vector<const Matrix*> adaptable;
  for (const Block& block : decoder_->blocks)
    std::ranges::copy(block.sublayer->adaptable(), std::back_inserter(adaptable));
  adapter_slots_ = std::make_shared<AdapterSlots>(room, *parameters_, adaptable);
  facts_.adapter_slots = room.slots;
}

size_t Model::weight_bytes(int32_t context) const {
  return parameters_->bytes(context) + (draft_ ? draft_->parameters().bytes(context) : 0) +
         (adapter_slots_ ? adapter_slots_->bytes() : 0);
}

size_t Model::activation_bytes(const Capacity& capacity, Backend& backend) const {
  const bool float8_input =
      (parameters_->awaits_float8() || (draft_ && draft_->parameters().awaits_float8())) &&
      takes_float8_input(backend);
  const HiddenRows rows(capacity);
  size_t peak_bytes = 0;
  for (int32_t program = 0; program <= (draft_ ? kDraftProgram : 0); ++program) {
    Step dry_run({capacity.tokens, capacity.logit_rows, program, capacity.tokens}, backend, float8_input);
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
  step.place(facts_.placement);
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
  if (adapter_slots_) adapter_slots_->allocate(backend);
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
  KATYDID_CHECK(shape.group_rows <= largest_.token_rows);
  Step step(shape, backend_, arena_.get(), states_);
  return model_.forward(step, hidden_rows_, hidden_states_.get(), pages_);
}

}  // namespace katydid
