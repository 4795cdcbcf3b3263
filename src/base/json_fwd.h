#pragma once

#include <nlohmann/json_fwd.hpp>

namespace katydid {

// Ordered, because key order reaches the model through chat templates.
using Json = nlohmann::ordered_json;

}  // namespace katydid
