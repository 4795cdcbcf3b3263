#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "tests/backends/matrix.h"

namespace katydid::testing {

// Test data in one backend's memory. Every allocation has a guard zone on each side, and whatever is not
// given a value is poisoned: all its bits are set, which is NaN in every type.
class Rig {
 public:
  explicit Rig(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  void* poisoned(size_t bytes);
  // These two have the activation type unless given another.
  Tensor output(int32_t rows, int32_t columns, std::optional<DType> type = std::nullopt);
  Tensor input(const Matrix& matrix, std::optional<DType> type = std::nullopt);
  // The matrix's rows in the given order, where -1 stands for a poisoned row.
  Tensor input_rows(const Matrix& matrix, const std::vector<int32_t>& order,
                    std::optional<DType> type = std::nullopt);
  // Replaces all that a tensor holds.
  void write(const Tensor& tensor, const Matrix& matrix, const std::vector<int32_t>& order) const;
  const float* vector(const Matrix& matrix) { return input(matrix, DType::kFloat32).as<float>(); }
  const Weight* pack(const HostWeight& weight);
  const Weight* pack(const RandomWeight& weight) { return pack(weight.host()); }

  // Both throw if any guard zone has been written.
  void check_guards() const;
  Matrix read(const Tensor& tensor) const;

  // [rows, blocks] for an FP8 tensor, and otherwise empty.
  Matrix read_scales(const Tensor& tensor) const;
  // For each row, whether all of it is still poisoned, any scales included.
  std::vector<bool> poisoned_rows(const Tensor& tensor) const;
  bool still_poisoned(const void* data, size_t bytes) const;

  StepResult step(const Batch& batch, const Forward& forward) const;

  // Runs a step of one op.
  template <typename Op>
  StepResult run(const Batch& batch, const Op& op) const {
    return step(batch, [&](const StepShape& /*shape*/) { backend_.run(op); });
  }

 private:
  struct Allocation {
    Buffer buffer;
    size_t bytes;
  };

  Backend& backend_;
  std::vector<Allocation> allocations_;
  std::vector<std::unique_ptr<Weight>> weights_;
};

inline Tensor first_rows(Tensor tensor, int32_t rows) {
  tensor.rows = rows;
  return tensor;
}

// Room for plain_batch(tokens).
Capacity plain_capacity(int32_t tokens, int32_t slots = 1, int32_t vocabulary = 64);

// One new sequence of token 0, for ops that ask nothing of the batch but its size.
Batch plain_batch(int32_t tokens);

// Adds a sequence to the batch, with as many of `pages` as it needs.
void add_sequence(Batch& batch, int32_t past_tokens, const std::vector<int32_t>& tokens,
                  const std::vector<int32_t>& pages, int32_t page_size);

// One-token sequences with nothing to sample: a step that a backend may pad and replay.
Batch decode_batch(int32_t sequences);

// A batch with a one-token sequence for each of `rows`, whose token_row it fills in.
Batch sampling_batch(std::vector<SamplingRow> rows);

// Random angles. The values are exact in BF16, so a rotation in FP32 rounds just as one in double does.
Matrix random_rotary_table(int32_t context, int32_t rotary_size);

}  // namespace katydid::testing
