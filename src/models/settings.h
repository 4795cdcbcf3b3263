#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "models/shard.h"
#include "ops/ops.h"

// Readers for the settings that most families have. Each refuses, by name, a value that no backend can run.

namespace katydid {

Extent read_extent(const Config& config, std::string_view key, int32_t fallback);

Activation read_activation(const Config& config, std::string_view key, std::string_view fallback);

struct Heads {
  Extent query;      // all the query heads' channels, in units of a head
  Extent key_value;  // likewise
  Extent size;       // one head's channels
};

// Takes the numbers of heads, and the channels of each.
Heads make_heads(const Config& config, const Extent& query, const Extent& key_value, const Extent& size);

// The channels of all the heads, in units of a head.
Extent channels_of(const Config& config, const Extent& heads, const Extent& size);

// A layer's entry in a list that has one for each, or nothing if there is no such list. Refuses an entry that
// is not among those `supported`.
std::optional<std::string> read_layer_entry(const Config& config, std::string_view key, int32_t layer,
                                            const std::vector<std::string_view>& supported);

// The size of a head where the config gives none.
Extent derived_head_size(const Extent& hidden, const Extent& query_heads);

}  // namespace katydid
