#include <algorithm>

#include "backends/cuda/packed_weight.h"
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
};

__device__ Floats<kChunk> table_chunk(const PackedMatrices& table, int row, int column) {
  constexpr int kSlabColumns = kSlabBytes / sizeof(BFloat16);
  const auto* slab = reinterpret_cast<const BFloat16*>(table.slab_row(0, column / kSlabColumns, row));
  return load_floats<kChunk>(slab + column % kSlabColumns);
}

__global__ void embed_kernel(const EmbedArguments arguments) {
  release_and_wait();
  const int column = chunk_column();
  if (column >= arguments.out.columns) return;
  const TokenPlace place = arguments.places[blockIdx.x];
  const int token = place.token >= 0 ? place.token : arguments.last_tokens[slot_named_by(place.token)];
  Floats<kChunk> values = table_chunk(arguments.table, token, column);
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

// A block holds one row in registers, kChunks chunks to a thread.
template <int kChunks>
__global__ __launch_bounds__(512) void add_norm_kernel(const AddNorm op) {
  const int row = blockIdx.x;
  const int columns = op.residual.columns;
  const auto column_of = [](int chunk) {
    return static_cast<int>(chunk * blockDim.x + threadIdx.x) * kChunk;
  };
  const auto load_gain = [&](int chunk) {
    return load_floats<kChunk>(op.gain + column_of(chunk), columns - column_of(chunk));
  };
  release_successor();
  // Gains come from far memory and depend on no kernel, so where registers allow they are fetched first.
  constexpr bool kEarlyGains = kChunks <= 2;
  Floats<kChunk> gains[kChunks];
  if constexpr (kEarlyGains) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) gains[chunk] = load_gain(chunk);
  }
  wait_for_predecessor();

  Floats<kChunk> values[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    values[chunk] = load_chunk(op.residual, row, column_of(chunk));
    if (!op.pending.present()) continue;
    const Floats<kChunk> pending = load_chunk(op.pending, row, column_of(chunk));
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[chunk][index] = static_cast<float>(static_cast<BFloat16>(values[chunk][index] + pending[index]));
    }
  }
  float sum = 0;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (op.pending.present()) {
      store_floats(op.residual.as<BFloat16>() + int64_t{row} * columns + column_of(chunk), values[chunk],
                   columns - column_of(chunk));
    }
#pragma unroll
    for (int index = 0; index < kChunk; ++index) sum += values[chunk][index];
  }
  const float mean =
      op.kind == NormKind::kLayer ? block_reduce(sum, Sum{}) / static_cast<float>(columns) : 0.0F;

  float squares = 0;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[chunk][index] -= column_of(chunk) + index < columns ? mean : 0.0F;
      squares += values[chunk][index] * values[chunk][index];
    }
  }
  const float scale = rsqrtf(block_reduce(squares, Sum{}) / static_cast<float>(columns) + op.epsilon);

#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const int column = column_of(chunk);
    if constexpr (!kEarlyGains) gains[chunk] = load_gain(chunk);
    const Floats<kChunk> bias =
        op.bias != nullptr ? load_floats<kChunk>(op.bias + column, columns - column) : Floats<kChunk>{};
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[chunk][index] = values[chunk][index] * scale * gains[chunk][index] + bias[index];
    }
    store_columns(op.out, row, column, values[chunk]);
  }
}

}  // namespace

void run_embed(const Device& device, const Embed& op, const StepPlan& plan, const int32_t* last_tokens) {
  EmbedArguments arguments{
      PackedWeight::of(*op.table), {}, {}, plan.places, plan.token_types, last_tokens, op.out};
  if (op.position_table != nullptr) arguments.position_table = PackedWeight::of(*op.position_table);
  if (op.type_table != nullptr) arguments.type_table = PackedWeight::of(*op.type_table);
  require(arguments.table.type == DType::kBFloat16 && arguments.position_table.type == DType::kBFloat16 &&
              arguments.type_table.type == DType::kBFloat16,
          "embeddings cannot be FP8");
  launch(device, embed_kernel, chunks_of(op.out), arguments);
}

void run_add_norm(const Device& device, const AddNorm& op) {
  const int chunks = divide_up(op.residual.columns, kChunk);
  require(chunks <= 8 * 512, "the GPU supports a hidden_size of 32768 at most");
  const int per_thread = chunks <= 2 * 512 ? 2 : 8;
  const auto threads = static_cast<uint32_t>(round_up(divide_up(chunks, per_thread), 32));
  launch(device, per_thread == 2 ? add_norm_kernel<2> : add_norm_kernel<8>, {dim3(op.residual.rows), threads},
         op);
}

void run_gather(const Device& device, const GatherLogitRows& op, const StepPlan& plan) {
  if (op.pooling != Pooling::kLast) {
    return launch(device, pool_kernel, chunks_of(op.out), PoolArguments{op, plan.sampling});
  }
  launch(device, copy_kernel, chunks_of(op.out), CopyArguments{op.input, plan.sampling, op.out});
}

void run_convert(const Device& device, const Tensor& input, const Tensor& out) {
  launch(device, copy_kernel, chunks_of(out), CopyArguments{input, nullptr, out});
}

}  // namespace katydid::cuda::portable
