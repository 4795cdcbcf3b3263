#pragma once

#include <cuda.h>

#include "backends/cuda/hopper/gemm.h"

namespace katydid::cuda::hopper {

struct GemmArguments {
  CUtensorMap weights;
  CUtensorMap tokens;
  CUtensorMap out;  // only when storing directly
  Gemm gemm;
  Tiling tiling;
  SharedLayout layout;
  // The driver leaves its own count stale when a graph's kernel is given another grid.
  int32_t clusters;
  int32_t token_box_rows;
  uint32_t split_reciprocal;  // 2^32 / splits, rounded up
  bool direct;
  bool streams_weights;
  bool releases_at_once;
  int32_t release_lead;  // in slabs before a block's last
  // A thin tile applies these itself, so they are taken out of `gemm`.
  const float* thin_channel_scales;
  // How far the next slab and the next matrix lie in `weights`.
  int32_t slab_bytes;
  int32_t slab_planes;
  int32_t matrix_planes;
};

struct GemmKernel {
  void (*function)(GemmArguments) = nullptr;
  uint32_t threads = 0;
};

// Each is compiled in a file of its own, so that they build in parallel.
GemmKernel narrow_kernel(bool float8, int32_t tokens, int32_t rows);
GemmKernel wide_kernel(bool float8, int32_t rows);
GemmKernel coded_kernel(WeightForm form, int32_t tokens, int32_t rows);
GemmKernel thin_kernel(WeightForm form, int32_t tokens, int32_t rows);

}  // namespace katydid::cuda::hopper
