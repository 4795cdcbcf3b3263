#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tests/backends/rig.h"

namespace katydid::testing {

enum class Output : uint8_t {
  kActivations,
  kFloat32,
  kFloat8  // where the weight gets float8_input
};

struct ProductCase {
  const char* name;
  WeightRecipe weight;  // BF16, FP8 or MXFP4, which every backend keeps exactly
  bool bias = false;
  Activation activation = Activation::kNone;
  Output output = Output::kActivations;
};

// A weight in a backend, with the reference's answers for a few input rows through each expert. Those rows
// are repeated at random to fill inputs of any size, so every element is checked at little cost. Their blocks
// differ by orders of magnitude, and each element has a tolerance of its own, so a wrong scale cannot hide.
class Product {
 public:
  Product(Backend& backend, Backend& reference, const ProductCase& test);

  const Weight& weight() const { return *packed_; }

  // An op with poisoned tensors.
  Linear linear(Rig& rig, int32_t rows) const;
  // Fills the groups' input rows, and poisons the rest of the input and all the output.
  void prepare(const Rig& rig, const Linear& op, const std::vector<RowGroup>& groups) const;
  // What is wrong with the output, if anything.
  std::string faults(const Rig& rig, const Linear& op, const std::vector<RowGroup>& groups) const;
  // The same, of a plain Linear at each of these sizes that a CPU would not take too long over.
  std::string faults(Backend& backend, const std::vector<int32_t>& row_counts) const;

 private:
  int32_t source_of(int32_t row) const;
  void set_tolerances(const Matrix& deviations, DType activations);

  ProductCase test_;
  std::unique_ptr<Weight> packed_;
  Matrix inputs_;
  Matrix bias_;
  // Each expert's answers for all of `inputs_` start at a multiple of the stride.
  int32_t expert_stride_ = 0;
  Matrix expected_;
  Matrix allowed_;
};

}  // namespace katydid::testing
