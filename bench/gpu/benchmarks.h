#pragma once

#include <string>

namespace katydid::bench {

struct KernelOptions {
  std::string baseline;  // a CSV file, which gives the cases
  std::string filter;
  std::string out;  // optional
  bool portable_only = false;
  // Times every tiling of each GEMM instead of the chosen one, to check the cost model against.
  bool all_tilings = false;
};

// Each prints a line for every case and then a summary, and throws if an output is wrong.
void benchmark_kernels(const KernelOptions& options);
void benchmark_mixture(const KernelOptions& options);

}  // namespace katydid::bench
