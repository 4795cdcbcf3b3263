#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/cuda/code_packing.h"
#include "backends/cuda/float4_packing.h"
#include "backends/cuda/packed_weight.h"
#include "backends/cuda/primitives.cuh"
#include "backends/cuda/uploader.h"
#include "base/machine.h"

namespace katydid::cuda {
namespace {

constexpr size_t kStagingBytes = size_t{64} << 20;
constexpr int kThreads = 256;
constexpr int kChunk = 8;  // elements that a thread stores at once

struct Arguments {
  HostMatrix source;  // with its data on the device
  PackedMatrices destination;
  int matrix;
  int first_row;
  int first_column;
};

__device__ float source_element(const HostMatrix& source, int row, int column) {
  if (row >= source.rows || column >= source.columns) return 0;
  if (source.data == nullptr) return source.dummy_element(row, column);
  const int64_t index = row * source.row_stride + column * source.column_stride;
  switch (source.type) {
    case DType::kFloat32:
      return static_cast<const float*>(source.data)[index];
    case DType::kFloat16:
      return static_cast<float>(static_cast<const __half*>(source.data)[index]);
    case DType::kFloat8:
      return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(source.data)[index]);
    default:
      return static_cast<float>(static_cast<const BFloat16*>(source.data)[index]);
  }
}

// A thread block packs one scale block's worth of the source: 128 x 128.
__global__ __launch_bounds__(kThreads) void pack_kernel(const __grid_constant__ Arguments arguments) {
  wait_for_predecessor();
  const HostMatrix& source = arguments.source;
  const PackedMatrices& destination = arguments.destination;
  constexpr int kRowsAtOnce = kThreads / (kScaleBlock / kChunk);
  const int first_row = blockIdx.x * kScaleBlock + threadIdx.x / (kScaleBlock / kChunk);
  const int end_row = min(source.rows, static_cast<int>(blockIdx.x + 1) * kScaleBlock);
  const int column = blockIdx.y * kScaleBlock + threadIdx.x % (kScaleBlock / kChunk) * kChunk;
  const int slab = (arguments.first_column + column) / destination.slab_columns();
  const bool quantizing = destination.type == DType::kFloat8 && source.scales.values == nullptr;

  float largest = 0;
  if (quantizing) {
    for (int row = first_row; row < end_row; row += kRowsAtOnce) {
      for (int index = 0; index < kChunk; ++index) {
        largest = fmaxf(largest, fabsf(source_element(source, row, column + index)));
      }
    }
    largest = block_reduce(largest, Largest{});
  }
  const BlockScale block(largest);
  if (slab >= destination.slabs) return;

  for (int row = first_row; row < end_row; row += kRowsAtOnce) {
    Floats<kChunk> values;
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[index] = source_element(source, row, column + index) * (quantizing ? block.multiplier : 1.0F);
    }
    std::byte* packed = destination.slab_row(arguments.matrix, slab, arguments.first_row + row);
    const int offset = column % destination.slab_columns();
    if (destination.type == DType::kFloat8) {
      store_floats(reinterpret_cast<__nv_fp8_e4m3*>(packed) + offset, values);
    } else {
      store_floats(reinterpret_cast<BFloat16*>(packed) + offset, values);
    }
    if (quantizing && offset == 0 && row % kScaleRows == 0) {
      destination.scales_of_row(arguments.matrix, arguments.first_row + row)[slab] = block.scale;
    }
  }
}

// Halves the piece until the host memory that it spans fits the staging buffer.
void pack_piece(const Device& device, Uploader& uploader, void* staging, Arguments piece) {
  HostMatrix& source = piece.source;
  if (source.data != nullptr) {
    const int64_t row_span = (source.rows - 1) * source.row_stride;
    const int64_t column_span = (source.columns - 1) * source.column_stride;
    const size_t bytes = (row_span + column_span + 1) * size_of(source.type);
    if (bytes > kStagingBytes) {
      const bool by_rows = row_span >= column_span;
      int32_t HostMatrix::* const extent = by_rows ? &HostMatrix::rows : &HostMatrix::columns;
      const int32_t half = round_up(source.*extent / 2, kScaleBlock);
      require(half < source.*extent, "a weight has rows too long for the GPU to load");
      Arguments second = piece;
      source.*extent = half;
      second.source.*extent -= half;
      (by_rows ? second.first_row : second.first_column) += half;
      second.source.data = static_cast<const std::byte*>(source.data) +
                           half * (by_rows ? source.row_stride : source.column_stride) * size_of(source.type);
      pack_piece(device, uploader, staging, piece);
      pack_piece(device, uploader, staging, second);
      return;
    }
    // Of a matrix that is cut across the way it is stored, only the slice is read.
    const size_t size = size_of(source.type);
    if (source.column_stride == 1 && source.row_stride > source.columns) {
      uploader.copy(staging, source.data,
                    ByteRuns{size_t{1} * source.rows, size * source.columns, size * source.row_stride},
                    source.mapping);
      source.row_stride = source.columns;
    } else if (source.row_stride == 1 && source.column_stride > source.rows) {
      uploader.copy(staging, source.data,
                    ByteRuns{size_t{1} * source.columns, size * source.rows, size * source.column_stride},
                    source.mapping);
      source.column_stride = source.rows;
    } else {
      uploader.copy(staging, source.data, bytes, source.mapping);
    }
    source.data = staging;
  }
  launch(device, pack_kernel,
         {dim3(divide_up(source.rows, kScaleBlock), divide_up(source.columns, kScaleBlock)), kThreads},
         piece);
}

