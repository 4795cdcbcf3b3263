#include "models/layers.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

class SelfAttention final : public StatefulSublayer {
 public:
  SelfAttention(const Loader& loader, const SelfAttentionParts& parts)
      : parts_(parts),
        shape_{loader.local_heads(parts.heads.query), loader.local_heads(parts.heads.key_value),
               parts.heads.size.size, loader.float8_cache()},
        scale_(parts.scale.value_or(1 / std::sqrt(static_cast<float>(shape_.head_size)))),
        state_(loader.attention_state(shape_, parts.window)),
        cache_scales_(loader.cache_scales()) {
    if (shape_.float8_cache && shape_.head_size % 16 != 0) {
      fail("--kv-cache-dtype fp8_e4m3 needs heads of a multiple of 16 channels, not {}",
           parts.heads.size.origin);
    }
  }

  std::vector<const Matrix*> adaptable() const override {
    return {parts_.qkv.weight, parts_.gates.weight, parts_.out.weight};
  }

 private:
  DType own_input_type(const Step& step) const override { return step.input_type(*parts_.qkv.weight); }

  void forward_own(Step& step, const Tensor& input, const Tensor& out) const override {
    const Tensor qkv = step.take(input.rows, parts_.qkv.weight->outputs());
    project(step, parts_.qkv, input, qkv);
    const int32_t width = shape_.query_heads * shape_.head_size;
    const bool gated = parts_.gates.weight != nullptr;
    const Tensor gates = gated ? step.take(input.rows, width) : Tensor{};
    if (gated) project(step, parts_.gates, input, gates);
    const Tensor attended =
        step.take(input.rows, width, gated ? step.activation_type() : step.input_type(*parts_.out.weight));
    step.run(
        Attention{.qkv = qkv,
                  .shape = shape_,
                  .query_gain = address_of(parts_.query_norm.gain),
                  .key_gain = address_of(parts_.key_norm.gain),
                  .norm_epsilon = parts_.query_norm.epsilon,
                  .rotary_table = address_of(parts_.rotary_table),
                  .rotary_size = parts_.rotary_table != nullptr ? parts_.rotary_table->rope.rotary_size() : 0,
                  .scale = scale_,
                  .window = parts_.window,
                  .cache = step.state(state_),
                  .out = attended,
                  .bidirectional = parts_.bidirectional,
                  .sinks = address_of(parts_.sinks),
                  .key_scale = cache_scales_->key,
                  .value_scale = cache_scales_->value,
                  .gates = gates});
    project(step, parts_.out, attended, out);
  }

  SelfAttentionParts parts_;
  AttentionShape shape_;
  float scale_;
  int32_t state_;
  const CacheScales* cache_scales_;
};

class Mlp final : public Sublayer {
 public:
  Mlp(const Projection& up, Activation activation, const Projection& down)
      : up_(up), activation_(activation), down_(down) {}

  DType input_type(const Step& step) const override { return step.input_type(*up_.weight); }

  bool takes_any_rows() const override { return true; }

  std::vector<const Matrix*> adaptable() const override { return {up_.weight, down_.weight}; }

  void forward(Step& step, const Tensor& input, const Tensor& out) const override {
    const bool can_write_float8 = up_.weight->gated && input_type(step) == DType::kFloat8;
    const Tensor activated =
        step.take(input.rows, up_.weight->outputs(),
                  can_write_float8 ? step.input_type(*down_.weight) : step.activation_type());
    project(step, up_, input, activated, activation_);
    project(step, down_, activated, out);
  }

 private:
  Projection up_;
  Activation activation_;
  Projection down_;
};

