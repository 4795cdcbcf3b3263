#pragma once

#include <cstdint>
#include <span>

#include "ops/batch.h"

namespace katydid {

struct AdapterWeights;

// What runs one scheduler's batches, on however many ranks. The calls are Backend's, with its rules.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  virtual void launch(const Batch& batch) = 0;
  virtual void supply_masks(std::span<const uint32_t> masks) = 0;
  virtual StepResult collect() = 0;
  // For the steps that are launched from now on. It waits for the earlier ones to run.
  virtual void place_adapter(int32_t slot, const AdapterWeights& weights) = 0;
};

}  // namespace katydid
