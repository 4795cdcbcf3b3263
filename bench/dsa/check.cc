#include "bench/dsa/check.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "base/error.h"
#include "bench/checks.h"
#include "bench/random_cache.h"
#include "ops/reference/reference_latent.h"
#include "ops/reference/reference_rows.h"

namespace katydid::bench {
namespace {

// Seven roundings to BF16 lie between the projection and the values, and the softmax doubles the first three.
constexpr double kValuesTolerance = 0x1p-5;
// In standard deviations of the scores. Rounding to BF16 moves a few of a query's FP8 elements by a step, and
// so a score by about 0.015; the largest of many thousand such errors, either way, stays below this.
constexpr double kSelectionMargin = 0.2;

std::vector<std::byte> download_pages(Backend& backend, const void* cache, size_t token_bytes,
                                      std::span<const int32_t> pages) {
  const size_t page_bytes = kPageSize * token_bytes;
  std::vector<std::byte> bytes(pages.size() * page_bytes);
  for (size_t index = 0; index < pages.size(); ++index) {
    backend.download(&bytes[index * page_bytes],
                     static_cast<const std::byte*>(cache) + pages[index] * page_bytes, page_bytes);
  }
  return bytes;
}

Tensor one_row(std::vector<float>& values) {
  return {values.data(), DType::kFloat32, 1, static_cast<int32_t>(values.size())};
}

void check_stores(const LatentAttention& op, DType cache_type, int32_t position) {
  require_close(load_latent_entry(op.shape, cache_type, op.cache, position), latent_entry(op, 0, position),
                op.shape.float8_cache ? kRoundedToFloat8 : kRoundedToBFloat16, "the cached latent");
  const IndexVector key = load_index_key(op.shape, op.indexer.cache, kPageSize, position);
  std::vector<float> values(key.bits.size());
  std::ranges::transform(key.bits, values.begin(),
                         [&](uint8_t bits) { return widen_float8(bits) * key.scale; });
  require_close(values, index_key_values(op, 0, position), kRoundedToFloat8, "the cached index key");
}

void check_selection(const LatentAttention& op, const std::vector<int32_t>& visible,
                     const std::vector<int32_t>& selected) {
  const int32_t position = visible.back();
  if (std::ranges::adjacent_find(selected, std::greater_equal()) != selected.end() || selected.front() < 0 ||
      selected.back() > position) {
    fail("the selection is wrong: it is not a rising list of the sequence's tokens");
  }
  const std::vector<float> scores =
      index_scores(op.shape, index_queries(op, 0, position), op.indexer.cache, kPageSize, visible);
  const auto count = static_cast<double>(scores.size());
  const double mean = std::accumulate(scores.begin(), scores.end(), 0.0) / count;
  double squares = 0;
  float worst_kept = INFINITY;
  float best_dropped = -INFINITY;
  for (const int32_t token : visible) {
    squares += std::pow(scores[token] - mean, 2);
    if (std::ranges::binary_search(selected, token)) {
      worst_kept = std::min(worst_kept, scores[token]);
    } else {
      best_dropped = std::max(best_dropped, scores[token]);
    }
  }
  const double gap = (best_dropped - worst_kept) / std::sqrt(squares / count);
  if (!(gap <= kSelectionMargin)) {
    fail("the selection is wrong: a dropped token leads a kept one by {:.2f} deviations, and {} is allowed",
         gap, kSelectionMargin);
  }
}

}  // namespace

std::unique_ptr<LatentLayers> load_layers(const DsaLayer& layer, int32_t count, Backend& backend,
                                          int32_t longest_sequence) {
  const DsaModel& model = *layer.model;
  const Config config = Config::from_text(formatted(
      R"({{"architectures": ["{}"], "num_attention_heads": {}, "max_position_embeddings": {}, {}}})",
      model.architecture, layer.heads, model.context, model.settings));
  Quantization quantization = read_quantization(config, {}, layer.float8_weights ? "fp8" : "");
  quantization.float8_cache = layer.float8_cache;
  return std::make_unique<LatentLayers>(config, quantization, count, backend, longest_sequence);
}

TokenTrace trace_token(OpTap& tap, const Batch& batch, int32_t row) {
  auto sequence = batch.sequences.begin();
  int32_t offset = row;
  for (; offset >= sequence->new_tokens; ++sequence) offset -= sequence->new_tokens;
  const int32_t position = sequence->past_tokens + offset;
  const auto pages = std::span(batch.pages).subspan(sequence->first_page, position / kPageSize + 1);
  const LatentAttention& op = tap.attention();
  const Download download = std::bind_front(&OpTap::download, &tap);
  TokenTrace trace{
      .position = position,
      .input = read_row(download, op.indexer.input, row),
      .projected = read_row(download, op.projected, row),
      .latents = download_pages(tap, op.cache, op.shape.cache_bytes_per_token(), pages),
      .index_keys = download_pages(tap, op.indexer.cache, op.shape.index_bytes_per_token(), pages),
      .values = read_row(download, op.out, row),
      .float8_values = op.out.type == DType::kFloat8,
      .out = read_row(download, tap.last_projection().out, row)};
  if (position < op.shape.top_k) return trace;
  trace.selected.resize(op.shape.top_k);
  download(trace.selected.data(), op.selection + int64_t{row} * op.shape.top_k,
           op.shape.top_k * sizeof(int32_t));
  for (int32_t& slot : trace.selected) {
    const auto page = std::ranges::find(pages, slot / kPageSize);
    const bool own = slot >= 0 && page != pages.end();
    slot = own ? static_cast<int32_t>(page - pages.begin()) * kPageSize + slot % kPageSize : -1;
  }
  return trace;
}

LayerChecker::LayerChecker(const DsaLayer& layer, const ReferenceOptions& options, int32_t longest_sequence)
    : cache_type_(options.cache_type),
      tap_(make_reference_backend(options), false),
      layers_(load_layers(layer, 1, tap_, longest_sequence)) {
  // Only the ops' weights and settings are wanted. `check` gives them other operands.
  const Buffer arena = tap_.allocate(layers_->arena_bytes(1));
  std::vector<Buffer> states;
  while (states.size() < layers_->facts().states.size()) states.push_back(tap_.allocate(1));
  const Tensor row{arena.get(), DType::kFloat32, 1, layers_->hidden()};
  layers_->forward(0, {.arena = arena.get(), .states = states, .input = row, .out = row});
}

void LayerChecker::check(TokenTrace trace, bool with_first_projection) const {
  if (with_first_projection) {
    require_close(trace.projected, apply_expert(tap_.first_projection(), 0, trace.input), kRoundedToBFloat16,
                  "the first projection");
  }
  LatentAttention op = tap_.attention();
  op.projected = one_row(trace.projected);
  op.cache = trace.latents.data();
  op.indexer.input = one_row(trace.input);
  op.indexer.cache = trace.index_keys.data();
  check_stores(op, cache_type_, trace.position);

  std::vector<int32_t> visible(trace.position + 1);
  std::iota(visible.begin(), visible.end(), 0);
  if (!trace.selected.empty()) {
    check_selection(op, visible, trace.selected);
    visible = trace.selected;
  }
  const std::vector<float> queries = absorbed_queries(op, 0, trace.position);
  require_close(trace.values, expand_values(op, attend_to_slots(op, cache_type_, queries, visible)),
                trace.float8_values ? kRoundedToFloat8 : kValuesTolerance, "the attention");

  std::vector<float> out(trace.out.size());
  for (int32_t column = 0; column < std::ssize(out); ++column)
    out[column] = project(tap_.last_projection(), 0, trace.values, column);
  require_close(trace.out, out, kRoundedToBFloat16, "the last projection");
}

}  // namespace katydid::bench