void multiply(Step& step, const Projection& projection, Tensor input, const Tensor& out,
              Activation activation) {
  const Step::Scratch scratch(step);
  // An input is FP8 only where the checkpoint has overruled the config, and then there is no order.
  if (projection.weight->reordered && input.type != DType::kFloat8) {
    const Tensor reordered = step.take(input.rows, input.columns);
    step.run(CopyRows{.input = input,
                      .out = reordered,
                      .columns = static_cast<const int32_t*>(projection.weight->column_order.get())});
    input = reordered;
  }
  if (input.type != DType::kFloat8 && step.outline(*projection.weight).float8_input) {
    const Tensor quantized = step.take(input.rows, input.columns, DType::kFloat8);
    step.run(Quantize{.input = input, .out = quantized});
    input = quantized;
  }
  step.run(Linear{.input = input,
                  .weight = projection.weight->packed.get(),
                  .bias = address_of(projection.bias),
                  .activation = activation,
                  .out = out});
}

}  // namespace

DType StatefulSublayer::input_type(const Step& step) const {
  return step.among_attention_groups() ? step.activation_type() : own_input_type(step);
}

void StatefulSublayer::forward(Step& step, const Tensor& input, const Tensor& out) const {
  if (!step.among_attention_groups()) return forward_own(step, input, out);
  const Tensor own_input = step.take(step.attended_rows(), input.columns);
  const Tensor own_out = step.take(step.attended_rows(), out.columns);
  if (own_input.rows > 0) {
    step.run(CopyRows{.input = input, .out = own_input, .order = RowOrder::kToGroup});
    step.narrow_to(RowSet::kGroup);
    forward_own(step, own_input, own_out);
    step.narrow_to(RowSet::kTokens);
  }
  step.run(CopyRows{.input = own_out, .out = out, .order = RowOrder::kFromGroup});
}

Tensor add_norm(Step& step, const Hidden& hidden, const Norm& norm, const Tensor& out) {
  step.run(AddNorm{.pending = hidden.pending,
                   .residual = hidden.residual,
                   .kind = norm.kind,
                   .gain = address_of(norm.gain),
                   .bias = address_of(norm.bias),
                   .epsilon = norm.epsilon,
                   .out = out,
                   .pending_gain = address_of(hidden.pending_gain),
                   .partial = step.among_ranks() && hidden.pending.columns > 0});
  return out;
}

void project(Step& step, const Projection& projection, Tensor input, const Tensor& out,
             Activation activation) {
  if (projection.weight->low_rank == nullptr) return multiply(step, projection, input, out, activation);
  const Step::Scratch scratch(step);
  AddLowRank op = *projection.weight->low_rank;
  op.input = input;
  op.sums = op.gated ? step.take(input.rows, op.sums.columns, out.type) : out;
  op.row_set = step.row_set();
  op.activation = activation;
  op.out = out;
  op.scratch = step.take_scratch(op);
  multiply(step, projection, input, op.sums, Activation::kNone);
  step.run(op);
}

void embed(Step& step, const Matrix& table, Embed op) {
  op.table = table.packed.get();
  op.first_token = table.sources.front().kept_rows.first;
  // Every rank holds these whole, and the sum must have them once.
  if (step.placement().rank != 0) op.position_table = op.type_table = nullptr;
  step.run(op);
  if (step.among_ranks()) step.run(AllReduce{op.out});
}

Tensor project_to_logits(Step& step, const Projection& head, const Tensor& input) {
  const Source& source = head.weight->sources.front();
  const Tensor logits = step.take(input.rows, source.rows.size, DType::kFloat32);
  if (source.ranks == 1) {
    project(step, head, input, logits);
    return logits;
  }
  const Step::Scratch scratch(step);
  const int32_t share = share_of(source.rows, source.shard, {0, source.ranks}).size;
  // The last rank takes a whole share's room too, so that all need the same memory.
  Tensor own = step.take(input.rows, share, DType::kFloat32);
  own.columns = head.weight->outputs();
  project(step, head, input, own);
  step.run(AllGather{.input = own,
                     .share = share,
                     .scratch = step.take(source.ranks * input.rows, share, DType::kFloat32),
                     .out = logits});
  return logits;
}

std::unique_ptr<Sublayer> self_attention(const Loader& loader, const SelfAttentionParts& parts) {
  return std::make_unique<SelfAttention>(loader, parts);
}

std::unique_ptr<Sublayer> mlp(const Projection& up, Activation activation, const Projection& down) {
  return std::make_unique<Mlp>(up, activation, down);
}

