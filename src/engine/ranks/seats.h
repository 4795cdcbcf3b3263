#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/placement.h"
#include "katydid/options.h"
#include "ops/backend.h"

namespace katydid {

class Processes;

// Which share of the model a rank has, and of which device.
struct Seat {
  Placement placement;
  bool on_gpu = false;
  int32_t gpu_index = 0;
  int32_t threads = 1;  // on a CPU
  int32_t sharers = 1;  // the ranks that use this GPU, or this machine's memory
};

// For `count` ranks, numbered through all replicas from `first` on. With `processes`, they all call it.
std::vector<Seat> choose_seats(const EngineOptions& options, int32_t first, int32_t count,
                               Processes* processes = nullptr);

std::unique_ptr<Backend> open_device(const EngineOptions& options, const Seat& seat);

}  // namespace katydid