// The same for MXFP4, by runs of whole rows.
void pack_float4_piece(const Device& device, Uploader& uploader, void* staging, Arguments piece) {
  const HostMatrix& whole = piece.source;
  const auto fitting = static_cast<int32_t>(kStagingBytes / whole.row_stride / kPieceRows * kPieceRows);
  require(fitting > 0, "a weight has rows too long for the GPU to load");
  for (int32_t first = 0; first < whole.rows; first += fitting) {
    HostMatrix source = whole;
    source.rows = std::min(fitting, whole.rows - first);
    const int64_t skipped = first * whole.row_stride;
    source.first_index += skipped;
    if (whole.data != nullptr) {
      const auto runs_at = [&](size_t elements_in_a_byte) {
        return ByteRuns{size_t{1} * source.rows, whole.columns / elements_in_a_byte,
                        whole.row_stride / elements_in_a_byte};
      };
      auto* exponents = static_cast<uint8_t*>(staging) + kStagingBytes / 2;
      uploader.copy(staging, static_cast<const std::byte*>(whole.data) + skipped / 2, runs_at(2),
                    whole.mapping);
      uploader.copy(exponents, whole.exponents + skipped / kFloat4Block, runs_at(kFloat4Block));
      source.row_stride = whole.columns;
      source.data = staging;
      source.exponents = exponents;
    }
    pack_float4(device, source, piece.destination, piece.matrix, piece.first_row + first);
  }
}

bool has_scales(const HostMatrix& part) { return part.scales.values != nullptr; }

bool has_channel_scales(const HostWeight& weight) {
  if (weight.float4() || weight.code_form().present()) return true;
  return std::any_of(weight.parts.begin(), weight.parts.end(),
                     [](const HostMatrix& part) { return has_scales(part) && part.scales.block_rows == 1; });
}

// A stored part's scales, in host copies of the packed tables.
void spread_scales(const HostMatrix& part, const PackedMatrices& tables, int32_t matrix, int32_t first_row) {
  const HostScales& scales = part.scales;
  if (scales.block_rows == 1) {
    for (int32_t row = 0; row < part.rows; ++row) {
      tables.channel_scales[int64_t{matrix} * tables.rows + first_row + row] = scales.at(row, 0);
    }
    return;
  }
  for (int32_t row = 0; row < part.rows; row += kScaleRows) {
    float* slabs = tables.scales_of_row(matrix, first_row + row);
    for (int32_t slab = 0; slab < tables.slabs; ++slab) slabs[slab] = scales.at(row, slab * kScaleBlock);
  }
}

}  // namespace

WeightPacker::WeightPacker(const Device& device)
    : device_(device),
      staging_(allocate_device(kStagingBytes)),
      uploader_(std::make_unique<Uploader>(device)) {}

WeightPacker::~WeightPacker() = default;

std::unique_ptr<PackedWeight> WeightPacker::pack(const HostWeight& weight) {
  auto packed = std::make_unique<PackedWeight>();
  packed->rows = weight.rows();
  packed->columns = weight.columns();
  packed->gated = weight.gated;
  packed->experts = weight.experts;
  packed->float8_input = weight.float8();

  PackedMatrices& matrices = packed->matrices;
  matrices.type = weight.float8() ? DType::kFloat8 : DType::kBFloat16;
  matrices.pieces = piece_format(weight);
  matrices.gated = weight.gated;
  matrices.matrices = weight.experts * (weight.gated ? 2 : 1);
  matrices.rows = packed->outputs();
  matrices.slabs = divide_up(weight.columns(), matrices.slab_columns());

  const bool per_channel = has_channel_scales(weight);
  const size_t all_rows = size_t{1} * matrices.matrices * matrices.rows;
  const size_t element_bytes = matrices.element_bytes();
  const size_t channels = per_channel ? round_up(all_rows, 4) : 0;
  const size_t blocks =
      weight.float8() ? size_t{1} * matrices.matrices * divide_up(matrices.rows, kScaleRows) * matrices.slabs
                      : 0;
  packed->bytes = element_bytes + (channels + blocks) * sizeof(float);
  packed->memory = allocate_device(packed->bytes);
  matrices.data = static_cast<std::byte*>(packed->memory.get());
  auto* scales = reinterpret_cast<float*>(matrices.data + element_bytes);
  if (per_channel) matrices.channel_scales = scales;
  if (weight.float8()) matrices.block_scales = scales + channels;
  fill(weight, *packed);
  return packed;
}

