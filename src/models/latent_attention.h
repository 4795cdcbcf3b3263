#pragma once

#include <cstdint>
#include <optional>

#include "models/layers.h"

namespace katydid {

// What a family assumes where its config is silent.
struct LatentDefaults {
  int32_t heads = 128;
  int32_t query_rank = 1536;
  int32_t key_size = 128;  // without the rotated channels
  int32_t value_size = 128;
  int32_t index_heads = 0;  // 0 for a family whose attention is dense
  bool index_rotates_neighbours = false;
};

// What a config says of all its latent layers.
struct LatentSettings {
  Extent hidden;
  Extent heads;
  std::optional<Extent> query_rank;  // without one, queries come straight from the input
  Extent rank;
  Extent rotary_size;
  Extent queries;          // all the heads' channels, in units of a head
  Extent keys_and_values;  // likewise
  Extent values;           // likewise
  int32_t top_k = 0;       // 0 is dense, and has no indexer
  Extent index_heads;
  Extent index_size;
  Extent index_queries;
  RotaryPairs pairs = RotaryPairs::kNeighbours;
  RotaryPairs index_pairs = RotaryPairs::kHalves;
  double epsilon = 0;
  const RotaryTable* rotary_table = nullptr;
};

// Refuses what no backend can run, and declares the rotary table. `positions` is max_position_embeddings.
LatentSettings read_latent_settings(const Config& config, const Loader& root, const LatentDefaults& defaults,
                                    const Extent& hidden, int32_t positions, double epsilon);

// Multi-head latent attention: one projection of the input, the op LatentAttention, and o_proj.
class LatentLayer final : public StatefulSublayer {
 public:
  // A sparse layer that is not `indexed` attends to the tokens that the last indexed one selected.
  LatentLayer(const Loader& module, const LatentSettings& settings, bool indexed);

  // All of `forward` after the first projection, whose output is [token_rows, projected_columns()].
  void attend(Step& step, const Tensor& input, const Tensor& projected, const Tensor& out) const;
  int32_t projected_columns() const { return first_.weight->outputs(); }
  std::vector<const Matrix*> adaptable() const override { return {first_.weight, out_.weight}; }

 private:
  struct IndexerParts {
    const Matrix* key_and_weights = nullptr;
    const Matrix* query = nullptr;
    Norm key_norm;
    RotaryPairs pairs = RotaryPairs::kHalves;
    int32_t state = 0;
  };

  DType own_input_type(const Step& step) const override;
  void forward_own(Step& step, const Tensor& input, const Tensor& out) const override;

  LatentShape shape_;
  RotaryPairs pairs_;
  const RotaryTable* rotary_table_;
  float scale_;
  int32_t state_;
  Projection first_;
  Norm query_norm_;  // optional, with query_up_
  const Matrix* query_up_ = nullptr;
  Norm latent_norm_;
  const Matrix* key_up_ = nullptr;
  const Matrix* value_up_ = nullptr;
  Projection out_;
  std::optional<IndexerParts> indexer_;
};

}  // namespace katydid
