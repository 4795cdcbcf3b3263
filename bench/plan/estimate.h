#pragma once

#include <optional>

#include "backends/cuda/known_gpus.h"
#include "bench/profile/steps.h"
#include "engine/loaded_model.h"

namespace katydid::bench {

class Tracer;

inline constexpr int32_t kGpusPerMachine = 8;

// What joins so many ranks, as far as is assumed. None of it has been measured.
struct Links {
  Links(const KnownGpu& gpu, int32_t ranks);

  double latency = 0;  // seconds for each collective
  double rate = 0;     // bytes that a rank sends in a second
};

// Finds a model's small files and its draft's, and fetches no weights.
ModelFiles find_config_files(const EngineOptions& options);

// The first rank of the options' layout, started as the engine starts it, but on a stand-in for the GPU.
class RankEstimate {
 public:
  // Unless it is `linked`, it runs by itself, as in a profile. Throws what a start on that GPU would.
  RankEstimate(const EngineOptions& options, const KnownGpu& gpu, const ModelFiles& files, bool linked);

  const MemoryPlan& plan() const { return loaded_.plan; }
  const EngineInfo& info() const { return loaded_.info; }
  // All that is in use on the GPU, the driver's own memory included.
  size_t used_bytes() const;

  // The roofline: each op at the peak rate of the memory or of the arithmetic, whichever takes longer, and
  // then the links. Nothing if the step does not fit the plan.
  std::optional<double> step_seconds(const StepCase& step);

 private:
  KnownGpu gpu_;
  bool linked_;
  LoadedModel loaded_;
  Tracer* tracer_;
};

}  // namespace katydid::bench
