#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "ops/weight.h"

namespace katydid {

// A layout that the model cannot take.
class LayoutError : public Error {
 public:
  using Error::Error;
};

template <typename... Arguments>
[[noreturn]] void refuse_layout(fmt::format_string<const Arguments&...> pattern,
                                const Arguments&... arguments) {
  throw LayoutError(formatted(pattern, arguments...));
}

// How a weight, [outputs, inputs], is divided among ranks. Heads go to those of one attention group.
enum class Shard : uint8_t {
  kReplicated,
  kHeads,       // outputs, by whole heads; where heads are fewer than ranks, neighbours hold the same one
  kHeadInput,   // inputs, by whole heads, so that each rank computes a partial sum
  kOutput,      // outputs, evenly
  kInput,       // inputs, evenly, likewise for a partial sum
  kVocabulary,  // outputs, in equal shares but for a shorter last one
};

constexpr bool cuts_inputs(Shard shard) { return shard == Shard::kInput || shard == Shard::kHeadInput; }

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

// The part of a divided dimension that `rank` holds. Throws a LayoutError when it cannot be divided.
Range share_of(const Extent& extent, Shard shard, Rank rank);

// Whether a part of a dimension can keep the scales that the whole has for each `block`.
constexpr bool fits_blocks(Range part, int32_t block) {
  return part.first % block == 0 || part.first % block + part.size <= block;
}

// A view of part of a stored or dummy matrix that is not coded. Fails, naming the tensor, where its scales
// would not line up.
HostMatrix slice(HostMatrix whole, Range rows, Range columns, std::string_view name);

}  // namespace katydid
