#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels.h"
#include "ops/weight.h"

namespace katydid {

// Sets the depth, the stride and the `coded` of a coded weight's panels.
void lay_out_coded_panels(const HostWeight& source, int32_t lanes, Panels& panels);

// `index` runs on through the experts.
void pack_coded_panel(const HostWeight& source, const Panels& panels, int32_t lanes, int32_t index,
                      std::byte* out);

// out += the first `columns` of a row, of a weight that is not gated.
void add_coded_row(const Panels& panels, int32_t lanes, int32_t row, int32_t columns, float* out);

}  // namespace katydid
