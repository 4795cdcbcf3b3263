// AddLowRank in two launches. `shrink` multiplies each tile of rows by its slot's A, and `expand` by its B.
// Both fetch their factors before they wait for their predecessor.

#include "backends/cuda/portable/instructions.cuh"
#include "backends/cuda/portable/low_rank.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kThreads = kAdapterTileRows * kRankChunk;
constexpr int kWarps = kThreads / 32;
// A warp expands two spans of so many columns: neighbours, or gates and their ups.
constexpr int kSpan = 32;

struct Arguments {
  AddLowRank op;
  const AdapterTile* tiles;
  int pieces;
  int chunks;

  __device__ const BFloat16* factors() const { return static_cast<const BFloat16*>(op.factors); }

  // Where the first piece's sums lie.
  __device__ float* shrunk(int row, int part, int chunk) const {
    return static_cast<float*>(op.scratch) +
           ((int64_t{row} * op.parts + part) * chunks + chunk) * pieces * kRankChunk;
  }

  __device__ int part_of(int column) const {
    int part = 0;
#pragma unroll
    for (int index = 1; index < kMaxAdaptedParts; ++index)
      part += index < op.parts && column >= op.part_ends[index - 1];
    return part;
  }
};

template <bool kWhole>
__device__ __forceinline__ uint4 load_eight(const BFloat16* source, int valid) {
  if constexpr (kWhole) return valid > 0 ? *reinterpret_cast<const uint4*>(source) : uint4{};
  const Vector<8, uint16_t> packed = load_packed<8>(reinterpret_cast<const uint16_t*>(source), valid);
  const auto pair = [&](int index) { return packed[index] | uint32_t{packed[index + 1]} << 16; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// A block takes one piece of the inputs, for one chunk of one part's ranks. The order of a product's inputs
// is free, so eight neighbours in memory are a lane's operands of two products as they stand.
template <bool kWhole>
__global__ __launch_bounds__(kThreads) void shrink(const __grid_constant__ Arguments arguments) {
  constexpr int kWarpInputs = kShrinkPiece / kWarps;
  constexpr int kSteps = kWarpInputs / 32;
  __shared__ float partial[kWarps][kAdapterTileRows][kRankChunk];
  const AddLowRank& op = arguments.op;
  const AdapterTile& tile = arguments.tiles[blockIdx.y];
  const int part = blockIdx.x % op.parts;
  const int piece = blockIdx.x / op.parts % arguments.pieces;
  const int chunk = blockIdx.x / op.parts / arguments.pieces;
  const int group = lane_index() / 4;
  const int quad = lane_index() % 4;
  const int slot = tile.slot;
  const int rows[2] = {tile.rows[group], tile.rows[group + 8]};
  const int summed_row = tile.rows[threadIdx.x / kRankChunk];
  const int rank = slot >= 0 ? op.ranks[slot * kMaxAdaptedParts + part] - chunk * kRankChunk : 0;
  if (rank <= 0) return stand_aside();
  release_successor();

  const int first = piece * kShrinkPiece + warp_index() * kWarpInputs + quad * 8;
  const auto load_row = [&](uint4(&words)[kSteps], const BFloat16* row, bool present) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = first + step * 32;
      words[step] = load_eight<kWhole>(row + column, present ? op.input.columns - column : 0);
    }
  };
  uint4 factors[2][kSteps];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = group + 8 * half;
    load_row(
        factors[half],
        arguments.factors() + op.first_of_a(slot, part) + (chunk * kRankChunk + own) * op.factor_columns(),
        own < rank);
  }
  wait_for_predecessor();
  uint4 inputs[2][kSteps];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    load_row(inputs[half], op.input.as<BFloat16>() + int64_t{rows[half]} * op.input.columns, rows[half] >= 0);

  float sums[2][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4& upper = inputs[0][step];
    const uint4& lower = inputs[1][step];
    const uint32_t early[4] = {upper.x, lower.x, upper.y, lower.y};
    const uint32_t late[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply_bfloat16(sums[half], early, factors[half][step].x, factors[half][step].y);
      multiply_bfloat16(sums[half], late, factors[half][step].z, factors[half][step].w);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int index = 0; index < 4; ++index)
      partial[threadIdx.x / 32][group + index / 2 * 8][half * 8 + quad * 2 + index % 2] = sums[half][index];
  }
  __syncthreads();
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp)
    total += partial[warp][threadIdx.x / kRankChunk][threadIdx.x % kRankChunk];
  if (summed_row >= 0)
    arguments.shrunk(summed_row, part, chunk)[piece * kRankChunk + threadIdx.x % kRankChunk] = total;
}

