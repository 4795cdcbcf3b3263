#pragma once

#include <cstdint>
#include <span>

#include "ops/weight.h"

namespace katydid {

struct SourceRow {
  const HostMatrix* part = nullptr;  // null for padding
  int32_t row = 0;
};

// The row of a weight whose output a lane of one of a panel's two vectors computes.
inline SourceRow source_row(const HostWeight& source, int32_t lanes, int32_t expert, int32_t panel,
                            int32_t vector, int32_t lane) {
  const size_t parts_each = source.parts.size() / source.experts;
  const auto parts = std::span(source.parts).subspan(expert * parts_each, parts_each);
  if (source.gated) {
    const int32_t row = panel * lanes + lane;
    return row < parts[vector].rows ? SourceRow{&parts[vector], row} : SourceRow{};
  }
  int32_t row = (2 * panel + vector) * lanes + lane;
  for (const HostMatrix& part : parts) {
    if (row < part.rows) return {&part, row};
    row -= part.rows;
  }
  return {};
}

}  // namespace katydid
