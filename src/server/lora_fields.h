#pragma once

#include <memory>
#include <string>

#include "server/fields.h"
#include "server/protocol.h"

namespace katydid::server {

// The adapter that a request's `lora_path` or `model` names, or null for the model alone. Throws
// InvalidRequest where a name that may mean an adapter fits none.
std::shared_ptr<const Adapter> read_adapter_choice(const Field& lora_path, const Field& model,
                                                   const Engine& engine, const ServingOptions& options);

// Throws InvalidRequest for a name by which requests mean the model itself.
void check_adapter_name(const std::string& name, const EngineOptions& engine, const ServingOptions& options);

}  // namespace katydid::server
