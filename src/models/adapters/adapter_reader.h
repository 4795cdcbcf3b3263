#pragma once

#include <filesystem>

#include "base/dtype.h"
#include "models/adapters/adapter_weights.h"

namespace katydid {

class AdapterSlots;

// Reads a PEFT adapter, or fails with the reason why it does not fit the slots. The files are not needed
// afterwards. With `dummy`, one that has only its config gets random weights.
AdapterWeights read_adapter(const std::filesystem::path& folder, const AdapterSlots& slots, DType type,
                            bool dummy = false);

}  // namespace katydid