Tensor Decoder::forward(Step& step, const PassOutputs& outputs) const {
  const int32_t token_rows = step.shape().token_rows;
  const int32_t logit_rows = outputs.logits ? step.shape().logit_rows : 0;
  Hidden stream{.residual = step.take(token_rows, hidden)};
  Tensor branch = step.take(token_rows, hidden);
  const Hidden kept{step.take(logit_rows, hidden), step.take(logit_rows, hidden)};
  Tensor spare = post_norm ? step.take(token_rows, hidden) : Tensor{};
  step.take_selection(selected_tokens);
  embed(step, *embedding,
        {.position_table = position_embedding != nullptr ? position_embedding->packed.get() : nullptr,
         .out = stream.residual,
         .type_table = type_embedding != nullptr ? type_embedding->packed.get() : nullptr,
         .scale = embedding_scale});
  const auto tap = [&, taps = outputs.tapped_blocks](int64_t block) {
    const int64_t place = std::ranges::find(taps, block) - taps.begin();
    if (place == std::ssize(taps)) return;
    step.run(CopyRows{.input = stream.residual,
                      .out = outputs.tapped,
                      .first_column = static_cast<int32_t>(place) * hidden});
  };
  const bool taps_end =
      outputs.taps_output || std::ranges::count(outputs.tapped_blocks, std::ssize(blocks)) > 0;
  // Only the rows that give logits need go through the last MLP.
  const bool narrows = logit_rows < token_rows && !taps_end && !post_norm && pooling == Pooling::kLast &&
                       blocks.back().sublayer->takes_any_rows();
  for (const Block& block : blocks) {
    if (narrows && &block == &blocks.back()) {
      if (logit_rows == 0) break;
      step.run(GatherLogitRows{.input = stream.residual, .out = kept.residual});
      step.run(GatherLogitRows{.input = stream.pending, .out = kept.pending});
      stream = {kept.residual, kept.pending, stream.pending_gain};
      branch.rows = logit_rows;
      step.narrow_to(RowSet::kLogits);
    }
    const Step::Scratch scratch(step);
    const Tensor input =
        add_norm(step, stream, block.norm,
                 post_norm ? spare : step.take(branch.rows, hidden, block.sublayer->input_type(step)));
    tap(&block - blocks.data());
    if (post_norm) std::swap(stream.residual, spare);
    block.sublayer->forward(step, input, branch);
    stream.pending = branch;
    stream.pending_gain = block.output_gain;
  }
  step.narrow_to(RowSet::kTokens);
  if (logit_rows == 0 && !taps_end) return {};

  const Tensor normalised = outputs.taps_output ? outputs.tapped : step.take(token_rows, hidden);
  Tensor gathered = step.take(logit_rows, hidden);
  add_norm(step, stream, final_norm, narrows ? gathered : normalised);
  tap(std::ssize(blocks));
  if (logit_rows == 0) return {};
  if (!narrows) step.run(GatherLogitRows{.input = normalised, .out = gathered, .pooling = pooling});
  if (head.weight == nullptr) return gathered;
  if (pooler.weight != nullptr) {
    const Tensor pooled = step.take(logit_rows, hidden);
    project(step, pooler, gathered, pooled, Activation::kTanh);
    gathered = pooled;
  }
  return project_to_logits(step, head, gathered);
}

Decoder start_decoder(const Loader& root, const Loader& body, std::string_view embedding,
                      const Extent& vocabulary, const Extent& hidden, bool tied) {
  constexpr std::string_view kHead = "lm_head";
  const Matrix* table = body.embedding(embedding, vocabulary, hidden, Shard::kVocabulary, tied ? kHead : "");
  if (!root.generates()) {
    root.ignore("lm_head.weight");
    return {.vocabulary = vocabulary.size, .hidden = hidden.size, .embedding = table};
  }
  return {.vocabulary = vocabulary.size,
          .hidden = hidden.size,
          .embedding = table,
          .head = tied ? Projection{table}
                       : root.linear({{kHead, vocabulary}}, hidden,
                                     {.shard = Shard::kVocabulary, .role = Role::kHead})};
}

}  // namespace katydid
