#pragma once

#include <memory>

#include "models/layers.h"

namespace katydid {

// The heads of the gated delta rule. Channels are in units of a head.
struct DeltaHeads {
  Extent key_channels;
  Extent value_channels;
  Extent value_heads;
  Extent value_size;
  Extent taps;

  int32_t key_heads() const { return key_channels.size / key_channels.unit; }
};

// Reads the settings whose names start with linear_, and refuses what no backend can run.
DeltaHeads read_delta_heads(const Config& config);

// How a checkpoint holds the projections of a layer's input.
enum class DeltaInputs : uint8_t {
  kApart,      // in_proj_qkv, in_proj_z, in_proj_b and in_proj_a
  kByKeyHead,  // in_proj_qkvz and in_proj_ba, each with all that belongs to one key head together
};

// Linear attention by the gated delta rule, from the weights within `module`.
std::unique_ptr<Sublayer> linear_attention(const Loader& module, const DeltaHeads& heads, DeltaInputs inputs,
                                           const Extent& hidden, double epsilon);

}  // namespace katydid
