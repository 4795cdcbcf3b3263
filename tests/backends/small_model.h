#pragma once

#include <cstdint>
#include <vector>

#include "tests/backends/rig.h"

namespace katydid::testing {

// One decoder layer between an embedding and a tied head: every op, wired together as a model wires them.
class SmallModel {
 public:
  static constexpr int32_t kVocabulary = 333;
  static constexpr int32_t kSlots = 40;
  static constexpr int32_t kContext = 320;

  // Reserves the backend. The cache has room for kSlots whole contexts.
  SmallModel(Backend& backend, int32_t page_size, int32_t window = 0, bool float8_cache_and_sinks = false);
  SmallModel(const SmallModel&) = delete;
  SmallModel& operator=(const SmallModel&) = delete;

  const Forward& forward() const { return forward_; }

  // Those of the last step, as they were before Sample.
  Matrix logits(int32_t rows) const { return rig_.read(first_rows(kept_logits_, rows)); }

  bool cache_untouched() const { return rig_.still_poisoned(attention_.cache, cache_bytes_); }

  // A page table for each slot.
  static std::vector<std::vector<int32_t>> shuffled_tables(int32_t page_size, uint64_t seed);

 private:
  void run(const StepShape& shape);

  Rig rig_;
  Forward forward_ = [this](const StepShape& shape) { run(shape); };
  const Weight* embedding_;
  const Weight* qkv_;
  const Weight* gate_up_;
  const Weight* down_;
  const float* gain_;
  size_t cache_bytes_;
  Attention attention_;
  Tensor residual_;
  Tensor normed_;
  Tensor inner_;
  Tensor pending_;
  Tensor gathered_;
  Tensor logits_;
  Tensor kept_logits_;
};

}  // namespace katydid::testing
