#include "tests/backends/latent_judge.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "base/format.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "ops/quantization_math.h"
#include "ops/reference/reference_latent.h"
#include "tests/backends/backends.h"

namespace katydid::testing {
namespace {

constexpr double kSingle = roundoff(DType::kFloat32);
constexpr double kBFloat16 = roundoff(DType::kBFloat16);
constexpr double kFloat8 = roundoff(DType::kFloat8);

constexpr double kMultiplicationsPerCore = 1.5e8;
constexpr size_t kFewestRecomputed = 8;

Matrix as_row(std::span<const float> values) {
  return {1, static_cast<int32_t>(values.size()), {values.begin(), values.end()}};
}

std::span<const float> row_in(const Matrix& matrix, int64_t row) {
  return std::span(matrix.values).subspan(row * matrix.columns, matrix.columns);
}

float peak_of(std::span<const float> values) {
  float peak = 0;
  for (const float value : values) peak = std::max(peak, std::fabs(value));
  return peak;
}

double norm_of(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

std::vector<float> values_of(const IndexVector& vector) {
  std::vector<float> values(vector.bits.size());
  std::ranges::transform(vector.bits, values.begin(),
                         [&](uint8_t bits) { return widen_float8(bits) * vector.scale; });
  return values;
}

std::string labelled(const char* label, const std::string& fault) {
  return fault.empty() ? fault : label + fault;
}

// The position that ranks lowest among some selected ones, and the one that ranks highest among the rest.
class Border {
 public:
  void add(int32_t position, double score, bool selected) {
    const Rank rank{score, -position};
    if (selected) {
      worst_selected_ = std::min(rank, worst_selected_.value_or(rank));
    } else {
      best_rejected_ = std::max(rank, best_rejected_.value_or(rank));
    }
  }

  std::string fault(std::span<const float> scores) const {
    if (!worst_selected_ || !best_rejected_ || *worst_selected_ > *best_rejected_) return "";
    const int32_t selected = -worst_selected_->second;
    const int32_t rejected = -best_rejected_->second;
    return formatted("position {}, of score {}, is selected, but not position {}, of score {}", selected,
                     scores[selected], rejected, scores[rejected]);
  }

 private:
  using Rank = std::pair<double, int32_t>;
  std::optional<Rank> worst_selected_;
  std::optional<Rank> best_rejected_;
};

class Judge {
 public:
  Judge(const Backend& backend, const LatentCase& test, const LatentAttention& layer,
        const LatentScene& scene, const LatentOutcome& outcome)
      : test_(test),
        shape_(test.shape),
        scene_(scene),
        outcome_(outcome),
        op_(layer),
        cache_type_(latent_cache_type(backend)),
        narrow_(multiplies_in_bfloat16(backend)),
        narrow_keys_(backend.activation_type() == DType::kBFloat16),
        pool_(usable_cores()) {
    // The reference's stages only read these.
    const auto view = [](const Matrix& matrix) {
      return Tensor{const_cast<float*>(matrix.values.data()), DType::kFloat32, matrix.rows, matrix.columns};
    };
    op_.projected = view(scene.projected);
    op_.indexer.input = view(scene.index_input);
    op_.cache = const_cast<uint8_t*>(outcome.state.cache.data());
  }

  std::string faults() {
    const std::vector<int32_t> all = rows_by_priority();
    const std::span<const int32_t> some = affordable(all);
    std::string fault = check("latent cache", all, &Judge::latent_fault);
    if (fault.empty() && test_.has_indexer()) fault = check("index cache", all, &Judge::index_key_fault);
    if (fault.empty()) fault = stray_writes();
    if (fault.empty()) fault = check("form of the selection", all, &Judge::selection_form_fault);
    if (fault.empty() && test_.has_indexer())
      fault = check("scores and top-k", some, &Judge::selection_fault);
    if (fault.empty()) fault = check("output", all, &Judge::finiteness_fault);
    if (fault.empty()) fault = check("output", some, &Judge::output_fault);
    return fault;
  }

 private:
  int32_t position_of(int32_t row) const { return scene_.tokens[row].position; }
  bool sparse(int32_t row) const { return shape_.top_k > 0 && position_of(row) >= shape_.top_k; }
  // Up to its own.
  std::span<const int32_t> slots_before(int32_t row) const {
    return std::span(scene_.slots[scene_.tokens[row].sequence]).first(position_of(row) + 1);
  }
  std::span<const int32_t> selection_in(const LatentState& state, int64_t row) const {
    return std::span(state.selection).subspan(row * shape_.top_k, shape_.top_k);
  }
  std::span<const int32_t> visible_slots(int32_t row) const {
    return sparse(row) ? selection_in(outcome_.state, row) : slots_before(row);
  }
  IndexVector key_in(int32_t slot) const {
    return load_index_key(shape_, outcome_.state.index_cache.data(), test_.page_size, slot);
  }

  std::vector<int32_t> rows_by_priority() const {
    std::vector<int32_t> rows = shuffled_indices(static_cast<int32_t>(scene_.tokens.size()), 1);
    std::ranges::stable_sort(rows, std::greater(), [&](int32_t row) {
      const auto [sequence, position] = scene_.tokens[row];
      const BatchSequence& own = scene_.batch.sequences[sequence];
      if (position == shape_.top_k || position == shape_.top_k - 1 || row + 1 == std::ssize(rows)) return 2;
      return position == own.past_tokens || position == own.past_tokens + own.new_tokens - 1 ? 1 : 0;
    });
    return rows;
  }

  std::span<const int32_t> affordable(std::span<const int32_t> rows) const {
    double left = kMultiplicationsPerCore * pool_.threads();
    size_t count = 0;
    for (; count < rows.size() && (left > 0 || count < kFewestRecomputed); ++count) {
      const int32_t row = rows[count];
      const auto keys = static_cast<double>(visible_slots(row).size());
      left -= shape_.heads * (shape_.rank * (2 * keys + test_.key_size + test_.value_size) +
                              test_.query_rank * (test_.key_size + shape_.rotary_size));
      if (!sparse(row) || !test_.has_indexer()) continue;
      left -= static_cast<double>(position_of(row) + test_.query_rank) * (shape_.index_heads + 32) *
              shape_.index_size;
    }
    return rows.first(count);
  }

  std::string check(const char* stage, std::span<const int32_t> rows,
                    std::string (Judge::*fault_of)(int32_t) const) {
    std::vector<std::string> faults(scene_.tokens.size());
    pool_.run(std::ssize(rows), [&](int64_t index, int32_t /*thread*/) {
      faults[rows[index]] = (this->*fault_of)(rows[index]);
    });
    std::string details;
    std::string wrong_rows;
    int32_t wrong = 0;
    for (int32_t row = 0; row < std::ssize(faults); ++row) {
      if (faults[row].empty()) continue;
      if (++wrong <= 40) wrong_rows += formatted(" {}", row);
      if (wrong > 3) continue;
      details += formatted("\n  row {} (sequence {}, position {}, slot {}, {}): {}", row,
                           scene_.tokens[row].sequence, position_of(row), slots_before(row).back(),
                           sparse(row) ? "sparse" : "dense", faults[row]);
    }
    if (wrong == 0) return "";
    return formatted("{}: {} of the {} rows checked are wrong:{}{}", stage, wrong, rows.size(), wrong_rows,
                     details);
  }

  std::string latent_fault(int32_t row) const {
    const int64_t slot = slots_before(row).back();
    const std::vector<float> expected = latent_entry(op_, row, position_of(row));
    const std::vector<float> actual = load_latent_entry(shape_, cache_type_, op_.cache, slot);
    const auto compare = [&](size_t first, size_t count, const Tolerance& tolerance) {
      return differences(as_row(std::span(actual).subspan(first, count)),
                         as_row(std::span(expected).subspan(first, count)), tolerance);
    };
    Tolerance rounded{.of_element = shape_.float8_cache ? kBFloat16 : roundoff(cache_type_),
                      .of_row_peak = 16 * kSingle};
    const std::string key = compare(shape_.rank, shape_.rotary_size, rounded);
    Matrix scales{1, shape_.rank / kScaleBlock, {}};
    if (shape_.float8_cache) {
      const uint8_t* stored = &outcome_.state.cache[slot * shape_.cache_bytes_per_token() + shape_.rank];
      for (int32_t i = 0; i < scales.columns; ++i)
        scales.values.push_back(load_element(stored, DType::kFloat32, i));
      // Quantize starts from the activation type.
      rounded = {
          .of_element = narrow_ ? kBFloat16 : 0, .of_row_peak = 16 * kSingle, .float8_scales = &scales};
    }
    return labelled("latent ", compare(0, shape_.rank, rounded)) + labelled(" rotated key ", key);
  }

  std::string index_key_fault(int32_t row) const {
    const std::vector<float> expected = index_key_values(op_, row, position_of(row));
    const IndexVector actual = key_in(slots_before(row).back());
    // The Hadamard matrix spreads earlier roundings over all channels. In FP32 they are no larger than the
    // spacing of FP8's subnormals.
    const double spread = narrow_keys_ ? 4 * kBFloat16 : 256 * kSingle;
    const double peak = peak_of(expected);
    const float least = IndexScale(static_cast<float>(peak * (1 - spread - kBFloat16))).scale;
    const float most = IndexScale(static_cast<float>(peak * (1 + spread + kBFloat16))).scale;
    if (actual.scale != least && actual.scale != most) {
      return formatted("the scale is {} instead of {}", actual.scale, least);
    }
    return differences(as_row(values_of(actual)), as_row(expected),
                       {.of_element = (1 + kBFloat16) * (1 + kFloat8) - 1, .of_row_peak = spread});
  }

  std::string stray_writes() const {
    LatentState expected = scene_.state;
    const LatentState& actual = outcome_.state;
    const size_t bytes = shape_.cache_bytes_per_token();
    for (int32_t row = 0; row < std::ssize(scene_.tokens); ++row) {
      const int32_t slot = slots_before(row).back();
      std::copy_n(&actual.cache[slot * bytes], bytes, &expected.cache[slot * bytes]);
      if (test_.has_indexer())
        store_index_key(shape_, key_in(slot), expected.index_cache.data(), test_.page_size, slot);
    }
    if (actual.cache != expected.cache) {
      const size_t at = std::ranges::mismatch(actual.cache, expected.cache).in1 - actual.cache.begin();
      return formatted("latent cache: byte {} of slot {} changed, which is no new token's", at % bytes,
                       at / bytes);
    }
    if (actual.index_cache == expected.index_cache) return "";
    const size_t at =
        std::ranges::mismatch(actual.index_cache, expected.index_cache).in1 - actual.index_cache.begin();
    const size_t page_bytes = test_.page_size * shape_.index_bytes_per_token();
    return formatted("index cache: byte {} of page {} changed, which is no new token's", at % page_bytes,
                     at / page_bytes);
  }

  std::string selection_form_fault(int32_t row) const {
    const std::span<const int32_t> selection = selection_in(outcome_.state, row);
    if (!sparse(row) || !test_.has_indexer()) {
      return std::ranges::equal(selection, selection_in(scene_.state, row))
                 ? ""
                 : "it should not have been written";
    }
    const std::span<const int32_t> slots = slots_before(row);
    auto next = slots.begin();
    for (size_t index = 0; index < selection.size(); ++index, ++next) {
      const int64_t previous = next - slots.begin() - 1;
      next = std::find(next, slots.end(), selection[index]);
      if (next != slots.end()) continue;
      const auto place = std::ranges::find(slots, selection[index]);
      if (place == slots.end())
        return formatted("entry {} is {}, which is no slot that it may see", index, selection[index]);
      return formatted("entry {} is of position {}, after one of position {}", index, place - slots.begin(),
                       previous);
    }
    return "";
  }

  // Keys are the backend's own, so a score is off only where an earlier rounding tipped an element of a query
  // to its neighbour in FP8. That may happen in FP32, to the worst element. In BF16 it happens to a share of
  // all of them, and moves a product by sqrt(kBFloat16 * kFloat8) of its deviation, of which six times is
  // allowed.
  //
  // Keys that differ only in their scale share that error, and so must rank exactly.
  std::string selection_fault(int32_t row) const {
    if (!sparse(row)) return "";
    const IndexQueries queries = index_queries(op_, row, position_of(row));
    const std::span<const int32_t> slots = slots_before(row);
    const std::vector<float> scores =
        index_scores(shape_, queries, outcome_.state.index_cache.data(), test_.page_size, slots);
    std::vector<float> peaks;
    std::vector<float> norms;
    for (size_t head = 0; head < queries.heads.size(); ++head) {
      const std::vector<float> values = values_of(queries.heads[head]);
      peaks.push_back(queries.weights[head] * peak_of(values));
      norms.push_back(queries.weights[head] * static_cast<float>(norm_of(values)));
    }
    const double divisor = std::sqrt(shape_.index_size * shape_.index_heads);
    const double of_peak = 2 * kFloat8 * peak_of(peaks) / divisor;
    const double of_norm =
        narrow_ ? 6 * std::sqrt(kBFloat16 * kFloat8) * norm_of(norms) / std::sqrt(shape_.index_size) / divisor
                : 0;

    Border overall;
    std::map<std::pair<std::vector<uint8_t>, float>, Border> alike;
    const std::span<const int32_t> selection = visible_slots(row);
    auto next = selection.begin();
    for (int32_t position = 0; position < std::ssize(slots); ++position) {
      const bool selected = next != selection.end() && *next == slots[position];
      if (selected) ++next;
      IndexVector key = key_in(slots[position]);
      const std::vector<float> values = values_of(key);
      const bool broken = std::isnan(scores[position]);
      const double score = broken ? -INFINITY : scores[position];
      const double margin = broken ? 0 : of_peak * peak_of(values) + of_norm * norm_of(values);
      overall.add(position, selected ? score + margin : score - margin, selected);
      // Where even the sign is in doubt, only equal keys can be ranked.
      alike[{std::move(key.bits), std::fabs(score) >= margin ? 0 : key.scale}].add(position, score, selected);
    }
    std::string fault = labelled("beyond the margin of rounding, ", overall.fault(scores));
    for (auto group = alike.begin(); group != alike.end() && fault.empty(); ++group) {
      fault = labelled("among keys with the same elements, ", group->second.fault(scores));
    }
    return fault;
  }

  std::string finiteness_fault(int32_t row) const {
    for (size_t layer = 0; layer < outcome_.outputs.size(); ++layer) {
      const std::span<const float> values = row_in(outcome_.outputs[layer].values, row);
      const auto broken = [](float value) { return !std::isfinite(value); };
      const int64_t first = std::ranges::find_if(values, broken) - values.begin();
      if (first == std::ssize(values)) continue;
      return formatted(
          "layer {}, head {}, channel {} is {} (unwritten, or made from poison), as are {} of {}", layer,
          first / test_.value_size, first % test_.value_size, values[first],
          std::ranges::count_if(values, broken), values.size());
    }
    return "";
  }

  // In BF16 a query is rounded up to four times and a key from FP8 once, each of which moves a score by about
  // a roundoff. Weights, sums and results are rounded too, for twice the roundings of Attention. In FP32 the
  // error is that of summing scores.
  std::string output_fault(int32_t row) const {
    const std::vector<float> queries = absorbed_queries(op_, row, position_of(row));
    Matrix expected =
        as_row(expand_values(op_, attend_to_slots(op_, cache_type_, queries, visible_slots(row))));
    Tolerance tolerance{.absolute = (narrow_ ? 8 * kBFloat16 : 256 * kSingle) * peak_of(expected.values)};
    const bool by_head = !test_.float8_output || test_.value_size % kScaleBlock == 0;
    const auto reshaped = [&](Matrix matrix) {
      return by_head ? Matrix{shape_.heads, matrix.columns / shape_.heads, std::move(matrix.values)} : matrix;
    };
    expected = reshaped(std::move(expected));
    for (size_t layer = 0; layer < outcome_.outputs.size(); ++layer) {
      const LatentOutput& output = outcome_.outputs[layer];
      const Matrix scales = reshaped(as_row(row_in(output.scales, row)));
      tolerance.float8_scales = test_.float8_output ? &scales : nullptr;
      const std::string fault =
          differences(reshaped(as_row(row_in(output.values, row))), expected, tolerance);
      if (fault.empty()) continue;
      return formatted("layer {}, {} keys, {} {}", layer, visible_slots(row).size(),
                       by_head ? "[head, channel]" : "[0, column]", fault);
    }
    return "";
  }

  const LatentCase& test_;
  const LatentShape& shape_;
  const LatentScene& scene_;
  const LatentOutcome& outcome_;
  LatentAttention op_;
  DType cache_type_;
  bool narrow_;       // activations are BF16, at least in products
  bool narrow_keys_;  // even in the indexer's
  ThreadPool pool_;
};

}  // namespace

std::string latent_faults(const Backend& backend, const LatentCase& test, const LatentAttention& layer,
                          const LatentScene& scene, const LatentOutcome& outcome) {
  return Judge(backend, test, layer, scene, outcome).faults();
}

}  // namespace katydid::testing
