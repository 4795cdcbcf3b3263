#pragma once

#include "models/families/llama_style.h"
#include "models/linear_attention.h"

namespace katydid {

enum class QwenHybrid : uint8_t { kQwen35, kQwen35Moe, kQwen3Next };

// Declares layers of a family in which most have linear attention and the rest gated attention. Its
// multi-token prediction layer is one of the latter.
class QwenHybridLayers {
 public:
  // Takes the whole of config.json, and declares the rotary table.
  QwenHybridLayers(const Config& config, const Loader& root, QwenHybrid family);

  const Config& config() const { return config_; }  // of the language model
  const Extent& hidden() const { return settings_.hidden; }
  // Any of the family's norms of the residual stream.
  Norm norm(const Loader& module, std::string_view name) const;
  // Each adds a layer's two blocks. The index can decide whether it has experts.
  void add_full_layer(const Loader& layer, int32_t index, std::vector<Block>& blocks) const;
  void add_linear_layer(const Loader& layer, int32_t index, std::vector<Block>& blocks) const;

  // The whole language model.
  Decoder build(const Loader& root) const;

 private:
  void add_layer(const Loader& layer, int32_t index, std::unique_ptr<Sublayer> attention,
                 std::vector<Block>& blocks) const;

  Config config_;
  QwenHybrid family_;
  LlamaSettings settings_;
  Heads heads_;
  DeltaHeads delta_heads_;
  const RotaryTable* rotary_table_;
};

}  // namespace katydid
