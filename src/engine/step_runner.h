#pragma once

#include <cstdint>
#include <span>

#include "ops/batch.h"

namespace katydid {

// What runs one scheduler's batches, on however many ranks. The calls are Backend's, with its rules.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  virtual void launch(const Batch& batch) = 0;
  virtual void supply_masks(std::span<const uint32_t> masks) = 0;
  virtual StepResult collect() = 0;
};

}  // namespace katydid
