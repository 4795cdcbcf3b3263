#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace katydid::cuda::library {

enum class Element : uint8_t { kOther, kFloat32, kFloat16, kBFloat16, kFloat8, kByte, kInt32, kInt64 };

// In a shape, for a size that may be anything.
inline constexpr int64_t kAny = -1;

// A tensor's leading dimension or two, seen as one list of tokens.
struct TokenRows {
  int32_t count = 0;
  int32_t stride = 0;
  int32_t sequences = -1;  // the first dimension, where there are two
};

// Another program's tensor, on the GPU of the call. Every check throws an InvalidRequest that names it.
struct Argument {
  static constexpr int32_t kMostDimensions = 4;

  const char* name = "";
  bool given = false;
  std::byte* data = nullptr;
  Element type = Element::kOther;
  int32_t rank = 0;
  std::array<int32_t, kMostDimensions> shape = {};
  // In elements. Those of dimensions with one entry are what they would be in a contiguous tensor.
  std::array<int64_t, kMostDimensions> strides = {};

  template <typename Value>
  Value* as() const {
    return reinterpret_cast<Value*>(data);
  }
  // A negative dimension counts from the end.
  int32_t size(int32_t dimension) const { return shape[dimension < 0 ? rank + dimension : dimension]; }
  int64_t stride(int32_t dimension) const { return strides[dimension < 0 ? rank + dimension : dimension]; }
  int64_t elements() const;
  int32_t element_bytes() const;

  // Says "`name` must <rule>", and then what the tensor is.
  [[noreturn]] void refuse(const std::string& rule) const;
  void expect(bool condition, const char* rule) const {
    if (!condition) refuse(rule);
  }
  void expect_type(std::initializer_list<Element> types) const;
  void expect_shape(std::initializer_list<int64_t> sizes) const;
  void expect_contiguous(int32_t first_dimension = 0) const;
  // To 16 bytes.
  void expect_aligned() const;
  // Contiguous and aligned.
  void expect_dense() const;
  // A contiguous int32 vector.
  void expect_numbers(int64_t count) const;
  // One or two dimensions of tokens, each with a contiguous row of this shape.
  TokenRows expect_rows(int64_t tokens, std::initializer_list<int64_t> row) const;
  // The same, and every row starts on 16 bytes.
  TokenRows expect_aligned_rows(int64_t tokens, std::initializer_list<int64_t> row) const;
};

// Checks that a factor is positive and finite.
float positive_scale(const char* name, double scale);

}  // namespace katydid::cuda::library
