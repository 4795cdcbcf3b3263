#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "katydid/adapters.h"
#include "models/adapters/adapter_weights.h"

namespace katydid {

struct LoadedAdapter final : Adapter {
  explicit LoadedAdapter(AdapterSource from) : Adapter(std::move(from)), pinned(source().pinned) {}

  uint64_t engine = 0;  // the number of its AdapterRegistry
  uint64_t number = 0;  // from 1, and never given twice by one engine, whatever the name
  AdapterWeights weights;
  std::atomic<bool> pinned;  // until it is unloaded
};

}  // namespace katydid
