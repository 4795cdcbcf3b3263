#include "models/drafts/draft_head.h"

#include "base/error.h"

namespace katydid {
namespace {

class PredictionDraft final : public DraftHead {
 public:
  explicit PredictionDraft(const Decoder& model) {
    layer_ = &*model.prediction;
    head_ = model.head;
    selected_tokens_ = model.selected_tokens;
  }
};

}  // namespace

Hidden DraftHead::attend(Step& step, const Decoder& model, const HiddenStore& store) const {
  const int32_t rows = step.shape().token_rows;
  const int32_t hidden = model.hidden;
  const Hidden stream{.residual = step.take(rows, hidden), .pending = step.take(rows, hidden)};
  step.take_selection(selected_tokens_);
  const Step::Scratch scratch(step);
  const Tensor joined = step.take(rows, 2 * hidden);
  const Tensor normalised = step.take(rows, hidden);
  const auto join = [&](const Norm& norm, int32_t first_column) {
    add_norm(step, {.residual = stream.residual}, norm, normalised);
    step.run(CopyRows{.input = normalised, .out = joined, .first_column = first_column});
  };
  embed(step, *model.embedding, {.out = stream.residual, .scale = model.embedding_scale});
  join(layer_->embedding_norm, 0);
  step.run(CopyRows{.input = store.all, .out = stream.residual, .order = RowOrder::kGather});
  join(layer_->hidden_norm, hidden);

  const Block& attention = layer_->blocks.front();
  Tensor input = joined;
  if (layer_->join.weight != nullptr) {
    project(step, layer_->join, joined, stream.residual);
    input = add_norm(step, {.residual = stream.residual}, attention.norm,
                     step.take(rows, hidden, attention.sublayer->input_type(step)));
  }
  attention.sublayer->forward(step, input, stream.pending);
  return stream;
}

Tensor DraftHead::follow(Step& step, const Decoder& model, const HiddenStore& store) const {
  Tensor states = store.all;
  states.rows = step.shape().token_rows;
  Tensor logits;
  if (tapped_blocks_.empty()) {
    logits = model.forward(step, {.taps_output = true, .tapped = states});
  } else {
    const Tensor tapped = step.take(states.rows, fusion_.weight->columns());
    logits = model.forward(step, {.tapped_blocks = tapped_blocks_, .tapped = tapped});
    project(step, fusion_, tapped, states);
  }
  attend(step, model, store);
  // Not sooner, as these may take the places of those that the step went on from.
  step.run(CopyRows{.input = states, .out = store.kept, .order = RowOrder::kScatter});
  return logits;
}

Tensor DraftHead::draft(Step& step, const Decoder& model, const HiddenStore& store) const {
  const StepShape& shape = step.shape();
  const Hidden stream = attend(step, model, store);
  const Block& block = layer_->blocks.back();
  const Tensor input = step.take(shape.token_rows, model.hidden, block.sublayer->input_type(step));
  block.sublayer->forward(step, add_norm(step, stream, block.norm, input), stream.pending);
  const Tensor normalised =
      add_norm(step, stream, layer_->final_norm, step.take(shape.token_rows, model.hidden));
  step.run(CopyRows{.input = tapped_blocks_.empty() ? normalised : stream.residual,
                    .out = store.kept,
                    .order = RowOrder::kScatter});

  const Tensor gathered = step.take(shape.logit_rows, model.hidden);
  step.run(GatherLogitRows{.input = normalised, .out = gathered});
  return project_to_logits(step, head_, gathered);
}

double relative_cost(int64_t layer_weights, const Matrix& head, const Decoder& model,
                     const ModelFacts& facts) {
  const auto weights = [](const Matrix& matrix) {
    const Source& source = matrix.sources.front();
    return static_cast<double>(source.rows.size) / source.ranks * matrix.columns();
  };
  return (static_cast<double>(layer_weights) + weights(head)) /
         (static_cast<double>(facts.active_weights) + weights(*model.head.weight));
}

std::unique_ptr<DraftNetwork> make_prediction_draft(const Parameters& parameters, const Decoder& model,
                                                    ModelFacts& facts) {
  if (!model.prediction) {
    fail(
        "--speculative-algorithm NEXTN needs a multi-token prediction layer, and {} describes none; NGRAM "
        "works with any model",
        parameters.config_source);
  }
  const int64_t weights = parameters.active_weights(facts.experts_per_token,
                                                    [](const Matrix& matrix) { return matrix.predicts; });
  facts.draft = {.relative_cost = relative_cost(weights, *model.head.weight, model, facts),
                 .carried_size = model.hidden};
  return std::make_unique<PredictionDraft>(model);
}

}  // namespace katydid
