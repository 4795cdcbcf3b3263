#pragma once

#include <map>

#include "checkpoint/safetensors.h"
#include "models/parameters.h"
#include "models/stored_codes.h"
#include "models/stored_matrix.h"

namespace katydid {

struct Match {
  const StoredTensor* tensor = nullptr;
  HostMatrix whole;                         // all the source's sections; a vector is one column
  const StoredTensor* exponents = nullptr;  // of MXFP4
  std::optional<StoredCodes> codes;         // in place of `whole`
  // Where it is not empty, row i of each section is the stored row_order[i]; see is_widened_for_cut.
  std::span<const int32_t> row_order;

  // Some rows of one section, in the columns that this rank keeps.
  HostMatrix part(const Source& source, Range rows, UnpackedCodes& owner) const;

  std::span<const int32_t> column_order() const {
    return codes ? codes->column_order() : std::span<const int32_t>();
  }
};

struct Matches {
  std::map<const Source*, Match> of_source;
  std::map<const StoredTensor*, StoredMatrices> stored;  // owns the scales that the matches point to
  std::map<const Float8Cache*, CacheScales> cache_scales;
};

// Finds the tensor of every source. Fails when one is missing or has the wrong shape or type, and when the
// checkpoint holds a weight of the model that the config does not call for.
Matches match_tensors(const Parameters& parameters, Safetensors& tensors);

}  // namespace katydid
