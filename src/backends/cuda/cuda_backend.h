#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace katydid {

struct CudaOptions {
  int32_t device_index = 0;
  // No step of more tokens replays a graph; 0 turns graphs off.
  int32_t max_graph_batch = 512;
  // Keeps to the kernels that every supported GPU has, so that a newer one can test them.
  bool portable_only = false;
  // A token's results never depend on the rest of its batch, nor on how its sequence was cut into steps.
  bool deterministic = false;
  // Lets a kernel start before the last has ended. A result that changes with this shows a race.
  bool overlap_launches = true;
};

// Why no CUDA backend can be made (no CUDA in this build, no driver, no GPU, too old a GPU), if none can.
std::optional<std::string> cuda_obstacle(int32_t device_index = 0);

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options);

}  // namespace katydid
