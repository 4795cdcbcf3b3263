#include "backends/cuda/float4_packing.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kTopExponent = 253;  // that of kStoredScale

struct Arguments {
  HostMatrix source;
  PackedMatrices destination;
  int matrix;
  int first_row;
};

// A block packs 16 rows, and each of its warps every eighth slab.
__global__ __launch_bounds__(32 *
                             kWarps) void pack_float4_kernel(const __grid_constant__ Arguments arguments) {
  wait_for_predecessor();
  const HostMatrix& source = arguments.source;
  const PackedMatrices& destination = arguments.destination;
  const int first_row = blockIdx.x * kPieceRows;
  const int own_row = first_row + lane_index() / 4 * 2;
  const auto exists = [&](int row, int column) { return row < source.rows && column < source.columns; };

  // The lane writes the scales of one row and half of each slab.
  const int scaled_row = own_row + lane_index() / 2 % 2;
  int top = 0;
  for (int column = 0; exists(scaled_row, column); column += kFloat4Block)
    top = max(top, source.float4_exponent(scaled_row, column));
  if (threadIdx.x < 32 && lane_index() % 2 == 0 && exists(scaled_row, 0)) {
    destination
        .channel_scales[int64_t{arguments.matrix} * destination.rows + arguments.first_row + scaled_row] =
        ldexpf(1.0F, top - 127);
  }

  for (int slab = warp_index(); slab < destination.slabs; slab += kWarps) {
    const int first_column = slab * destination.slab_columns();
    std::byte* piece = destination.slab_row(arguments.matrix, slab, arguments.first_row + first_row);
    for (int step = 0; step < 4; ++step) {
      uint32_t word = 0;
      for (int place = 0; place < 8; ++place) {
        const int index = place / 2;
        const int row = own_row + index % 2;
        const int column = first_column + step * 16 + index / 2 * 8 + lane_index() % 4 * 2 + place % 2;
        const uint32_t code = exists(row, column) ? source.float4_code(row, column) : 0;
        word |= CodePlace(CodeType::kFloat4, row % kPieceRows, column % kPieceColumns).bits_for(code);
      }
      reinterpret_cast<uint32_t*>(piece)[lane_index() * 4 + step] = word;
    }
    const int column = first_column + lane_index() % 2 * kFloat4Block;
    const int exponent =
        exists(scaled_row, column) ? kTopExponent - top + source.float4_exponent(scaled_row, column) : 0;
    piece[destination.pieces.scales_offset() + lane_index()] = static_cast<std::byte>(max(exponent, 0));
  }
}

}  // namespace

void pack_float4(const Device& device, const HostMatrix& source, const PackedMatrices& destination,
                 int32_t matrix, int32_t first_row) {
  launch(device, pack_float4_kernel, {dim3(divide_up(source.rows, kPieceRows)), 32 * kWarps},
         Arguments{source, destination, matrix, first_row});
}

}  // namespace katydid::cuda
