#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/quantization.h"
#include "models/model.h"

namespace katydid::testing {

// What makes a driver one of several ranks, or gives its model a draft network or a pooling.
struct DriverExtras {
  Placement placement;
  Communicator* ranks = nullptr;
  const DraftSource* draft = nullptr;
  Safetensors* draft_tensors = nullptr;
  PoolingSettings pooling;
};

// Runs a model on a few sequences at once, with no scheduler. Each has a slot and its own scattered pages.
// Of four attention groups, the first three sequences leave the second idle.
class ModelDriver {
 public:
  // Consecutive tokens of one sequence.
  struct Piece {
    int32_t sequence = 0;
    int32_t first = 0;
    std::span<const int32_t> tokens;
  };

  ModelDriver(std::unique_ptr<Backend> backend, const Config& config, Safetensors* tensors, int32_t sequences,
              int32_t context, const Quantization& quantization = {}, const DriverExtras& extras = {});

  const Model& model() const { return model_; }
  void reload(Safetensors& tensors) { model_.prepare_reload(tensors, *backend_)(); }

  // Each of these is one step.

  // Fills the cache and asks for no logits.
  void feed(const std::vector<Piece>& pieces);
  // The logits of every token, end to end.
  std::vector<float> logits(const std::vector<Piece>& pieces, int32_t program = 0);
  // The greedy choice after each piece.
  std::vector<ScoredToken> choose(const std::vector<Piece>& pieces);

  // Lets the backend record its graphs, after which `logits` cannot be used.
  void warm_up();

 private:
  Batch batch_of(const std::vector<Piece>& pieces) const;
  StepResult run(const Batch& batch);

  std::unique_ptr<Backend> backend_;
  Model model_;
  Capacity capacity_;
  std::optional<ModelRunner> runner_;
  Communicator* ranks_ = nullptr;
};

}  // namespace katydid::testing
