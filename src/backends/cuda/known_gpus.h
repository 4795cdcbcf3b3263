#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backends/cuda/peak_rate.h"

namespace katydid {

// A GPU as its maker describes it, for planning without one.
struct KnownGpu {
  std::string_view name;     // as --gpu spells it
  std::string_view product;  // words of the name that the driver gives
  double gibibytes = 0;      // that CUDA can use
  double memory_rate = 0;    // bytes a second
  double link_rate = 0;      // to the machine's other GPUs, in each direction
  int32_t major = 0;
  int32_t minor = 0;
  int32_t multiprocessors = 0;
  double hertz = 0;         // at most
  bool peer_access = true;  // whether several can reach each other's memory

  size_t total_bytes() const { return static_cast<size_t>(gibibytes * (1 << 30)); }
  PeakRate peak_rate() const { return peak_rate_of(major, minor, multiprocessors, hertz, true); }
};

// Takes either case. Fails, listing the names, if there is no such GPU.
const KnownGpu& gpu_named(std::string_view name);
// From Backend::description and its memory. Null if it is not known.
const KnownGpu* gpu_described_as(std::string_view description, size_t total_bytes);

}  // namespace katydid
