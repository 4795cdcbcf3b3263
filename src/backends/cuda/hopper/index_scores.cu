// Index scores with wgmma: a tile of 64 keys is the left operand, and the heads of one or more tokens the
// right. One warp loads keys into a ring of stages, and another each span's queries into one of two slots.

#include "backends/cuda/hopper/index_scores.h"
#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/tensor_map.h"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/portable/index_common.cuh"

namespace katydid::cuda::hopper {
namespace {

constexpr int kSize = 128;
constexpr int kTileBytes = kIndexTileKeys * kSize;
constexpr int kScaleBytes = kIndexTileKeys * sizeof(float);
constexpr int kStages = 10;
// The copy engine sees the cache as rows of kSize bytes, scales included, and no op says where it ends.
constexpr int kTileRows = (kTileBytes + kScaleBytes) / kSize;
constexpr int64_t kCacheRows = int64_t{1} << 30;

// Decoding is bound by memory: warpgroups take tiles in turn, and a block leaves half of its multiprocessor
// to the kernels before and after it. Otherwise every warpgroup multiplies every tile, by tokens of its own.
template <int kIndexHeads, bool kIsDecoding>
struct Shape {
  static constexpr int kHeads = kIndexHeads;
  static constexpr bool kDecoding = kIsDecoding;
  static constexpr int kColumns = kDecoding ? kHeads : 128;  // of one warpgroup
  static constexpr int kTokens = kColumns / kHeads;          // likewise
  static constexpr int kTurns = kDecoding ? 2 : 1;
  static constexpr int kSharers = kDecoding ? 1 : kIndexGroupHeads / kColumns;
  static constexpr int kMultiplyingWarps = 4 * kTurns * kSharers;
  static constexpr int kThreads = 32 * (kMultiplyingWarps + 2);
  // A warpgroup that skipped a stage's phase could mistake the one before it for the one after.
  static_assert(kStages % kTurns == 0 && kSharers * kTokens <= kMostIndexGroupTokens);
};

struct Handover {
  uint64_t words[2];

  __device__ Barrier full() const { return {shared_address(&words[0])}; }
  __device__ Barrier empty() const { return {shared_address(&words[1])}; }

  __device__ __forceinline__ void initialize(int reading_warps) const {
    full().initialize(1);
    empty().initialize(reading_warps);
  }
};

template <typename Shape>
struct Shared {
  uint8_t keys[kStages][kTileBytes];
  uint8_t queries[2][Shape::kSharers][Shape::kColumns * kSize];
  float scales[kStages][kIndexTileKeys];
  float weights[2][Shape::kSharers][Shape::kColumns];
  Handover stages[kStages];
  Handover slots[2];
};

struct Arguments {
  CUtensorMap keys;
  CUtensorMap queries;
  IndexScores op;
};

struct RingPlace {
  int stage;
  uint32_t parity;

