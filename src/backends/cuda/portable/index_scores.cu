// Index scores for any size and page. A warp keeps 32 keys in registers as the rows of mma.sync, and takes
// the heads of each token of the group eight at a time.

#include "backends/cuda/portable/index_common.cuh"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {
namespace {

constexpr int kWarps = 12;
constexpr int kRowBlocks = 2;  // of 16 keys
constexpr int kWarpKeys = 16 * kRowBlocks;

// A lane holds a quarter of a vector's channels, in kWords words. Keys and queries are cut alike, so the
// order does not matter.
template <int kWords>
__device__ __forceinline__ Vector<kWords, uint32_t> load_quarter(const uint8_t* vector, bool valid) {
  return load_packed<kWords>(reinterpret_cast<const uint32_t*>(vector) + lane_index() % 4 * kWords,
                             valid ? kWords : 0);
}

template <int kWords>
__device__ __forceinline__ void score_keys(const IndexScores& op, const ScoreSpan& span, int first_key) {
  constexpr int kSize = 16 * kWords;
  const IndexCache cache(op.cache, kSize, op.step.page_shift);
  const int lane = lane_index();
  uint32_t keys[kRowBlocks][kWords][4];
  float scales[kRowBlocks] = {};  // of the rows whose totals this lane gets
#pragma unroll
  for (int block = 0; block < kRowBlocks; ++block) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int position = first_key + 16 * block + 8 * side + lane / 4;
      const bool valid = position < span.keys;
      const int page = valid ? op.step.pages[span.first_page + (position >> cache.page_shift)] : 0;
      const auto words = load_quarter<kWords>(cache.key(page, position), valid);
      if (valid && side == lane % 2) scales[block] = *cache.scale(page, position);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        keys[block][word][side] = widen_alternate(words[word], 0);
        keys[block][word][side + 2] = widen_alternate(words[word], 1);
      }
    }
  }

  const int heads = op.shape.index_heads;
  for (int token = 0; token < span.tokens; ++token) {
    const int64_t first_vector = int64_t{span.token_row + token} * heads;
    float parts[kRowBlocks][2] = {};
#pragma unroll 2
    for (int head = 0; head < heads; head += 8) {
      const auto query = load_quarter<kWords>(op.queries.values + (first_vector + head + lane / 4) * kSize,
                                              head + lane / 4 < heads);
      const int column = head + lane % 4 * 2;
      const Floats<2> weights = load_floats<2>(op.queries.weights + first_vector + column, heads - column);
#pragma unroll
      for (int block = 0; block < kRowBlocks; ++block) {
        float sums[4] = {};
#pragma unroll
        for (int word = 0; word < kWords; ++word)
          multiply_float16(sums, keys[block][word], widen_alternate(query[word], 0),
                           widen_alternate(query[word], 1));
#pragma unroll
        for (int index = 0; index < 4; ++index)
          parts[block][index / 2] += weights[index % 2] * fmaxf(sums[index], 0);
      }
    }
    float* scores = score_row(op.wave, span, token) + first_key + lane / 4 + lane % 2 * 8;
#pragma unroll
    for (int block = 0; block < kRowBlocks; ++block) {
      const float total = total_of_row(parts[block][0], parts[block][1]) * 0x1p16F;
      if (lane % 4 < 2) scores[16 * block] = total * scales[block];
    }
  }
}

template <int kWords>
__global__ __launch_bounds__(32 * kWarps, 1) void score_index_kernel(const __grid_constant__ IndexScores op) {
  ScoreSpan span = op.wave.spans[blockIdx.x];
  if (span.tokens == 0) return stand_aside();
  release_and_wait();
  const int warp = warp_index();
  for (;; span = op.wave.spans[span.next]) {
    const int end = min(span.end_tile * kIndexTileKeys, span.keys);
    for (int key = span.first_tile * kIndexTileKeys + warp * kWarpKeys; key < end; key += kWarps * kWarpKeys)
      score_keys<kWords>(op, span, key);
    if (span.next == 0) break;
  }
}

}  // namespace

void score_index(const Device& device, const IndexScores& op) {
  const int size = op.shape.index_size;
  const auto kernel = size == 16   ? score_index_kernel<1>
                      : size == 32 ? score_index_kernel<2>
                      : size == 64 ? score_index_kernel<4>
                                   : score_index_kernel<8>;
  launch(device, kernel, {dim3(device.multiprocessors()), 32 * kWarps}, op);
}

}  // namespace katydid::cuda::portable
