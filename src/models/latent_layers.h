#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "checkpoint/config.h"
#include "checkpoint/quantization.h"
#include "models/model.h"

namespace katydid {

class LatentLayer;
class Step;

// A model's first few attention layers with dummy weights, to be run by themselves: for timing.
class LatentLayers {
 public:
  // Override num_attention_heads in `config` for one rank's share. `quantization` alone decides what is FP8:
  // at_load for the weights, and float8_cache. `context` is the longest sequence that will be run.
  LatentLayers(const Config& config, const Quantization& quantization, int32_t count, Backend& backend,
               int32_t context);

  // Its latent_shape belongs in the backend's Capacity.
  const ModelFacts& facts() const { return model_.facts(); }
  int32_t hidden() const;
  int32_t projected_columns() const;
  size_t arena_bytes(int32_t token_rows) const;

  struct Operands {
    void* arena = nullptr;
    std::span<const Buffer> states;  // for each of facts().states, its bytes for all the cache's tokens
    Tensor input;                    // [token_rows, hidden]
    Tensor projected;  // [token_rows, projected_columns], optional: stands in for the first projection
    Tensor out;        // [token_rows, hidden]
  };

  // Issues one layer's ops, within a Forward. Tensors have the activation type.
  void forward(int32_t index, const Operands& operands) const;

 private:
  const LatentLayer& layer(int32_t index) const;
  void run(Step& step, int32_t index, const Operands& operands) const;

  Model model_;
  Backend& backend_;
};

}  // namespace katydid
