#pragma once

#include <functional>
#include <memory>

#include "katydid/engine.h"
#include "ops/backend.h"

namespace katydid {

// Lets a test stand between an engine and its device. See tests/support/scripted_backend.h.
struct EngineSeam {
  using WrapBackend = std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend>)>;

  // Here EngineOptions::overlap applies to the CPU too, so that it can be tested without a GPU.
  static Engine start(const EngineOptions& options, const WrapBackend& wrap);
};

}  // namespace katydid
