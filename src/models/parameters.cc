#include "models/parameters.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "base/error.h"
#include "base/interruption.h"
#include "base/log.h"
#include "models/cuts.h"
#include "models/matching.h"
#include "ops/quantization_math.h"

namespace katydid {
namespace {

constexpr size_t kPackedElementBytes = 2;
constexpr float kDummyVectorAmplitude = 0.1F;
constexpr int32_t kRotaryRowsPerUpload = 2048;

size_t kept_elements(const std::vector<Source>& sources) {
  size_t total = 0;
  for (const Source& source : sources) {
    total += static_cast<size_t>(source.sections) * source.kept_rows.size * source.kept_columns.size;
  }
  return total;
}

size_t row_bytes(const RotaryTable& table) { return table.rope.rotary_size() * sizeof(float); }

uint64_t seed_of(const std::string& name) {
  uint64_t seed = 0;
  for (const unsigned char letter : name) seed = random_bits(seed, letter);
  return seed;
}

size_t expected_bytes(const Matrix& matrix) {
  if (matrix.float4) return kept_elements(matrix.sources) / kFloat4Block * (kFloat4Block / 2 + 1);
  if (const CodeForm& codes = matrix.codes; codes.present()) {
    const size_t group_bytes = codes.type == CodeType::kFloat4 ? sizeof(float) : kPackedElementBytes;
    const size_t each_row = divide_up(matrix.columns() * bits_of(codes.type), 8) +
                            group_bytes * divide_up(matrix.columns(), codes.group);
    return each_row * matrix.experts * matrix.rows();
  }
  if (!matrix.float8) return kPackedElementBytes * matrix.experts * matrix.rows() * matrix.columns();
  size_t scales = 0;
  for (const Source& source : matrix.sources) {
    scales += source.sections * ScaleGrid(*matrix.float8, source.kept_rows.size, matrix.columns()).count();
  }
  return kept_elements(matrix.sources) + scales * sizeof(float);
}

// A vector is seen as one column.
HostMatrix dummy_matrix(const Source& source, float gain) {
  HostMatrix whole{.rows = source.stored_rows(),
                   .columns = source.columns ? source.columns->size : 1,
                   .seed = seed_of(source.name)};
  whole.row_stride = whole.columns;
  // A uniform draw from [-a, a] has variance a^2 / 3, so the outputs' variance is that of the inputs.
  whole.amplitude =
      gain * (source.columns ? std::sqrt(3.0F / static_cast<float>(whole.columns)) : kDummyVectorAmplitude);
  return whole;
}

// Has each part stored as a checkpoint's would be, with a scale for the whole or for each row. The parts then
// point into the result.
std::vector<float> scale_dummy(HostWeight& weight, ScaleLayout layout) {
  std::vector<float> scales;
  scales.reserve(weight.parts.size());
  for (HostMatrix& part : weight.parts) {
    const BlockScale whole(part.amplitude);
    const ScaleGrid grid(layout, part.rows, part.columns);
    part.type = DType::kFloat8;
    part.amplitude *= whole.multiplier;
    part.scales = {&scales.emplace_back(whole.scale), grid.block_rows, grid.block_columns, 0};
  }
  weight.quantize = false;
  return scales;
}

// Random attention draws all the tokens of a sequence towards one vector, and so to the same few experts.
// Where there are experts, dummy sublayers together therefore add no more than an embedding, whose length
// is 1.
float dummy_residual_gain(const std::deque<Matrix>& matrices) {
  bool has_experts = false;
  float squares = 0;
  for (const Matrix& matrix : matrices) {
    if (matrix.predicts) continue;  // the model is the same with it and without
    has_experts = has_experts || matrix.routed_experts > 1;
    if (matrix.feeds_residual) squares += static_cast<float>(matrix.outputs());
  }
  return has_experts ? 1 / std::sqrt(squares) : 1;
}

// Some rows of the columns that this rank keeps. With no matches it is a dummy.
HostMatrix part_of(const Source& source, Range rows, const Matches* matches, float dummy_gain,
                   UnpackedCodes& unpacked) {
  if (matches == nullptr)
    return slice(dummy_matrix(source, dummy_gain), rows, source.kept_columns, source.name);
  return matches->of_source.at(&source).part(source, rows, unpacked);
}

std::vector<HostMatrix> kept_parts(const std::vector<Source>& sources, const Matches* matches,
                                   float dummy_gain, UnpackedCodes& unpacked) {
  std::vector<HostMatrix> parts;
  for (const Source& source : sources) {
    for (const Range rows : source.kept_runs())
      parts.push_back(part_of(source, rows, matches, dummy_gain, unpacked));
  }
  return parts;
}

// The same as part_of, in 16 bits or more, and with the columns in their own order.
HostMatrix wide_part_of(const Source& source, Range rows, const Matches* matches, Widener& widener,
                        UnpackedCodes& unpacked) {
  const Match* match = matches != nullptr ? &matches->of_source.at(&source) : nullptr;
  if (match != nullptr && match->whole.scales.values != nullptr)
    return widener.widen(match->whole, rows, source.kept_columns);
  if (match != nullptr && match->codes) return match->codes->widen(rows, source.kept_columns, unpacked);
  return part_of(source, rows, matches, 1, unpacked);
}

// The parts of a matrix that is never FP8. Some may point into `widener` or `unpacked`.
std::vector<HostMatrix> wide_parts(const Matrix& matrix, const Matches* matches, Widener& widener,
                                   UnpackedCodes& unpacked) {
  std::vector<HostMatrix> parts;
  for (const Source& source : matrix.sources) {
    std::vector<Range> runs = source.kept_runs();
    if (const std::optional<HeadRows>& head = matrix.head_rows) {
      runs.clear();
      for (int32_t expert = 0; expert < matrix.experts; ++expert)
        runs.push_back(
            {source.kept_rows.first + expert * source.rows.unit + head->rows.first, head->rows.size});
    }
    for (const Range rows : runs) {
      HostMatrix part = wide_part_of(source, rows, matches, widener, unpacked);
      if (matrix.head_rows && matrix.head_rows->transposed) {
        std::swap(part.rows, part.columns);
        std::swap(part.row_stride, part.column_stride);
      }
      parts.push_back(part);
    }
  }
  return parts;
}

void release(const std::vector<Source>& sources, const Matches* matches) {
  if (matches == nullptr) return;
  const StoredTensor* previous = nullptr;  // experts may share one
  for (const Source& source : sources) {
    const Match& match = matches->of_source.at(&source);
    if (std::exchange(previous, match.tensor) == match.tensor) continue;
    Safetensors::release(*match.tensor);
    if (match.exponents != nullptr) Safetensors::release(*match.exponents);
    if (match.codes) match.codes->release();
  }
}

void check_float8_stacking(const Matrix& matrix) {
  if (matrix.sources.size() == 1 && matrix.sources.front().kept_runs().size() == 1) return;
  for (const Source& source : matrix.sources) {
    const int32_t rows = source.kept_runs().front().size;
    if (rows % kFloat8StackingRows == 0) continue;
    fail("{} cannot be FP8: its {} rows ({}) are not a multiple of {}", source.name, rows, source.rows.origin,
         kFloat8StackingRows);
  }
}

PackedFormat format_of(const HostWeight& weight) {
  if (weight.float4()) return PackedFormat::kFloat4;
  if (!weight.float8()) return PackedFormat::kWide;
  const bool by_row = std::ranges::any_of(weight.parts, [](const HostMatrix& part) {
    return part.type == DType::kFloat8 && part.scales.block_rows == 1;
  });
  return by_row ? PackedFormat::kFloat8ByRow : PackedFormat::kFloat8;
}

// Dummies stand in for NVFP4 as integers.
CodeForm dummy_codes(const CodeForm& planned) {
  return planned.type == CodeType::kFloat4 ? CodeForm{CodeType::kInt4, block_of(CodeType::kInt4)} : planned;
}

float decoded(Coding coding, float stored) {
  if (coding == Coding::kLogarithm) return std::exp(stored);
  return coding == Coding::kLessOne ? stored + 1 : stored;
}

void load_column_order(Matrix& matrix, const Matches* matches, Backend& backend) {
  std::vector<int32_t> order(matrix.columns());
  std::iota(order.begin(), order.end(), 0);
  if (matches != nullptr)
    std::ranges::copy(matches->of_source.at(&matrix.sources.front()).column_order(), order.begin());
  if (!matrix.column_order) matrix.column_order = backend.allocate(order.size() * sizeof(int32_t));
  backend.upload(matrix.column_order.get(), order.data(), order.size() * sizeof(int32_t));
}

void load_vector(Vector& vector, const Matches* matches, Backend& backend) {
  const float offset = matches != nullptr ? 0 : vector.dummy_mean;
  std::vector<float> values;
  UnpackedCodes unpacked;
  for (const HostMatrix& part : kept_parts(vector.sources, matches, vector.dummy_spread, unpacked)) {
    const int32_t half = part.columns / 2;
    for (int32_t row = 0; row < part.rows; ++row) {
      for (int32_t place = 0; place < part.columns; ++place) {
        const int32_t column =
            vector.coding == Coding::kInterleaved ? place % half * 2 + place / half : place;
        values.push_back(decoded(vector.coding, offset + part.element(row, column)));
      }
    }
  }
  if (!vector.memory) vector.memory = backend.allocate(values.size() * sizeof(float));
  backend.upload(vector.memory.get(), values.data(), values.size() * sizeof(float));
}

void load_rotary_table(RotaryTable& table, Backend& backend, int32_t context, bool quiet) {
  Rope rope = table.rope;
  if (!rope.long_frequencies.empty() && context > rope.short_context) {
    rope.frequencies = rope.long_frequencies;
    log_message(
        quiet ? LogLevel::kDebug : LogLevel::kWarning,
        "with a context beyond {0}, every sequence gets longrope's long_factor, although the model was "
        "made to use short_factor for those of up to {0} tokens",
        rope.short_context);
  }
  table.memory = backend.allocate(context * row_bytes(table));
  std::vector<float> rows;
  for (int64_t first = 0; first < context; first += kRotaryRowsPerUpload) {
    rows.resize(std::min<int64_t>(kRotaryRowsPerUpload, context - first) * table.rope.rotary_size());
    fill_rotary_table(rope, static_cast<int32_t>(first), rows);
    backend.upload(static_cast<std::byte*>(table.memory.get()) + first * row_bytes(table), rows.data(),
                   rows.size() * sizeof(float));
  }
}

}  // namespace

std::vector<Range> Source::kept_runs() const {
  std::vector<Range> kept;
  const int32_t length = rows.size / runs.count;
  const int32_t end = kept_rows.first + kept_rows.size;
  for (int32_t section = 0; section < sections; ++section) {
    for (int32_t row = kept_rows.first; row < end; row += kept.back().size) {
      kept.push_back({section * rows.size + row / length * runs.period + runs.first + row % length,
                      std::min(length - row % length, end - row)});
    }
  }
  return kept;
}

int32_t Matrix::columns() const {
  return head_rows && head_rows->transposed ? head_rows->rows.size : sources.front().kept_columns.size;
}

int32_t Matrix::rows() const {
  if (head_rows) return head_rows->transposed ? sources.front().kept_columns.size : head_rows->rows.size;
  int32_t rows = 0;
  for (const Source& source : std::span(sources).first(sources.size() / experts)) {
    rows += source.sections * source.kept_rows.size;
  }
  return rows;
}

int64_t Parameters::active_weights(int32_t experts_per_token, bool (*counts)(const Matrix&)) const {
  int64_t weights = 0;
  for (const Matrix& matrix : matrices) {
    if (matrix.spans_vocabulary() || (counts != nullptr && !counts(matrix))) continue;
    const int64_t held = int64_t{matrix.experts} * matrix.rows() * matrix.columns();
    weights += matrix.routed_experts > 0 ? held * experts_per_token / matrix.routed_experts : held;
  }
  return weights;
}

bool Parameters::awaits_float8() const {
  return std::any_of(matrices.begin(), matrices.end(),
                     [](const Matrix& matrix) { return matrix.float8 && !matrix.packed; });
}

size_t Parameters::bytes(int32_t context) const {
  size_t total = 0;
  for (const Matrix& matrix : matrices) {
    total += matrix.packed ? matrix.packed->bytes : expected_bytes(matrix);
    if (matrix.reordered) total += matrix.columns() * sizeof(int32_t);
  }
  for (const Vector& vector : vectors) total += kept_elements(vector.sources) * sizeof(float);
  for (const RotaryTable& table : rotary_tables) total += context * row_bytes(table);
  return total;
}

void Parameters::load(Safetensors* tensors, Backend& backend, int32_t context) {
  std::optional<Matches> matches;
  if (tensors != nullptr) matches = match_tensors(*this, *tensors);
  fill(matches, backend);
  for (RotaryTable& table : rotary_tables) load_rotary_table(table, backend, context, quiet);
}

void Parameters::check_same_formats(const Matches& matches) const {
  for (const Matrix& matrix : matrices) {
    if (matrix.never_float8) continue;
    HostWeight weight{.quantize = matrix.float8 && quantization.at_load};
    if (quantization.bits_at_load > 0) weight.round_to = matrix.codes;
    UnpackedCodes unpacked;
    weight.parts = kept_parts(matrix.sources, &matches, 1, unpacked);
    const bool same = format_of(weight) == matrix.packed_format && code_layout(weight) == matrix.packed_codes;
    if (!weight.round_to.present() && weight.code_form().present()) {
      for (const Source& source : matrix.sources) matches.of_source.at(&source).codes->release();
    }
    if (same) continue;
    const StoredTensor& tensor = *matches.of_source.at(&matrix.sources.front()).tensor;
    fail("{}: {} is not quantised as the weight that it would replace", tensor.file, tensor.name);
  }
}

void Parameters::fill(const std::optional<Matches>& found, Backend& backend) {
  const Matches* matches = found ? &*found : nullptr;
  for (Vector& vector : vectors) {
    load_vector(vector, matches, backend);
    release(vector.sources, matches);
  }
  for (Float8Cache& cache : float8_caches) {
    cache.scales = found ? matches->cache_scales.at(&cache) : CacheScales{};
  }
  const float residual_gain = dummy_residual_gain(matrices);
  for (Matrix& matrix : matrices) {
    check_interruption();
    Widener widener;
    UnpackedCodes unpacked;
    HostWeight weight{.parts = matrix.never_float8
                                   ? wide_parts(matrix, matches, widener, unpacked)
                                   : kept_parts(matrix.sources, matches,
                                                matrix.feeds_residual ? residual_gain : 1, unpacked),
                      .gated = matrix.packed_gated(),
                      .experts = matrix.experts,
                      .quantize = matrix.float8 && (!found || quantization.at_load)};
    if (!found || quantization.bits_at_load > 0) weight.round_to = dummy_codes(matrix.codes);
    for (HostMatrix& part : weight.parts) part.float4 = found ? part.float4 : matrix.float4;
    std::vector<float> dummy_scales;
    if (!found && matrix.float8 && matrix.float8 != ScaleLayout::kBlock)
      dummy_scales = scale_dummy(weight, *matrix.float8);
    if (weight.float8()) check_float8_stacking(matrix);
    if (matrix.packed) {
      backend.repack(weight, *matrix.packed);
    } else {
      matrix.packed = backend.pack(weight);
      matrix.packed_format = format_of(weight);
      matrix.packed_codes = code_layout(weight);
    }
    if (matrix.reordered) load_column_order(matrix, matches, backend);
    release(matrix.sources, matches);
  }
}

bool takes_float8_input(Backend& backend) {
  const HostMatrix block{.rows = kScaleBlock, .columns = kScaleBlock, .row_stride = kScaleBlock};
  return backend.pack({.parts = {block}, .quantize = true})->float8_input;
}

}  // namespace katydid
