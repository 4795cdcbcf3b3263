#include "backends/cuda/library/argument.h"

#include <algorithm>
#include <span>

#include "base/error.h"

namespace katydid::cuda::library {
namespace {

const char* name_of(Element type) {
  constexpr std::array kNames = {"of another dtype", "float32", "float16", "bfloat16",
                                 "float8_e4m3fn",    "uint8",   "int32",   "int64"};
  return kNames[static_cast<size_t>(type)];
}

template <typename Sizes>
std::string listed(const Sizes& sizes, bool with_any = false) {
  std::string text;
  for (const int64_t size : sizes)
    text += (text.empty() ? "" : ", ") + (with_any && size == kAny ? "any" : std::to_string(size));
  return text;
}

bool ends_with(const Argument& tensor, std::initializer_list<int64_t> sizes) {
  return std::equal(sizes.begin(), sizes.end(), tensor.shape.begin() + (tensor.rank - std::ssize(sizes)),
                    [](int64_t wanted, int32_t size) { return wanted == kAny || wanted == size; });
}

}  // namespace

int64_t Argument::elements() const {
  int64_t count = 1;
  for (int32_t dimension = 0; dimension < rank; ++dimension) count *= shape[dimension];
  return count;
}

int32_t Argument::element_bytes() const {
  constexpr std::array kBytes = {0, 4, 2, 2, 1, 1, 4, 8};
  return kBytes[static_cast<size_t>(type)];
}

void Argument::refuse(const std::string& rule) const {
  reject(name, "`{}` must {}; it is {}, with the shape [{}] and the strides [{}]", name, rule, name_of(type),
         listed(std::span(shape).first(rank)), listed(std::span(strides).first(rank)));
}

void Argument::expect_type(std::initializer_list<Element> types) const {
  if (std::ranges::find(types, type) != types.end()) return;
  std::string names;
  for (const Element allowed : types) names += std::string(names.empty() ? "" : " or ") + name_of(allowed);
  refuse("have the dtype " + names);
}

void Argument::expect_shape(std::initializer_list<int64_t> sizes) const {
  if (rank != std::ssize(sizes) || !ends_with(*this, sizes))
    refuse(formatted("have the shape [{}]", listed(sizes, true)));
}

void Argument::expect_contiguous(int32_t first_dimension) const {
  if (elements() == 0) return;
  int64_t expected = 1;
  for (int32_t dimension = rank - 1; dimension >= first_dimension; expected *= shape[dimension--]) {
    if (strides[dimension] == expected) continue;
    refuse(first_dimension == 0 ? "be contiguous"
                                : formatted("be contiguous from dimension {} on", first_dimension));
  }
}

void Argument::expect_aligned() const {
  expect(reinterpret_cast<uintptr_t>(data) % 16 == 0, "start at a multiple of 16 bytes");
}

void Argument::expect_dense() const {
  expect_contiguous();
  expect_aligned();
}

void Argument::expect_numbers(int64_t count) const {
  expect_type({Element::kInt32});
  expect_shape({count});
  expect_contiguous();
}

TokenRows Argument::expect_rows(int64_t tokens, std::initializer_list<int64_t> row) const {
  const int32_t leading = rank - static_cast<int32_t>(row.size());
  const int64_t count = leading == 2 ? int64_t{shape[0]} * shape[1] : shape[0];
  if (leading < 1 || leading > 2 || !ends_with(*this, row) || (tokens != kAny && count != tokens)) {
    refuse(formatted("have the shape [{}, {}], or that with its first dimension split in two",
                     tokens == kAny ? "tokens" : std::to_string(tokens), listed(row, true)));
  }
  expect_contiguous(leading);
  const int64_t distance = leading == 2 && shape[1] > 1 ? strides[1] : strides[0];
  if (elements() > 0) {
    expect(leading == 1 || shape[0] == 1 || strides[0] == distance * shape[1], "have evenly spaced tokens");
    expect(distance >= elements() / count, "have rows that follow each other");
  }
  expect(count < 1 << 24 && distance <= INT32_MAX,
         "have fewer than 2^24 rows, less than 2^31 elements apart");
  return {static_cast<int32_t>(count), static_cast<int32_t>(distance), leading == 2 ? shape[0] : -1};
}

TokenRows Argument::expect_aligned_rows(int64_t tokens, std::initializer_list<int64_t> row) const {
  const TokenRows rows = expect_rows(tokens, row);
  expect_aligned();
  expect(rows.count <= 1 || int64_t{rows.stride} * element_bytes() % 16 == 0,
         "have rows that are a multiple of 16 bytes apart");
  return rows;
}

float positive_scale(const char* name, double scale) {
  if (!(scale >= 1e-30 && scale <= 1e30))
    reject(name, "`{}` must be positive and finite; it is {}", name, scale);
  return static_cast<float>(scale);
}

}  // namespace katydid::cuda::library
