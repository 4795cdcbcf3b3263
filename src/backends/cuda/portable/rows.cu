#include <algorithm>

#include "backends/cuda/code_pieces.cuh"
#include "backends/cuda/portable/rows.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kChunk = 8;  // columns that a thread handles at once
constexpr int kThreads = 128;

// A block for each run of kThreads chunks in each row.
LaunchShape chunks_of(const Tensor& tensor) {
  return {dim3(tensor.rows, divide_up(tensor.columns, kThreads * kChunk)), kThreads};
}

__device__ int chunk_column() { return (blockIdx.y * kThreads + threadIdx.x) * kChunk; }

__device__ Floats<kChunk> load_chunk(const Tensor& tensor, int row, int column) {
  return load_floats<kChunk>(tensor.as<BFloat16>() + int64_t{row} * tensor.columns + column,
                             tensor.columns - column);
}

__device__ void add_to(Floats<kChunk>& sums, Floats<kChunk> values) {
#pragma unroll
  for (int index = 0; index < kChunk; ++index) sums[index] += values[index];
}

struct EmbedArguments {
  PackedMatrices table;
  PackedMatrices position_table;
  PackedMatrices type_table;
  const TokenPlace* places;
  const int32_t* token_types;
  const int32_t* last_tokens;
  Tensor out;
  float scale;
  int32_t first_token;
};

__device__ Floats<kChunk> table_chunk(const PackedMatrices& table, int row, int column) {
  if (table.coded()) {
    const std::byte* piece = table.slab_row(0, column / kPieceColumns, row - row % kPieceRows);
    Floats<kChunk> values;
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[index] = piece_element(piece, table.pieces, row % kPieceRows, column % kPieceColumns + index) *
                      table.channel_scales[row];
    }
    return values;
  }
  constexpr int kSlabColumns = kSlabBytes / sizeof(BFloat16);
  const auto* slab = reinterpret_cast<const BFloat16*>(table.slab_row(0, column / kSlabColumns, row));
  return load_floats<kChunk>(slab + column % kSlabColumns);
}

__global__ void embed_kernel(const EmbedArguments arguments) {
  release_and_wait();
  const int column = chunk_column();
  if (column >= arguments.out.columns) return;
  const TokenPlace place = arguments.places[blockIdx.x];
  const int token = place.resolved(arguments.last_tokens) - arguments.first_token;
  Floats<kChunk> values = {};
  if (token >= 0 && token < arguments.table.rows) values = table_chunk(arguments.table, token, column);
#pragma unroll
  for (int index = 0; index < kChunk; ++index) values[index] *= arguments.scale;
  if (arguments.position_table.data != nullptr) {
    add_to(values, table_chunk(arguments.position_table, place.position, column));
  }
  if (arguments.type_table.data != nullptr) {
    add_to(values, table_chunk(arguments.type_table, arguments.token_types[blockIdx.x], column));
  }
  store_columns(arguments.out, blockIdx.x, column, values);
}

struct CopyArguments {
  Tensor input;
  const SamplingRow* sources;  // optional
  Tensor out;
};

__global__ void copy_kernel(const CopyArguments arguments) {
  release_and_wait();
  const int source = arguments.sources != nullptr ? arguments.sources[blockIdx.x].token_row : blockIdx.x;
  store_columns(arguments.out, blockIdx.x, chunk_column(),
                load_chunk(arguments.input, source, chunk_column()));
}

struct QuantizeArguments {
  Tensor input;
  Tensor out;
  ScaleGrid scales;
  bool powers_of_two;
};

__global__ void quantize_kernel(const QuantizeArguments arguments) {
  const Tensor& out = arguments.out;
  const int column = chunk_column();
  const int valid = out.columns - column;
  float* scale = arguments.scales.at(blockIdx.x, column / kScaleBlock);
  release_and_wait();
  Floats<kChunk> values = load_chunk(arguments.input, blockIdx.x, column);
  const auto store = [&](const auto& block) {
#pragma unroll
    for (int index = 0; index < kChunk; ++index) values[index] *= block.multiplier;
    store_floats(out.as<__nv_fp8_e4m3>() + int64_t{blockIdx.x} * out.columns + column, values, valid);
    if (valid > 0 && column % kScaleBlock == 0) *scale = block.scale;
  };
  const float largest = largest_of_block(values, valid);
  if (arguments.powers_of_two) {
    store(IndexScale(largest));
  } else {
    store(BlockScale(largest));
  }
}

struct CopyRowsArguments {
  CopyRows op;
  const int32_t* listed;  // optional, and otherwise all negative
};

