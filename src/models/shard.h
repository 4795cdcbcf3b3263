#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ops/weight.h"

namespace katydid {

// How a weight, [outputs, inputs], is divided among the ranks of a tensor-parallel group.
enum class Shard : uint8_t {
  kReplicated,
  kHeads,       // outputs, by whole heads; where heads are fewer than ranks, neighbours hold the same one
  kOutput,      // outputs, evenly
  kInput,       // inputs, evenly, so that each rank computes a partial sum
  kVocabulary,  // outputs, as evenly as their number allows
};

struct Rank {
  int32_t index = 0;
  int32_t count = 1;
};

// A dimension of a tensor, which remembers the settings behind it for error messages.
struct Extent {
  int32_t size = 0;
  std::string origin;  // "hidden_size 4096"
  int32_t unit = 1;    // no rank gets a fraction of this: a head's size, say
};

struct Range {
  int32_t first = 0;
  int32_t size = 0;
};

// The part of a divided dimension that `rank` holds. Fails when it cannot be divided.
Range share_of(const Extent& extent, Shard shard, Rank rank);

// A view of part of a stored or dummy matrix. Fails, naming the tensor, where FP8 scales would not line up.
HostMatrix slice(HostMatrix whole, Range rows, Range columns, std::string_view name);

}  // namespace katydid