void WeightPacker::fill(const HostWeight& weight, PackedWeight& packed) {
  require(weight.float8() == packed.float8_input && piece_format(weight) == packed.matrices.pieces &&
              has_channel_scales(weight) == (packed.matrices.channel_scales != nullptr),
          "a weight cannot change its type or the layout of its scales");
  if (weight.code_form().present()) {
    fill_codes(weight, packed.matrices);
  } else {
    fill_elements(weight, packed);
  }
  // GEMMs read weights without waiting for the kernel before them, but nothing starts early past a memset.
  check(cudaMemsetAsync(staging_.get(), 0, 1, device_.stream()), "packing a weight");
}

// The host packs these, so that weights are rounded at load by the same code on every backend.
void WeightPacker::fill_codes(const HostWeight& weight, const PackedMatrices& matrices) {
  constexpr size_t kRunBytes = kStagingBytes / 4;
  if (!threads_) threads_ = std::make_unique<ThreadPool>(usable_cores());
  const size_t row_bytes = matrices.row_bytes();
  const auto fitting =
      static_cast<int32_t>(kRunBytes / (row_bytes * matrices.slabs) / kPieceRows * kPieceRows);
  require(fitting > 0, "a weight has rows too long for the GPU to load");
  const std::unique_ptr<std::byte[]> pieces(
      new std::byte[std::min(fitting, matrices.stored_rows()) * row_bytes * matrices.slabs]);
  std::vector<float> channel_scales(size_t{1} * matrices.matrices * matrices.rows);
  for (int32_t matrix = 0; matrix < matrices.matrices; ++matrix) {
    for (int32_t first = 0; first < matrices.rows; first += fitting) {
      const int32_t rows = std::min(fitting, matrices.rows - first);
      pack_codes(weight, matrix, first,
                 std::span(channel_scales).subspan(size_t{1} * matrix * matrices.rows + first, rows),
                 pieces.get(), *threads_);
      const size_t slab_bytes = round_up(rows, kPieceRows) * row_bytes;
      uploader_->copy(staging_.get(), pieces.get(), slab_bytes * matrices.slabs);
      check(cudaMemcpy2DAsync(matrices.slab_row(matrix, 0, first), matrices.stored_rows() * row_bytes,
                              staging_.get(), slab_bytes, slab_bytes, matrices.slabs,
                              cudaMemcpyDeviceToDevice, device_.stream()),
            "packing a weight");
    }
  }
  uploader_->copy(matrices.channel_scales, channel_scales.data(), channel_scales.size() * sizeof(float));
}

void WeightPacker::fill_elements(const HostWeight& weight, PackedWeight& packed) {
  PackedMatrices& matrices = packed.matrices;
  const size_t element_bytes = matrices.element_bytes();
  auto* scales = reinterpret_cast<float*>(matrices.data + element_bytes);
  const ptrdiff_t channels = weight.float8() ? matrices.block_scales - scales : 0;
  const size_t scale_count = (packed.bytes - element_bytes) / sizeof(float);

  std::vector<float> host_scales(has_scales(weight.parts.front()) ? scale_count : 0, 1.0F);
  matrices.equal_scale_rows = kScaleBlock;
  int64_t rows_done = 0;
  for (const HostMatrix& part : weight.parts) {
    const auto matrix = static_cast<int32_t>(rows_done / matrices.rows);
    const auto first_row = static_cast<int32_t>(rows_done % matrices.rows);
    require(matrices.form() == WeightForm::kPlain || first_row % kScaleRows == 0,
            "stacked FP8 and MXFP4 weights need multiples of 16 rows");
    require(has_scales(part) != host_scales.empty(),
            "weights that are multiplied together must all be FP8, or none");
    matrices.equal_scale_rows = std::gcd(matrices.equal_scale_rows, first_row);
    (part.float4 ? pack_float4_piece : pack_piece)(device_, *uploader_, staging_.get(),
                                                   {part, matrices, matrix, first_row, 0});
    if (has_scales(part)) {
      PackedMatrices tables = matrices;
      tables.channel_scales = host_scales.data();
      tables.block_scales = host_scales.data() + channels;
      spread_scales(part, tables, matrix, first_row);
    }
    rows_done += part.rows;
  }
  uploader_->copy(scales, host_scales.data(), host_scales.size() * sizeof(float));
}

}  // namespace katydid::cuda
