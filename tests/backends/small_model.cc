#include "tests/backends/small_model.h"

namespace katydid::testing {
namespace {

constexpr AttentionShape kShape = {.query_heads = 6, .key_value_heads = 2, .head_size = 64};
constexpr int32_t kHidden = 6 * 64;
constexpr int32_t kInner = 840;
constexpr int32_t kTokens = 400;
constexpr float kAmplitude = 0.0625;

}  // namespace

SmallModel::SmallModel(Backend& backend, int32_t page_size, int32_t window, bool float8_cache_and_sinks)
    : rig_(backend),
      embedding_(rig_.pack(RandomWeight({{kVocabulary}, kHidden}, 1, 4 * kAmplitude))),
      qkv_(rig_.pack(RandomWeight({{kHidden, 128, 128}, kHidden}, 2, kAmplitude))),
      gate_up_(rig_.pack(RandomWeight({{kInner, kInner}, kHidden, true}, 3, kAmplitude))),
      down_(rig_.pack(RandomWeight({{kHidden}, kInner}, 4, kAmplitude))),
      gain_(rig_.vector(random_matrix(1, kHidden, 5, 0.5, 1))),
      cache_bytes_(kShape.cache_bytes_per_token() * kSlots * round_up(kContext, page_size)),
      attention_{.qkv = rig_.output(kTokens, qkv_->outputs()),
                 .shape = kShape,
                 .rotary_table = rig_.vector(random_rotary_table(kContext, 64)),
                 .rotary_size = 64,
                 .scale = 0.25,
                 .window = window,
                 .cache = rig_.poisoned(cache_bytes_)},
      residual_(rig_.output(kTokens, kHidden)),
      normed_(rig_.output(kTokens, kHidden)),
      inner_(rig_.output(kTokens, kInner)),
      pending_(rig_.output(kTokens, kHidden)),
      gathered_(rig_.output(kTokens, kHidden)),
      logits_(rig_.output(kTokens, kVocabulary, DType::kFloat32)),
      kept_logits_(rig_.output(kTokens, kVocabulary, DType::kFloat32)) {
  if (float8_cache_and_sinks) {
    attention_.shape.float8_cache = true;
    attention_.sinks = rig_.vector(random_matrix(1, kShape.query_heads, 6, 2, 2));
    attention_.key_scale = 0.37F;
    attention_.value_scale = 0.023F;
  }
  backend.reserve({kTokens, kSlots, kTokens, kContext, page_size, kVocabulary, {attention_.shape}});
}

std::vector<std::vector<int32_t>> SmallModel::shuffled_tables(int32_t page_size, uint64_t seed) {
  const int32_t length = divide_up(kContext, page_size);
  const std::vector<int32_t> pages = shuffled_indices(kSlots * length, seed);
  std::vector<std::vector<int32_t>> tables;
  for (auto next = pages.begin(); next != pages.end(); next += length)
    tables.emplace_back(next, next + length);
  return tables;
}

void SmallModel::run(const StepShape& shape) {
  Backend& backend = rig_.backend();
  const auto rows = [&](const Tensor& tensor) { return first_rows(tensor, shape.token_rows); };
  const auto add_norm = [&](const Tensor& pending, NormKind kind) {
    backend.run(AddNorm{rows(pending), rows(residual_), kind, gain_, nullptr, 1e-5F, rows(normed_)});
  };
  backend.run(Embed{.table = embedding_, .out = rows(residual_)});
  add_norm({}, NormKind::kRootMeanSquare);
  Attention attention = attention_;
  attention.qkv = rows(attention_.qkv);
  attention.out = rows(pending_);
  backend.run(Linear{.input = rows(normed_), .weight = qkv_, .out = attention.qkv});
  backend.run(attention);
  add_norm(pending_, NormKind::kLayer);
  backend.run(Linear{rows(normed_), gate_up_, nullptr, Activation::kSilu, rows(inner_)});
  backend.run(Linear{.input = rows(inner_), .weight = down_, .out = rows(pending_)});
  add_norm(pending_, NormKind::kRootMeanSquare);
  if (shape.logit_rows == 0) return;

  const Tensor gathered = first_rows(gathered_, shape.logit_rows);
  backend.run(GatherLogitRows{rows(normed_), gathered});
  for (const Tensor& logits : {kept_logits_, logits_}) {
    backend.run(Linear{.input = gathered, .weight = embedding_, .out = first_rows(logits, shape.logit_rows)});
  }
  backend.run(Sample{first_rows(logits_, shape.logit_rows)});
}

}  // namespace katydid::testing
