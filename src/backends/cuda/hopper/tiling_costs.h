#pragma once

namespace katydid::cuda::hopper {

// The constants of the cost model, in microseconds and bytes a microsecond, as `fit-tilings` finds them.
struct TilingCosts {
  // One slab of a tile takes the longest of its arithmetic, its loads, and its share of one load's latency.
  double wide_product = 1.32e-05;   // for each sum
  double narrow_product = 2.8e-05;  // likewise
  double scaling = 4.1e-06;         // likewise, for FP8
  double weight_row = 0.00117;      // which wgmma reads from shared memory however few the tokens are
  double coded_product = 2.44e-05;  // for each sum, beside the widening of
  double coded_row = 0.00118;       // each coded row
  double thin_product = 3.94e-05;   // the same two for a thin tile
  double thin_row = 0.000249;
  double slab_overhead = 0.0497;
  double multiprocessor_rate = 9.32e+04;
  double cache_rate = 7.59e+06;
  double load_latency = 1.41;

  // Turning a tile's sums into outputs.
  double finish = 0.763;
  double direct_store = 2.94e-05;    // for each sum
  double gathered_store = 0.000108;  // likewise
  double split_start = 0.351;
  double split = 0.0317;             // for each block of the cluster
  double split_exchange = 0.000124;  // for each sum that moves between blocks
  double block_start = 3.4;          // of a block that takes another's place

  // Once for the whole GEMM.
  double late_start = 0.691;  // when the next kernel finds no room to fetch its weights early
  // Factors on the last finish: as it adds to the blocks' own work, and to memory's when the next kernel has
  // room.
  double finish_after_work = 1.87;
  double finish_after_memory = 0.813;
  // A factor on memory's time when two blocks may land on one multiprocessor though others are free.
  double uneven_placement = 1.13;
};

}  // namespace katydid::cuda::hopper