__global__ void copy_rows_kernel(const CopyRowsArguments arguments) {
  release_and_wait();
  const CopyRows& op = arguments.op;
  const int row = blockIdx.x;
  const int listed = arguments.listed != nullptr ? arguments.listed[row] : -1;
  const int source = op.order == RowOrder::kSame || op.order == RowOrder::kScatter ? row : listed;
  const int destination = op.order == RowOrder::kScatter ? listed : row;
  if (destination < 0 || chunk_column() >= op.input.columns) return;
  Floats<kChunk> values = {};
  if (source >= 0 && op.columns == nullptr) values = load_chunk(op.input, source, chunk_column());
  if (source >= 0 && op.columns != nullptr) {
    const BFloat16* input = op.input.as<BFloat16>() + int64_t{source} * op.input.columns;
    const Vector<kChunk, int32_t> columns = load_packed<kChunk>(op.columns + chunk_column());
#pragma unroll
    for (int index = 0; index < kChunk; ++index) values[index] = input[columns[index]];
  }
  store_columns(op.out, destination, op.first_column + chunk_column(), values);
}

struct GateArguments {
  Tensor gates;
  Tensor out;
};

__global__ void gate_kernel(const GateArguments arguments) {
  release_and_wait();
  const Floats<kChunk> gates = load_chunk(arguments.gates, blockIdx.x, chunk_column());
  Floats<kChunk> values = load_chunk(arguments.out, blockIdx.x, chunk_column());
#pragma unroll
  for (int index = 0; index < kChunk; ++index) values[index] *= sigmoid(gates[index]);
  store_columns(arguments.out, blockIdx.x, chunk_column(), values);
}

struct PoolArguments {
  GatherLogitRows op;
  const SamplingRow* sources;
};

__global__ void pool_kernel(const PoolArguments arguments) {
  release_and_wait();
  const GatherLogitRows& op = arguments.op;
  const int span = max(1, arguments.sources[blockIdx.x].position);  // padding has none
  const int first = arguments.sources[blockIdx.x].token_row + 1 - span;
  const int count = op.pooling == Pooling::kMean ? span : 1;
  Floats<kChunk> sums{};
#pragma unroll 4
  for (int row = first; row < first + count; ++row) add_to(sums, load_chunk(op.input, row, chunk_column()));
#pragma unroll
  for (int index = 0; index < kChunk; ++index) sums[index] /= static_cast<float>(count);
  store_columns(op.out, blockIdx.x, chunk_column(), sums);
}

}  // namespace

void run_embed(const Device& device, const Embed& op, const StepPlan& plan, const int32_t* last_tokens) {
  EmbedArguments arguments{PackedWeight::of(*op.table),
                           {},
                           {},
                           plan.places,
                           plan.token_types,
                           last_tokens,
                           op.out,
                           op.scale,
                           op.first_token};
  if (op.position_table != nullptr) arguments.position_table = PackedWeight::of(*op.position_table);
  if (op.type_table != nullptr) arguments.type_table = PackedWeight::of(*op.type_table);
  for (const PackedMatrices& table : {arguments.table, arguments.position_table, arguments.type_table})
    require(table.type == DType::kBFloat16 && !table.pieces.exponents, "embeddings cannot be FP8 or MXFP4");
  launch(device, embed_kernel, chunks_of(op.out), arguments);
}

void run_gather(const Device& device, const GatherLogitRows& op, const StepPlan& plan) {
  if (op.pooling != Pooling::kLast) {
    return launch(device, pool_kernel, chunks_of(op.out), PoolArguments{op, plan.sampling});
  }
  launch(device, copy_kernel, chunks_of(op.out), CopyArguments{op.input, plan.sampling, op.out});
}

void run_copy_rows(const Device& device, const CopyRows& op, const StepPlan& plan) {
  Tensor copied = op.input;
  if (op.order != RowOrder::kSame) copied.rows = plan.shape.token_rows;
  const int32_t* listed = op.order == RowOrder::kScatter ? plan.scattered_rows : plan.gathered_rows;
  if (op.order == RowOrder::kFromGroup) listed = plan.rows_in_group;
  launch(device, copy_rows_kernel, chunks_of(copied), CopyRowsArguments{op, listed});
}

void run_gates(const Device& device, const Tensor& gates, const Tensor& out) {
  launch(device, gate_kernel, chunks_of(out), GateArguments{gates, out});
}

void run_quantize(const Device& device, const Tensor& input, const Tensor& out, const ScaleGrid& scales,
                  bool powers_of_two) {
  launch(device, quantize_kernel, chunks_of(out), QuantizeArguments{input, out, scales, powers_of_two});
}

void run_convert(const Device& device, const Tensor& input, const Tensor& out) {
  if (out.type == DType::kFloat8)
    return run_quantize(device, input, out, {.values = out.scales(), .block_stride = out.scale_stride()});
  launch(device, copy_kernel, chunks_of(out), CopyArguments{input, nullptr, out});
}

}  // namespace katydid::cuda::portable