  __device__ __forceinline__ void advance(int steps) {
    stage += steps;
    if (stage < kStages) return;
    stage -= kStages;
    parity ^= 1;
  }
};

// Shuffled, so that the compiler knows it for the same in every lane and keeps the loops uniform.
__device__ __forceinline__ ScoreSpan read_span(const IndexWave& wave, int index) {
  const int word = reinterpret_cast<const int32_t*>(wave.spans + index)[threadIdx.x % 8];
  const auto field = [&](int place) { return __shfl_sync(kWholeWarp, word, place); };
  static_assert(sizeof(ScoreSpan) == 8 * sizeof(int32_t));
  return {field(0), field(1), field(2), field(3), field(4), field(5), field(6), field(7)};
}

template <typename Shape>
__device__ __forceinline__ void load_keys(const Arguments& arguments, ScoreSpan span, Shared<Shape>& shared) {
  const IndexScores& op = arguments.op;
  const IndexCache cache(op.cache, kSize, op.step.page_shift);
  const int page_rows = (kTileRows << cache.page_shift) / kIndexTileKeys;
  const uint64_t policy = cache_policy(Shape::kDecoding ? Reuse::kOnce : Reuse::kAgain);
  RingPlace place{0, 1};
  if (!Shape::kDecoding) wait_for_predecessor();
  for (;; span = read_span(op.wave, span.next)) {
    for (int first = span.first_tile; first < span.end_tile; first += 32) {
      const int own = min(first + lane_index(), span.end_tile - 1) * kIndexTileKeys;
      const int pages = op.step.pages[span.first_page + (own >> cache.page_shift)];
      const int end = min(first + 32, span.end_tile);
#pragma unroll 1
      for (int tile = first; tile < end; ++tile, place.advance(1)) {
        const int page = __shfl_sync(kWholeWarp, pages, tile - first);
        const int position = tile * kIndexTileKeys;
        // A decode step writes only to the end of a sequence, so the other tiles need not wait.
        if (Shape::kDecoding && position + kIndexTileKeys + kMaxDraftTokens >= span.keys)
          wait_for_predecessor();
        const Handover& stage = shared.stages[place.stage];
        stage.empty().wait(place.parity);
        if (elect_one()) {
          stage.full().arrive_expecting(kTileBytes + kScaleBytes);
          load_box(shared_address(shared.keys[place.stage]), arguments.keys,
                   {0, page * page_rows + cache.in_page(position), 0}, stage.full(), policy);
          load_bytes(shared_address(shared.scales[place.stage]), cache.scale(page, position), kScaleBytes,
                     stage.full());
        }
        __syncwarp();
      }
    }
    if (span.next == 0) break;
  }
}

template <typename Shape>
__device__ __forceinline__ void load_queries(const Arguments& arguments, ScoreSpan span,
                                             Shared<Shape>& shared) {
  const IndexScores& op = arguments.op;
  const uint64_t policy = cache_policy(Reuse::kAgain);
  wait_for_predecessor();
  release_successor();
  for (uint32_t number = 0;; ++number, span = read_span(op.wave, span.next)) {
    const Handover& slot = shared.slots[number % 2];
    slot.empty().wait((number / 2 + 1) % 2);
    if (elect_one()) {
      // A box may take in the rows of other tokens, which reach only sums that are never stored.
      const int boxes = divide_up(span.tokens, Shape::kTokens);
      const int first_vector = span.token_row * Shape::kHeads;
      const uint32_t weight_bytes = span.tokens * Shape::kHeads * sizeof(float);
      slot.full().arrive_expecting(boxes * Shape::kColumns * kSize + weight_bytes);
#pragma unroll
      for (int box = 0; box < Shape::kSharers; ++box) {
        if (box >= boxes) break;
        load_box(shared_address(shared.queries[number % 2][box]), arguments.queries,
                 {0, first_vector + box * Shape::kColumns, 0}, slot.full(), policy);
      }
      load_bytes(shared_address(shared.weights[number % 2]), op.queries.weights + first_vector, weight_bytes,
                 slot.full());
    }
    __syncwarp();
    if (span.next == 0) break;
  }
}

__device__ __forceinline__ void hand_back(const Handover& handover) {
  __syncwarp();
  handover.empty().arrive_in_block(0, lane_index() == 0);
}

// One token's score for this lane's key, before the key's scale.
template <int kHeads>
__device__ __forceinline__ float weigh_heads(const float* sums, const float2* weights) {
  float parts[4] = {};
#pragma unroll
  for (int index = 0; index < kHeads / 2; ++index)
    parts[index % 4] +=
        (index % 2 == 0 ? weights[index / 4].x : weights[index / 4].y) * fmaxf(sums[index], 0);
  return total_of_row(parts[0] + parts[1], parts[2] + parts[3]);
}

// These warps write only after queries have arrived, and their loader waits for the predecessor.
template <typename Shape>
__device__ __forceinline__ void score_tiles(const IndexWave& wave, ScoreSpan span, int warp,
                                            Shared<Shape>& shared) {
  const int lane = lane_index();
  const int key = warp % 4 * 16 + lane / 4 + lane % 2 * 8;
  const int sharer = warp / 4 % Shape::kSharers;
  int skipped = warp / 4 / Shape::kSharers;  // a span's tiles before this warpgroup's first turn
  RingPlace place{skipped, 0};
  for (uint32_t number = 0;; ++number, span = read_span(wave, span.next)) {
    const int tokens = span.tokens - sharer * Shape::kTokens;
    int tile = span.first_tile + skipped;
    float* scores = score_row(wave, span, sharer * Shape::kTokens) + tile * kIndexTileKeys + key;
    const int row_floats = wave.row_floats(span);
    const uint32_t queries = shared_address(shared.queries[number % 2][sharer]);
    shared.slots[number % 2].full().wait(number / 2 % 2);
    float2 weights[Shape::kColumns / 8];
#pragma unroll
    for (int index = 0; index < Shape::kColumns / 8; ++index)
      weights[index] =
          reinterpret_cast<const float2*>(shared.weights[number % 2][sharer])[4 * index + lane % 4];

#pragma unroll 1
    for (; tile < span.end_tile; tile += Shape::kTurns, place.advance(Shape::kTurns)) {
      const Handover& stage = shared.stages[place.stage];
      stage.full().wait(place.parity);
      if (!Shape::kDecoding && tokens <= 0) {
        hand_back(stage);
        continue;
      }
      const float scale = shared.scales[place.stage][key];
      float sums[Shape::kColumns / 2];
      pin(sums);
      multiply_slabs<true>(sums, Operand::at(shared_address(shared.keys[place.stage])), Operand::at(queries),
                           false);
      wait_for_products<0>();
      pin(sums);
      hand_back(stage);
      float totals[Shape::kTokens];
#pragma unroll
      for (int token = 0; token < Shape::kTokens; ++token) {
        totals[token] = scale * weigh_heads<Shape::kHeads>(sums + token * Shape::kHeads / 2,
                                                           weights + token * Shape::kHeads / 8);
      }
#pragma unroll
      for (int token = 0; token < Shape::kTokens; ++token) {
        if (lane % 4 < 2 && token < tokens) scores[int64_t{token} * row_floats] = totals[token];
      }
      scores += Shape::kTurns * kIndexTileKeys;
      __syncwarp();
    }
    skipped = tile - span.end_tile;
    hand_back(shared.slots[number % 2]);
    if (span.next == 0) break;
  }
}

template <typename Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kDecoding ? 2 : 1) void score_index_kernel(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(memory);
  const int warp = warp_index();
  // While the other warps' first read is on its way.
  if (warp == 0 && elect_one()) {
#pragma unroll
    for (const Handover& stage : shared.stages) stage.initialize(4 * Shape::kSharers);
#pragma unroll
    for (const Handover& slot : shared.slots) slot.initialize(Shape::kMultiplyingWarps);
    Barrier::publish_initialization();
  }
  __syncwarp();
  const ScoreSpan span = read_span(arguments.op.wave, static_cast<int>(blockIdx.x));
  if (span.tokens == 0) return stand_aside();
  if (warp == Shape::kMultiplyingWarps && elect_one()) {
    prefetch_map(arguments.keys);
    prefetch_map(arguments.queries);
  }
  __syncthreads();
  if (warp < Shape::kMultiplyingWarps) {
    score_tiles(arguments.op.wave, span, warp, shared);
  } else if (warp == Shape::kMultiplyingWarps) {
    load_keys(arguments, span, shared);
  } else {
    load_queries(arguments, span, shared);
  }
}

template <typename Shape>
void launch_scores(const Device& device, const IndexScores& op) {
  const ByteGrid queries{op.queries.values, kSize, int64_t{op.step.shape.token_rows} * Shape::kHeads};
  launch(device, score_index_kernel<Shape>,
         {dim3(device.multiprocessors()), Shape::kThreads, sizeof(Shared<Shape>)},
         Arguments{make_tensor_map({op.cache, kSize, kCacheRows}, kSize, kIndexTileKeys),
                   make_tensor_map(queries, kSize, Shape::kColumns), op});
}

}  // namespace

void score_index(const Device& device, const IndexScores& op) {
  if (op.shape.index_heads == 32) {
    (op.wave.decoding ? launch_scores<Shape<32, true>> : launch_scores<Shape<32, false>>)(device, op);
  } else {
    (op.wave.decoding ? launch_scores<Shape<64, true>> : launch_scores<Shape<64, false>>)(device, op);
  }
}

}  // namespace katydid::cuda::hopper
