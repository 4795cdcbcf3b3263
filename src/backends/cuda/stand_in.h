#pragma once

#include <memory>

#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/known_gpus.h"

namespace katydid {

struct StandInOptions {
  KnownGpu gpu;
  CudaOptions cuda;
  bool linked = false;  // to other ranks, which takes memory
  // What dummy weights of four or eight bits leave out of the checkpoint's form.
  bool zero_points = false;
  bool float4_codes = false;
};

// Counts the memory that the CUDA backend would take on a GPU, and needs neither one nor CUDA. It computes
// nothing, and its addresses lead nowhere. Workspaces of a few megabytes are only estimated.
std::unique_ptr<Backend> make_cuda_stand_in(const StandInOptions& options);

}  // namespace katydid
