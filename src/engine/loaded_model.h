#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "engine/memory_plan.h"
#include "engine/seam.h"
#include "engine/speculation/drafter.h"
#include "models/model.h"
#include "text/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {

// Everything that start-up makes. Later members use earlier ones, and so are destroyed first.
struct LoadedModel {
  // `wrap` may be empty.
  LoadedModel(const EngineOptions& settings, const EngineSeam::WrapBackend& wrap);

  EngineOptions options;
  std::unique_ptr<Backend> backend;
  std::optional<Model> model;
  MemoryPlan plan;
  std::optional<ModelRunner> runner;
  Forward forward;
  std::unique_ptr<Drafter> drafter;  // optional

  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  EngineInfo info;

  // Checks the checkpoint `name` against this model, and returns what puts its weights in place.
  std::function<void()> prepare_update(const std::string& name);

 private:
  std::optional<Model> outline_;  // never loaded, to compare updates with
};

}  // namespace katydid
