#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels.h"
#include "ops/batch.h"
#include "ops/host/sampler_slot.h"

namespace katydid {

// Steps 1 to 4 of Sample, a row at a time, in time linear in the vocabulary.
class RowSampler {
 public:
  static size_t scratch_bytes(int32_t vocabulary);

  RowSampler(const Kernels& kernels, int32_t vocabulary, void* scratch);

  ScoredToken sample(const SamplingRow& row, const SamplerSlot& slot, const RowContext& context,
                     const float* logits, std::vector<ScoredToken>& top);

 private:
  // The candidates are the tokens still in the running, in rising order of id.
  void select_candidates(const float* logits, float floor, int32_t top_k);
  void keep_heaviest(double mass);
  int32_t draw(const SamplingRow& row, const float* logits, float largest);

  const Kernels& kernels_;
  int32_t vocabulary_;
  int32_t candidates_ = 0;
  // Each has room for the whole vocabulary.
  float* adjusted_;
  float* values_;  // the candidates' logits
  float* masses_;
  int32_t* tokens_;
  int32_t* undecided_;
};

}  // namespace katydid