// What a block of either expanding kernel knows of its tile. Whole warps call its methods.
class ShrunkTile {
 public:
  __device__ explicit ShrunkTile(const Arguments& arguments)
      : arguments_(arguments),
        slot_(arguments.tiles[blockIdx.y].slot),
        summed_row_(arguments.tiles[blockIdx.y].rows[threadIdx.x / kRankChunk]),
        lane_rank_(slot_ >= 0 && lane_index() < arguments.op.parts
                       ? arguments.op.ranks[slot_ * kMaxAdaptedParts + lane_index()]
                       : 0) {}

  __device__ bool idle() const {
    if (slot_ == kUnusedTile) return true;
    return !arguments_.op.activates() && !__any_sync(kWholeWarp, lane_rank_ > 0);
  }
  __device__ int rank_of(int part) const { return __shfl_sync(kWholeWarp, lane_rank_, part); }
  __device__ const BFloat16* factors_of(int rank) const {
    return arguments_.factors() + arguments_.op.first_of_b(max(slot_, 0)) +
           rank * arguments_.op.factor_columns();
  }

  // [kAdapterTileRows, kRankChunk] of A * input, with zeros beyond the rank.
  __device__ BFloat16* values(int part, int chunk) const {
    extern __shared__ uint4 shared_values[];
    return reinterpret_cast<BFloat16*>(shared_values) + (part * arguments_.chunks + chunk) * kThreads;
  }

  // Fills `values` of some parts, by adding up their pieces in order.
  template <int kPartsAtOnce, int kPiecesAtOnce>
  __device__ void gather(int first_part, int last_part) const {
    const int place = threadIdx.x % kRankChunk;
    for (int part = first_part; part <= last_part; part += kPartsAtOnce) {
      int ranks[kPartsAtOnce];
      int most = 0;
#pragma unroll
      for (int index = 0; index < kPartsAtOnce; ++index)
        most = max(most, ranks[index] = rank_of(part + index));
      for (int chunk = 0; chunk * kRankChunk < most; ++chunk) {
        float totals[kPartsAtOnce] = {};
        for (int first = 0; first < arguments_.pieces; first += kPiecesAtOnce) {
          float loaded[kPartsAtOnce][kPiecesAtOnce];
#pragma unroll
          for (int index = 0; index < kPartsAtOnce; ++index) {
            const bool present = summed_row_ >= 0 && chunk * kRankChunk + place < ranks[index];
            const float* source =
                arguments_.shrunk(summed_row_, part + index, chunk) + first * kRankChunk + place;
#pragma unroll
            for (int piece = 0; piece < kPiecesAtOnce; ++piece)
              loaded[index][piece] =
                  present && first + piece < arguments_.pieces ? source[piece * kRankChunk] : 0;
          }
#pragma unroll
          for (int index = 0; index < kPartsAtOnce; ++index) {
#pragma unroll
            for (int piece = 0; piece < kPiecesAtOnce; ++piece) totals[index] += loaded[index][piece];
          }
        }
#pragma unroll
        for (int index = 0; index < kPartsAtOnce; ++index) {
          if (ranks[index] > 0) values(part + index, chunk)[threadIdx.x] = __float2bfloat16(totals[index]);
        }
      }
    }
    __syncthreads();
  }

 private:
  const Arguments& arguments_;
  int slot_;
  int summed_row_;
  int lane_rank_;  // lane p has that of part p
};

