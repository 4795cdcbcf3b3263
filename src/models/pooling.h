#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "ops/ops.h"

namespace katydid {

// What is asked of a model beside its config.json, about how a text becomes one vector.
struct PoolingSettings {
  bool wanted = false;             // even of a model that could generate
  std::optional<Pooling> pooling;  // by default an encoder's first token, and a decoder's last
  bool normalise = true;           // embeddings, to length 1
  bool lower_case = false;         // the text, before it is tokenized
  std::optional<int32_t> max_length;
};

// Reads the files of sentence-transformers, if the folder has them, and refuses a module that is not
// implemented.
PoolingSettings read_pooling_settings(const std::filesystem::path& folder);

}  // namespace katydid
