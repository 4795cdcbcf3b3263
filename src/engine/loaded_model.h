#pragma once

#include <cstddef>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/peak_rate.h"
#include "engine/memory_plan.h"
#include "engine/ranks/seats.h"
#include "engine/seam.h"
#include "models/adapters/adapter_weights.h"
#include "models/drafts/draft_source.h"
#include "models/model.h"

namespace katydid {

// What all the ranks of a process read.
struct ModelFiles {
  std::filesystem::path folder;
  std::filesystem::path draft_folder;  // empty unless the draft has a checkpoint of its own
  DraftSource draft;
  std::optional<AdapterRoom> adapter_room;
};

// One rank's share of its device's memory, once the weights are in it.
struct MemoryOffer {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
  size_t weight_bytes = 0;
};

// One rank's share of a model, on its device. Later members use earlier ones, and so are destroyed first.
struct LoadedModel {
  // Goes through every stage alone, with the whole device. Of a layout with several ranks it is the one
  // named, and its steps leave the others' parts out. `wrap` may be empty.
  LoadedModel(const EngineOptions& settings, const EngineSeam::WrapBackend& wrap, int32_t rank = 0);

  // Only opens the device. The stages follow in this order; the const ones are needed once in a process.
  LoadedModel(const EngineOptions& settings, const Seat& place, const EngineSeam::WrapBackend& wrap);
  ModelFiles find_files() const;
  // Makes `model`, and refuses one that is not supported or cannot fit.
  void declare(const ModelFiles& files);
  void fetch_draft_weights(ModelFiles& files) const;
  void load_weights(const ModelFiles& files);
  MemoryOffer memory() const;
  // Sets `plan` and `info`.
  void plan_within(const MemoryOffer& offer);
  void reserve();
  void allocate();
  void warm_up();

  void log_plan() const;
  // The message of an error, with the name of the rank if there are several.
  std::string blame(int32_t replica, const std::exception& error) const;

  // The folder of the checkpoint `name`, whose config must call for the same arithmetic as this model's.
  std::filesystem::path find_update(const std::string& name) const;
  // Checks its tensors, and returns what puts them in place.
  std::function<void()> prepare_update(const std::filesystem::path& folder);

  EngineOptions options;
  Seat seat;
  std::unique_ptr<Backend> backend;
  PeakRate peak_rate;  // of a GPU
  std::optional<Model> model;
  MemoryPlan plan;
  std::optional<ModelRunner> runner;
  Forward forward;
  EngineInfo info;  // but for what the tokenizer and generation_config.json add

 private:
  std::optional<Model> outline_;  // never loaded, to compare updates with
};

}  // namespace katydid
