#include "backends/cuda/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>

#include "backends/cuda/device.h"
#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

// Found at run time, since linking the driver would keep the binary from starting where there is none.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                              cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  check(status, "looking up cuTensorMapEncodeTiled");
  KATYDID_CHECK(function != nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMap encode_map(const ByteGrid& grid, std::array<int64_t, 2> byte_strides, int32_t box_bytes,
                       int32_t box_rows, int32_t box_planes) {
  static const auto encode = find_encoder();
  const std::array sizes = {static_cast<cuuint64_t>(grid.row_bytes), static_cast<cuuint64_t>(grid.rows),
                            static_cast<cuuint64_t>(grid.planes)};
  const std::array strides = {static_cast<cuuint64_t>(byte_strides[0]),
                              static_cast<cuuint64_t>(byte_strides[1])};
  const std::array<cuuint32_t, 3> box = {static_cast<cuuint32_t>(box_bytes),
                                         static_cast<cuuint32_t>(box_rows),
                                         static_cast<cuuint32_t>(box_planes)};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map{};
  // Promotion to 256 bytes would cost a tenth of the memory's bandwidth.
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, const_cast<void*>(grid.data), sizes.data(),
             strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("CUDA refused a tensor map of {} x {} x {} bytes (error {})", grid.planes, grid.rows, grid.row_bytes,
         static_cast<int>(status));
  }
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const ByteGrid& grid, int32_t box_bytes, int32_t box_rows, int32_t box_planes) {
  return encode_map(grid, {grid.row_bytes, grid.row_bytes * grid.plane_stride}, box_bytes, box_rows,
                    box_planes);
}

CUtensorMap make_strided_map(const ByteGrid& grid, int64_t row_distance, int64_t plane_distance,
                             int32_t box_rows) {
  return encode_map(grid, {row_distance, plane_distance}, 128, box_rows, 1);
}

CUtensorMap make_slab_map(const ByteGrid& grid, int32_t box_rows, int32_t box_slabs) {
  constexpr int32_t kBytes = 128;
  KATYDID_CHECK(grid.row_bytes % kBytes == 0);
  return encode_map({grid.data, kBytes, grid.rows, grid.row_bytes / kBytes}, {grid.row_bytes, kBytes}, kBytes,
                    box_rows, box_slabs);
}

}  // namespace katydid::cuda::hopper
