// What AVX-512 BF16 and AMX add to the kernels for VNNI.

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/coded_amx.h"
#include "backends/cpu/kernels/paired_linear.h"

namespace katydid::KATYDID_SIMD {

template <int32_t kParts>
constexpr ProductKernels kDotProducts = {.max_tile_rows = kMaxPairedRows<kParts>,
                                         .input_bytes = kParts * sizeof(uint16_t),
                                         .tile_row = tile_paired_row<kParts>,
                                         .multiply = multiply_pairs<kParts>};

constinit const ProductKernels kPairs = kDotProducts<1>;
constinit const ProductKernels kExactPairs = kDotProducts<3>;

constinit const ProductKernels kAmxPairs = {.max_tile_rows = 2 * amx::kMaxRows,
                                            .input_bytes = kAmxParts * sizeof(uint16_t),
                                            .tile_row = tile_paired_row<kAmxParts>,
                                            .multiply = multiply_pairs_with_amx};

constinit const ProductKernels kAmxCodes = {
    .max_tile_rows = amx::kMaxRows, .tile_row = tile_coded_row, .multiply = multiply_coded_with_amx};

}  // namespace katydid::KATYDID_SIMD
