#pragma once

#include "backends/cuda/primitives.cuh"
#include "ops/latent_ops.h"

namespace katydid::cuda::portable {

// How one channel of a vector of `size` channels turns at a position. Making it reads only the table.
struct ChannelTurn {
  int channel = 0;
  int partner = 0;
  float cosine = 0;
  float signed_sine = 0;

  ChannelTurn() = default;

  __device__ ChannelTurn(const float* table, int position, int size, RotaryPairs pairs, int own)
      : channel(own) {
    const int half = size / 2;
    const bool neighbours = pairs == RotaryPairs::kNeighbours;
    partner = neighbours ? own ^ 1 : own < half ? own + half : own - half;
    const int pair = neighbours ? own / 2 : min(own, partner);
    const float2 angle = reinterpret_cast<const float2*>(table)[int64_t{position} * half + pair];
    cosine = angle.x;
    signed_sine = own < partner ? -angle.y : angle.y;
  }

  __device__ float of(const BFloat16* vector) const {
    return static_cast<float>(vector[channel]) * cosine + static_cast<float>(vector[partner]) * signed_sine;
  }
};

}  // namespace katydid::cuda::portable
