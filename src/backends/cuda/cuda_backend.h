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
  // How many ranks use this GPU. Each keeps to its share of the multiprocessors wherever its blocks wait.
  int32_t sharers = 1;
};

// For a process that will drive several ranks, before any other CUDA call. Otherwise CUDA loads a kernel on
// first use, and may then wait for another that in turn waits for this rank.
void prepare_cuda_for_ranks();

// Why no CUDA backend can be made (no CUDA in this build, no driver, no GPU, too old a GPU), if none can.
std::optional<std::string> cuda_obstacle(int32_t device_index = 0);

std::unique_ptr<Backend> make_cuda_backend(const CudaOptions& options);

}  // namespace katydid
