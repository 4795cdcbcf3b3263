#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace katydid {

class Config;

inline constexpr double kDefaultRopeTheta = 10000;

// Rotary position embedding, with any scaling worked in.
struct Rope {
  std::vector<float> frequencies;  // radians for each position, of each pair of channels
  double magnitude = 1;            // multiplies both queries and keys
  double softmax_gain = 1;         // multiplies the scores of latent attention, rotated or not
  int32_t context_limit = 0;

  int32_t rotary_size() const { return static_cast<int32_t>(2 * frequencies.size()); }
};

// Reads rope_parameters, or the older rope_theta and rope_scaling. `positions` is max_position_embeddings.
Rope read_rope(const Config& config, int32_t rotary_size, int32_t positions,
               double default_theta = kDefaultRopeTheta);

// Fills whole rows of Attention::rotary_table, from that of `first_position` on.
void fill_rotary_table(const Rope& rope, int32_t first_position, std::span<float> rows);

}  // namespace katydid
