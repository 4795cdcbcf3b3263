#include "models/parameters.h"

#include <algorithm>
#include <cmath>

#include "models/matching.h"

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

// A vector is seen as one column.
HostMatrix whole_matrix(const Source& source, const Matches& matches) {
  HostMatrix whole{.rows = source.rows.size * source.sections,
                   .columns = source.columns ? source.columns->size : 1};
  whole.row_stride = whole.columns;
  if (matches.empty()) {
    whole.seed = seed_of(source.name);
    // A uniform draw from [-a, a] has variance a^2 / 3, so the outputs' variance is that of the inputs.
    whole.amplitude =
        source.columns ? std::sqrt(3.0F / static_cast<float>(whole.columns)) : kDummyVectorAmplitude;
    return whole;
  }
  const StoredTensor& tensor = *matches.at(&source);
  whole.data = tensor.data;
  whole.type = tensor.float_type();
  if (source.transposed) {
    whole.row_stride = 1;
    whole.column_stride = whole.rows;
  }
  return whole;
}

std::vector<HostMatrix> kept_parts(const std::vector<Source>& sources, const Matches& matches) {
  std::vector<HostMatrix> parts;
  for (const Source& source : sources) {
    const HostMatrix whole = whole_matrix(source, matches);
    for (int32_t section = 0; section < source.sections; ++section) {
      const Range rows{section * source.rows.size + source.kept_rows.first, source.kept_rows.size};
      parts.push_back(slice(whole, rows, source.kept_columns));
    }
  }
  return parts;
}

void release(const std::vector<Source>& sources, const Matches& matches) {
  if (matches.empty()) return;
  for (const Source& source : sources) Safetensors::release(*matches.at(&source));
}

void load_vector(Vector& vector, const Matches& matches, Backend& backend) {
  const float offset = matches.empty() ? vector.dummy_mean : 0;
  std::vector<float> values;
  for (const HostMatrix& part : kept_parts(vector.sources, matches)) {
    for (int32_t row = 0; row < part.rows; ++row) values.push_back(offset + part.element(row, 0));
  }
  vector.memory = backend.allocate(values.size() * sizeof(float));
  backend.upload(vector.memory.get(), values.data(), values.size() * sizeof(float));
}

void load_rotary_table(RotaryTable& table, Backend& backend, int32_t context) {
  table.memory = backend.allocate(context * row_bytes(table));
  std::vector<float> rows;
  for (int64_t first = 0; first < context; first += kRotaryRowsPerUpload) {
    rows.resize(std::min<int64_t>(kRotaryRowsPerUpload, context - first) * table.rope.rotary_size());
    fill_rotary_table(table.rope, static_cast<int32_t>(first), rows);
    backend.upload(static_cast<std::byte*>(table.memory.get()) + first * row_bytes(table), rows.data(),
                   rows.size() * sizeof(float));
  }
}

}  // namespace

int32_t Matrix::outputs() const {
  int32_t rows = 0;
  for (const Source& source : sources) rows += source.sections * source.kept_rows.size;
  return gated ? rows / 2 : rows;
}

size_t Parameters::bytes(int32_t context) const {
  size_t total = 0;
  for (const Matrix& matrix : matrices) {
    total += matrix.packed ? matrix.packed->bytes : kept_elements(matrix.sources) * kPackedElementBytes;
  }
  for (const Vector& vector : vectors) total += kept_elements(vector.sources) * sizeof(float);
  for (const RotaryTable& table : rotary_tables) total += context * row_bytes(table);
  return total;
}

void Parameters::load(Safetensors* tensors, Backend& backend, int32_t context) {
  const Matches matches = tensors != nullptr ? match_tensors(*this, *tensors) : Matches();
  for (Vector& vector : vectors) {
    load_vector(vector, matches, backend);
    release(vector.sources, matches);
  }
  for (Matrix& matrix : matrices) {
    matrix.packed = backend.pack({.parts = kept_parts(matrix.sources, matches), .gated = matrix.gated});
    release(matrix.sources, matches);
  }
  for (RotaryTable& table : rotary_tables) load_rotary_table(table, backend, context);
}

}  // namespace katydid