// Of a span's B, four ranks of four columns each.
struct SpanFactors {
  uint2 ranks[4];

  __device__ void load(const ShrunkTile& tile, int span, int chunk, int rank) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int own = chunk * kRankChunk + lane_index() % 4 * 4 + index;
      const BFloat16* source = tile.factors_of(own) + span + lane_index() / 4 * 4;
      ranks[index] = own < rank ? *reinterpret_cast<const uint2*>(source) : uint2{};
    }
  }

  // Product j takes every fourth column from j on, which leaves a lane eight neighbours in each of its rows.
  __device__ void multiply(const BFloat16* values, Floats<8> (&sums)[2]) const {
    const uint2 upper = reinterpret_cast<const uint2*>(values)[lane_index()];
    const uint2 lower = reinterpret_cast<const uint2*>(values)[32 + lane_index()];
    const uint32_t left[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const auto pair = [&](const uint2& low, const uint2& high) {
        return __byte_perm(j < 2 ? low.x : low.y, j < 2 ? high.x : high.y, j % 2 == 0 ? 0x5410 : 0x7632);
      };
      float four[4] = {sums[0][j], sums[0][4 + j], sums[1][j], sums[1][4 + j]};
      multiply_bfloat16(four, left, pair(ranks[0], ranks[1]), pair(ranks[2], ranks[3]));
#pragma unroll
      for (int index = 0; index < 4; ++index) sums[index / 2][index % 2 * 4 + j] = four[index];
    }
  }
};

__device__ __forceinline__ Floats<8> widen_eight(const uint4& words) {
  const float2 pairs[4] = {unpack_bfloat16(words.x), unpack_bfloat16(words.y), unpack_bfloat16(words.z),
                           unpack_bfloat16(words.w)};
  return {{pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y, pairs[2].x, pairs[2].y, pairs[3].x, pairs[3].y}};
}

// For BF16 sums whose parts and halves are whole spans.
template <bool kGated>
__global__ __launch_bounds__(kThreads,
                             kGated ? 4 : 3) void expand(const __grid_constant__ Arguments arguments) {
  constexpr int kWarpOutputs = kGated ? kSpan : 2 * kSpan;
  const AddLowRank& op = arguments.op;
  const int rows[2] = {arguments.tiles[blockIdx.y].rows[lane_index() / 4],
                       arguments.tiles[blockIdx.y].rows[lane_index() / 4 + 8]};
  const ShrunkTile tile(arguments);
  if (tile.idle()) return stand_aside();
  release_successor();

  const int block_first = blockIdx.x * kWarps * kWarpOutputs;
  const int first = block_first + warp_index() * kWarpOutputs;
  const int own = lane_index() % 4 * 8;
  const auto start_of = [&](int span) { return first + span * (kGated ? op.out.columns : kSpan); };
  const auto exists = [&](int span) { return (kGated ? first : start_of(span)) < op.out.columns; };
  const auto rank_of = [&](int span) {
    const int rank = tile.rank_of(arguments.part_of(start_of(span)));
    return exists(span) ? rank : 0;
  };
  SpanFactors factors[2];
#pragma unroll
  for (int span = 0; span < 2; ++span) factors[span].load(tile, start_of(span), 0, rank_of(span));

  wait_for_predecessor();
  uint4 stored[2][2];
#pragma unroll
  for (int span = 0; span < 2; ++span) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      stored[span][half] = load_eight<true>(
          op.sums.as<BFloat16>() + int64_t{rows[half]} * op.sums.columns + start_of(span) + own,
          rows[half] >= 0 && exists(span));
    }
  }
  if constexpr (kGated) {
    tile.gather<2, 4>(0, op.parts - 1);
  } else {
    tile.gather<1, 16>(arguments.part_of(block_first),
                       arguments.part_of(block_first + kWarps * kWarpOutputs - 1));
  }

  Floats<8> sums[2][2];
