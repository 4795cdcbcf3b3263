#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "katydid/engine.h"
#include "ops/backend.h"

namespace katydid {

class Processes;
class RankHealth;
struct AdapterRoom;

enum class Pause : uint8_t {
  kNone,
  kInPlace,  // running sequences keep their part of the KV cache
  kRetract,  // they go back to the queue
};

// What Katydid's own code may do with an engine, beyond the public API.
struct EngineSeam {
  using WrapBackend = std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend>)>;

  // Lets a test stand between an engine and its device; see tests/support/scripted_backend.h.
  // It is given the ranks' devices in order.
  // Here EngineOptions::overlap applies to the CPU too, so that it can be tested without a GPU.
  // With `free_drafts`, drafts are as long as they can be, whether or not they pay.
  static Engine start(const EngineOptions& options, const WrapBackend& wrap, bool free_drafts = false);

  // In the first of a launcher's processes, while the others are in Ranks::follow.
  static Engine lead(const EngineOptions& options, Processes& processes);

  // For each copy of the model. Their generated_tokens include any drawn past a stop string.
  static std::vector<Statistics> replica_statistics(const Engine& engine);
  static int32_t machines(const Engine& engine);
  static std::shared_ptr<RankHealth> rank_health(const Engine& engine);

  // Why the engine has stopped for good, if it has.
  static std::optional<std::string> failure(const Engine& engine);

  static const EngineOptions& options(const Engine& engine);
  // Null unless adapters are enabled.
  static const AdapterRoom* adapter_room(const Engine& engine);

  // Where the weights in use came from, and their version.
  static WeightUpdate current_weights(const Engine& engine);

  // Whether validating or submitting the request would have to wait for its constraint to be compiled.
  static bool needs_compiling(const Engine& engine, const Request& request);

  // A paused engine runs no steps, but still queues and aborts requests. These do not wait for it.
  static void set_pause(Engine& engine, Pause pause);
  // Whether the engine has done what set_pause last asked.
  static bool pause_settled(const Engine& engine);
};

}  // namespace katydid
