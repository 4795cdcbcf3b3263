#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "base/format.h"
#include "tests/backends/backends.h"
#include "tests/backends/rig.h"

namespace katydid::testing {

// Holds a backend to the reference, through the Backend interface alone.
class Conformance : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped()) backend_ = GetParam().make();
  }

  void reserve(const Capacity& capacity) {
    backend_->reserve(capacity);
    reference_->reserve(capacity);
  }

  double activation_roundoff() const { return roundoff(backend_->activation_type()); }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Backend> reference_ = make_reference_backend();
};

inline ::testing::AssertionResult agrees(const Matrix& actual, const Matrix& expected,
                                         const Tolerance& tolerance = {}) {
  const std::string wrong = differences(actual, expected, tolerance);
  return wrong.empty() ? ::testing::AssertionSuccess() : ::testing::AssertionFailure() << wrong;
}

}  // namespace katydid::testing