#pragma unroll
  for (int span = 0; span < 2; ++span) {
    for (int half = 0; half < 2; ++half) sums[span][half] = widen_eight(stored[span][half]);
    const int rank = rank_of(span);
    for (int chunk = 0; chunk * kRankChunk < rank; ++chunk) {
      if (chunk > 0) factors[span].load(tile, start_of(span), chunk, rank);
      factors[span].multiply(tile.values(arguments.part_of(start_of(span)), chunk), sums[span]);
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int span = 0; span < (kGated ? 1 : 2); ++span) {
      if constexpr (kGated) {
        apply_gates(op.activation, sums[0][half], sums[1][half]);
      } else {
        activate(op.activation, sums[span][half]);
      }
      if (rows[half] < 0 || !exists(span)) continue;
      store_floats<true>(op.out.as<BFloat16>() + int64_t{rows[half]} * op.out.columns + start_of(span) + own,
                         sums[span][half]);
    }
  }
}

// For all other sums, which are narrow in any real model. A thread takes one output of one row.
template <typename Element>
__global__ __launch_bounds__(kThreads) void expand_plainly(const __grid_constant__ Arguments arguments) {
  const AddLowRank& op = arguments.op;
  const int place = threadIdx.x / kRankChunk;
  const int row = arguments.tiles[blockIdx.y].rows[place];
  const ShrunkTile tile(arguments);
  if (tile.idle()) return stand_aside();
  release_and_wait();
  tile.gather<2, 4>(0, op.parts - 1);

  const int output = blockIdx.x * kRankChunk + threadIdx.x % kRankChunk;
  const bool present = row >= 0 && output < op.out.columns;
  const auto sum_of = [&](int column) -> Floats<1> {
    const int part = arguments.part_of(column);
    const int rank = tile.rank_of(part);
    float sum =
        present ? static_cast<float>(op.sums.as<Element>()[int64_t{row} * op.sums.columns + column]) : 0;
    for (int j = 0; present && j < rank; ++j) {
      const BFloat16 value = tile.values(part, j / kRankChunk)[place * kRankChunk + j % kRankChunk];
      sum = fmaf(static_cast<float>(value), static_cast<float>(tile.factors_of(j)[column]), sum);
    }
    return {{sum}};
  };
  Floats<1> result = sum_of(output);
  if (op.gated) {
    apply_gates(op.activation, result, sum_of(op.out.columns + output));
  } else {
    activate(op.activation, result);
  }
  if (present) op.out.as<Element>()[int64_t{row} * op.out.columns + output] = static_cast<Element>(result[0]);
}

bool has_whole_spans(const AddLowRank& op) {
  bool whole = op.sums.type == DType::kBFloat16 && op.input.columns % 8 == 0 && op.out.columns % kSpan == 0;
  for (int part = 0; part < op.parts; ++part) whole = whole && op.part_ends[part] % kSpan == 0;
  return whole;
}

}  // namespace

void run_low_rank(const Device& device, const AddLowRank& op, const AdapterTile* tiles, int32_t tile_count) {
  const Arguments arguments{op, tiles, divide_up(op.input.columns, kShrinkPiece),
                            divide_up(op.max_rank, kRankChunk)};
  const bool aligned = op.input.columns % 8 == 0 && op.sums.columns % 8 == 0;
  launch(device, aligned ? shrink<true> : shrink<false>,
         {dim3(op.parts * arguments.pieces * arguments.chunks, tile_count), kThreads}, arguments);

  const auto launch_for = [&](void (*kernel)(Arguments), int block_outputs) {
    launch(device, kernel,
           {dim3(divide_up(op.out.columns, block_outputs), tile_count), kThreads,
            sizeof(BFloat16) * op.parts * arguments.chunks * kThreads},
           arguments);
  };
  if (!has_whole_spans(op)) {
    launch_for(op.sums.type == DType::kFloat32 ? expand_plainly<float> : expand_plainly<BFloat16>,
               kRankChunk);
  } else if (op.gated) {
    launch_for(expand<true>, kWarps * kSpan);
  } else {
    launch_for(expand<false>, kWarps * 2 * kSpan);
  }
}

}  // namespace katydid::cuda::portable
