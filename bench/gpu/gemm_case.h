#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backends/cuda/gemm.h"
#include "bench/baseline.h"

namespace katydid::bench {

struct GemmCase {
  bool float8 = false;
  bool float4 = false;
  CodeForm codes;
  bool gated = false;
  bool float8_out = false;
  int32_t heads = 0;   // see Gemm::input_stride
  int32_t groups = 0;  // 0 for a dense GEMM
  int32_t group_stride = 0;
  int32_t tokens = 0;  // of one group
  int32_t rows = 0;
  int32_t columns = 0;
};

// One of the sizes in the row's shape.
int32_t size_in(const Baseline& baseline, const Baseline::Row& row, const std::string& name);

// Nothing if the row's op is no GEMM.
std::optional<GemmCase> read_case(const Baseline& baseline, const Baseline::Row& row);

// The case's GEMM without its data: enough to choose a tiling.
cuda::Gemm outline(const GemmCase& shape);

}  // namespace katydid::bench
