#pragma once

// Marks a function that host code and CUDA kernels share.
#ifdef __CUDACC__
#define KATYDID_SHARED __host__ __device__
#else
#define KATYDID_SHARED
#endif

namespace katydid {

template <typename Integer, typename Divisor>
KATYDID_SHARED constexpr Integer divide_up(Integer value, Divisor divisor) {
  return (value + static_cast<Integer>(divisor) - 1) / static_cast<Integer>(divisor);
}

template <typename Integer, typename Multiple>
KATYDID_SHARED constexpr Integer round_up(Integer value, Multiple multiple) {
  return divide_up(value, multiple) * static_cast<Integer>(multiple);
}

}  // namespace katydid
