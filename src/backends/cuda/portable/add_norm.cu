// A block holds one row in registers. With few rows a step waits for every load here in turn, so each stage
// asks for all of its memory before it uses any.

#include "backends/cuda/portable/peer_collectives.h"
#include "backends/cuda/portable/peer_exchange.cuh"
#include "backends/cuda/portable/rows.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kChunk = 8;  // columns that a thread handles at once

constexpr int most_threads(int chunks) { return chunks == 1 ? 1024 : 512; }

template <int kChunks>
__device__ __forceinline__ float mean_square(const Floats<kChunk> (&values)[kChunks], int columns) {
  float squares = 0;
#pragma unroll
  for (int index = 0; index < kChunks * kChunk; ++index)
    squares = fmaf(values[index / kChunk][index % kChunk], values[index / kChunk][index % kChunk], squares);
  return block_reduce(squares, Sum{}) / static_cast<float>(columns);
}

// kUsual is for whole chunks and an RMS norm, with no bias and no norm of `pending`.
// `complete` turns a chunk of `pending` into what is to be added.
template <int kChunks, bool kUsual, typename Complete>
__device__ __forceinline__ void add_and_normalise(const AddNorm& op, Complete complete) {
  const int row = blockIdx.x;
  const int columns = op.residual.columns;
  const auto column_of = [](int chunk) {
    return static_cast<int>(chunk * blockDim.x + threadIdx.x) * kChunk;
  };
  const auto load = [&](const auto* vector, int chunk) {
    return load_packed<kChunk, kUsual>(vector + column_of(chunk),
                                       vector != nullptr ? columns - column_of(chunk) : 0);
  };
  BFloat16* residual = op.residual.as<BFloat16>() + int64_t{row} * columns;
  const BFloat16* pending =
      op.pending.present() ? op.pending.as<BFloat16>() + int64_t{row} * columns : nullptr;
  // Gains come from far memory and depend on no kernel, so where registers allow they are fetched first.
  constexpr bool kEarlyGains = kChunks == 1;
  Floats<kChunk> gains[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < (kEarlyGains ? kChunks : 0); ++chunk) gains[chunk] = load(op.gain, chunk);
  wait_for_predecessor();

  Vector<kChunk, BFloat16> old_values[kChunks];
  Vector<kChunk, BFloat16> pending_values[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    old_values[chunk] = load(residual, chunk);
    pending_values[chunk] = load(pending, chunk);
  }
  Floats<kChunk> values[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) values[chunk] = widen(complete(pending_values[chunk]));
  if (!kUsual && op.pending_gain != nullptr) {
    const float scale = rsqrtf(mean_square(values, columns) + op.epsilon);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Floats<kChunk> gain = load(op.pending_gain, chunk);
#pragma unroll
      for (int index = 0; index < kChunk; ++index) values[chunk][index] *= scale * gain[index];
    }
  }
  float sum = 0;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int index = 0; index < kChunk; ++index) {
      values[chunk][index] =
          static_cast<BFloat16>(values[chunk][index] + static_cast<float>(old_values[chunk][index]));
      sum += values[chunk][index];
    }
    if (pending != nullptr)
      store_floats<kUsual>(residual + column_of(chunk), values[chunk], columns - column_of(chunk));
  }
  if (!kUsual && op.kind == NormKind::kLayer) {
    const float mean = block_reduce(sum, Sum{}) / static_cast<float>(columns);
#pragma unroll
    for (int index = 0; index < kChunks * kChunk; ++index)
      values[index / kChunk][index % kChunk] -=
          column_of(index / kChunk) + index % kChunk < columns ? mean : 0.0F;
  }
  const float scale = rsqrtf(mean_square(values, columns) + op.epsilon);

#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if constexpr (!kEarlyGains) gains[chunk] = load(op.gain, chunk);
    const Floats<kChunk> bias = kUsual ? Floats<kChunk>{} : load(op.bias, chunk);
#pragma unroll
    for (int index = 0; index < kChunk; ++index)
      values[chunk][index] = fmaf(values[chunk][index] * scale, gains[chunk][index], bias[index]);
    store_columns<kChunk, kUsual>(op.out, row, column_of(chunk), values[chunk]);
  }
}

template <int kChunks, bool kUsual>
__global__ __launch_bounds__(most_threads(kChunks)) void add_norm_kernel(const AddNorm op) {
  release_successor();
  add_and_normalise<kChunks, kUsual>(op, [](const Vector<kChunk, BFloat16>& chunk) { return chunk; });
}

struct FusedArguments {
  AddNorm op;
  Peers peers;
};

template <bool kUsual>
__global__ __launch_bounds__(kPeerThreads) void sum_and_add_norm_kernel(
    const __grid_constant__ FusedArguments arguments) {
  release_before_exchange(arguments.peers);
  add_and_normalise<1, kUsual>(arguments.op, [&](const PeerChunk& own) {
    const PeerChunk sum = sum_over_ranks(arguments.peers, own);
    release_successor();
    return sum;
  });
}

LaunchShape shape_for(const AddNorm& op, int chunks) {
  return {dim3(op.residual.rows),
          static_cast<uint32_t>(round_up(divide_up(op.residual.columns, chunks * kChunk), 32))};
}

bool is_usual(const AddNorm& op) {
  return op.residual.columns % kChunk == 0 && op.kind == NormKind::kRootMeanSquare && op.bias == nullptr &&
         op.pending_gain == nullptr;
}

}  // namespace

void run_add_norm(const Device& device, const AddNorm& op) {
  const int columns = op.residual.columns;
  require(columns <= 8 * kChunk * most_threads(8), "the GPU supports a hidden_size of 32768 at most");
  if (columns > kChunk * most_threads(1))
    return launch(device, add_norm_kernel<8, false>, shape_for(op, 8), op);
  launch(device, is_usual(op) ? add_norm_kernel<1, true> : add_norm_kernel<1, false>, shape_for(op, 1), op);
}

void run_add_norm(const Device& device, const AddNorm& op, const Peers& peers) {
  launch(device, is_usual(op) ? sum_and_add_norm_kernel<true> : sum_and_add_norm_kernel<false>,
         shape_for(op, 1), FusedArguments{op, peers});
}

}  // namespace katydid::cuda::portable
