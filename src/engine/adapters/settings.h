#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "katydid/adapters.h"
#include "models/adapters/adapter_weights.h"

namespace katydid {

// Those that are to be loaded at start.
const std::vector<AdapterSource>& adapter_sources(const EngineOptions& options);

// The folder of its files, which are downloaded if need be.
std::filesystem::path find_adapter(const EngineOptions& options, const AdapterSource& source, bool weights);

// Checks the options, and the config of each adapter that they name. Nothing if adapters are not enabled.
std::optional<AdapterRoom> plan_adapter_room(const EngineOptions& options);

// Throws an InvalidRequest that names the adapter and gives the error as its reason.
[[noreturn]] void refuse_adapter(const AdapterSource& source, const Error& reason);

}  // namespace katydid
