#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "base/format.h"
#include "tests/backends/backends.h"
#include "tests/backends/rig.h"

namespace katydid::testing {

// For tests whose answers do not come from the same op of the reference.
inline std::vector<BackendChoice> and_the_reference(std::vector<BackendChoice> choices) {
  choices.push_back({.name = "reference"});
  return choices;
}

// Holds a backend to the reference, through the Backend interface alone.
class Conformance : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    backend_ = GetParam().make();
    reference_ =
        make_reference_backend({.float8_input = backend_->is_gpu(),
                                .cache_type = backend_->is_gpu() ? DType::kBFloat16 : DType::kFloat16});
  }

  void reserve(const Capacity& capacity) {
    backend_->reserve(capacity);
    reference_->reserve(capacity);
  }

  double activation_roundoff() const { return roundoff(backend_->activation_type()); }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> reference_;
};

inline ::testing::AssertionResult agrees(const Matrix& actual, const Matrix& expected,
                                         const Tolerance& tolerance = {}) {
  const std::string wrong = differences(actual, expected, tolerance);
  return wrong.empty() ? ::testing::AssertionSuccess() : ::testing::AssertionFailure() << wrong;
}

// Of a tensor in a rig, which if it is FP8 must be a quantisation of something within the tolerance.
inline ::testing::AssertionResult agrees(const Rig& rig, const Tensor& actual, const Matrix& expected,
                                         Tolerance tolerance = {}) {
  const Matrix scales = rig.read_scales(actual);
  if (actual.type == DType::kFloat8) tolerance.float8_scales = &scales;
  return agrees(rig.read(actual), expected, tolerance);
}

}  // namespace katydid::testing
