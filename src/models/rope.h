#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace katydid {

class Config;

// What a family assumes where its config is silent.
struct RopeDefaults {
  double theta = 10000;
  std::optional<double> rotary_fraction;  // only for a family that may turn part of a head
  std::string_view scaling;               // as JSON
  std::optional<int32_t> original_positions;
};

// Rotary position embedding, with any scaling worked in.
struct Rope {
  std::vector<float> frequencies;  // radians for each position, of each pair of channels
  double magnitude = 1;            // multiplies both queries and keys
  double softmax_gain = 1;         // multiplies the scores of latent attention, rotated or not
  int32_t context_limit = 0;
  // For longrope: what a model uses instead in sequences of more than `short_context` tokens.
  std::vector<float> long_frequencies;
  int32_t short_context = 0;

  int32_t rotary_size() const { return static_cast<int32_t>(2 * frequencies.size()); }
};

// Reads rope_parameters, or the older rope_theta and rope_scaling. `positions` is max_position_embeddings.
Rope read_rope(const Config& config, int32_t head_size, int32_t positions, const RopeDefaults& defaults = {});

// The same where layers with a window have their own: a section of rope_parameters for each type of layer, or
// the older rope_local_base_freq.
Rope read_rope_of_layers(const Config& config, bool sliding, int32_t head_size, int32_t positions,
                         double default_theta);

// Fills whole rows of Attention::rotary_table, from that of `first_position` on.
void fill_rotary_table(const Rope& rope, int32_t first_position, std::span<float> rows);

}  // namespace katydid
