#include "tests/models/random_checkpoint.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "models/declaration.h"
#include "models/stored_matrix.h"
#include "tests/support/safetensors_writer.h"

namespace katydid::testing {
namespace {

using Shape = std::vector<int64_t>;

int64_t elements_of(const Shape& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) elements *= size;
  return elements;
}

int32_t layer_of(const std::string& name) {
  const size_t digit = name.find_first_of("0123456789");
  return digit != std::string::npos ? name[digit] - '0' : 0;
}

class RandomTensors {
 public:
  explicit RandomTensors(uint64_t seed) : seed_(seed) {}

  void add_plain(const Source& source, float mean, float amplitude) {
    Shape shape{source.stored_rows()};
    if (source.convolution) shape.push_back(1);
    if (source.columns) shape.insert(source.transposed ? shape.begin() : shape.end(), source.columns->size);
    add_floats(source.name, DType::kBFloat16, shape, mean, amplitude);
  }

  void add_weight(const Source& source, const Scheme* scheme) {
    const int32_t rows = source.stored_rows();
    const int32_t columns = source.columns->size;
    const float amplitude = std::sqrt(3.0F / static_cast<float>(columns));
    if (scheme == nullptr) return add_plain(source, 0, amplitude);
    if (scheme->codes) return add_codes(source.module + ".", *scheme->codes, rows, columns, amplitude);
    const ScaleGrid grid(scheme->layout, rows, columns);
    add_floats(source.name, DType::kFloat8, {rows, columns}, 0, 1);
    add_floats(source.name + "_scale", DType::kFloat32, {grid.down, grid.across}, amplitude, amplitude / 2);
  }

  void write(const std::filesystem::path& file) const { writer_.write(file); }

 private:
  void add_floats(const std::string& name, DType type, const Shape& shape, float mean, float amplitude) {
    if (!names_.insert(name).second) return;
    std::vector<float> values(elements_of(shape));
    for (float& value : values) value = mean + amplitude * random_signed(seed_, ++draws_);
    writer_.add(name, type, shape, values);
  }

  // Each byte is `fixed` plus random bits where `free` has them.
  void add_bytes(const std::string& name, std::string_view type, const Shape& shape, uint8_t free = 0xFF,
                 uint8_t fixed = 0) {
    if (!names_.insert(name).second) return;
    std::string bytes(elements_of(shape) * (type == "I32" ? 4 : 1), 0);
    for (char& byte : bytes) byte = static_cast<char>((random_bits(seed_, ++draws_) & free) + fixed);
    writer_.add_raw(name, type, shape, bytes);
  }

  // Modules that take the same input have the same order, as they do when the input decides it.
  void add_order(const std::string& name, int32_t columns, int32_t group) {
    if (!names_.insert(name).second) return;
    std::vector<int32_t> indices(columns);
    for (int32_t column = 0; column < columns; ++column) {
      indices[column] = column / group;
      std::swap(indices[column], indices[random_bits(seed_ + layer_of(name), column) % (column + 1)]);
    }
    writer_.add_raw(name, "I32", {columns},
                    {reinterpret_cast<const char*>(indices.data()), 4 * indices.size()});
  }

  void add_codes(const std::string& module, const CodeScheme& scheme, int32_t rows, int32_t columns,
                 float amplitude) {
    const int32_t groups = scheme.group > 0 ? divide_up(columns, scheme.group) : 1;
    const int32_t per_word = 32 / scheme.bits;
    const float step = amplitude / static_cast<float>(1 << (scheme.bits - 1));
    const Packing packing = scheme.packing;
    if (packing == Packing::kGptq || packing == Packing::kAwq) {
      add_bytes(module + "qweight", "I32",
                packing == Packing::kAwq ? Shape{columns, rows / per_word} : Shape{columns / per_word, rows});
      add_bytes(module + "qzeros", "I32", {groups, rows / per_word}, scheme.bits == 4 ? 0x33 : 0x3F,
                scheme.bits == 4 ? 0x55 : 0x60);
      add_floats(module + "scales", DType::kFloat16, {groups, rows}, step, step / 2);
      if (scheme.reordered) add_order(module + "g_idx", columns, scheme.group);
    } else if (packing == Packing::kCompressedIntegers) {
      if (scheme.bits == 8) {
        add_bytes(module + "weight", "I8", {rows, columns});
      } else {
        add_bytes(module + "weight_packed", "I32", {rows, columns / per_word});
      }
      add_floats(module + "weight_scale", DType::kBFloat16, {rows, groups}, step, step / 2);
      if (!scheme.symmetric)
        add_bytes(module + "weight_zero_point", "I32", {rows / per_word, groups}, 0x33, 0x66);
      if (scheme.reordered) add_order(module + "weight_g_idx", columns, scheme.group);
    } else if (packing == Packing::kMicroscaledFloat8) {
      add_floats(module + "weight", DType::kFloat8, {rows, columns}, 0, 8 * amplitude);
      add_bytes(module + "weight_scale", "U8", {rows, groups}, 0x01, 124);
    } else {
      const bool divides = packing == Packing::kCompressedFloat4;
      add_bytes(module + (divides ? "weight_packed" : "weight"), "U8", {rows, columns / 2});
      add_floats(module + "weight_scale", DType::kFloat8, {rows, groups}, 1, 0.5F);
      add_floats(module + (divides ? "weight_global_scale" : "weight_scale_2"), DType::kFloat32, {1},
                 divides ? 5 / amplitude : amplitude / 5, 0);
    }
  }

  SafetensorsWriter writer_;
  std::set<std::string> names_;  // several sources may be parts of one tensor
  uint64_t seed_;
  uint64_t draws_ = 0;
};

}  // namespace

void write_random_checkpoint(const Config& config, const std::filesystem::path& folder, uint64_t seed) {
  const Quantization quantization = read_quantization(config);
  const Declaration model = declare_model(config, quantization, {}, nullptr, {});
  RandomTensors tensors(seed);
  for (const Matrix& matrix : model.parameters->matrices) {
    for (const Source& source : matrix.sources) {
      const bool eligible = !source.module.empty() && source.stored_rows() % 16 == 0;
      tensors.add_weight(source, eligible ? quantization.scheme_of(source.module) : nullptr);
    }
  }
  for (const Vector& vector : model.parameters->vectors) {
    for (const Source& source : vector.sources) tensors.add_plain(source, vector.dummy_mean, 0.3F);
  }
  tensors.write(folder / "model.safetensors");
}

}  // namespace katydid::testing
