// Compiled once for each instruction set.

#include "backends/cpu/kernels.h"

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/coded_linear.h"
#include "backends/cpu/kernels/delta.h"
#include "backends/cpu/kernels/indexer.h"
#include "backends/cpu/kernels/latent.h"
#include "backends/cpu/kernels/linear.h"
#include "backends/cpu/kernels/low_rank.h"
#include "backends/cpu/kernels/rows.h"

namespace katydid::KATYDID_SIMD {

constinit const Kernels kKernels = {
    .lanes = kLanes,
    .narrow = narrow,
    .floats = {.max_tile_rows = kMaxTileRows, .tile_row = tile_row, .multiply = multiply},
    .codes = {.max_tile_rows = kMaxCodedTileRows, .tile_row = tile_coded_row, .multiply = multiply_coded},
    .add_norm = add_norm,
    .add_scaled = add_scaled,
    .shrink_row = shrink_row,
    .expand_row = expand_row,
    .activate_row = activate_row,
    .cache_token = cache_token,
    .attend = attend,
    .cache_latent = cache_latent,
    .cache_index_key = cache_index_key,
    .make_index_panels = make_index_panels,
    .score_index_keys = score_index_keys,
    .attend_latent = attend_latent,
    .merge_latent = merge_latent,
    .run_delta = run_delta,
    .largest = largest,
    .select_at_least = select_at_least,
    .exponentiate = exponentiate};

}  // namespace katydid::KATYDID_SIMD
