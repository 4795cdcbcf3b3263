#pragma once

// Gathers queries and keys into the stages of latent attention, and widens FP8 keys where they land.

#include "backends/cuda/hopper/latent_stage.cuh"

namespace katydid::cuda::hopper::latent {

// Eight lanes move a row, 16 bytes each of every slab, and a thread has part in a row for each pass.
template <int kHeads>
struct RowMover {
  int chunk;
  int first_row;

  // Read afresh each time. Addresses that the compiler could work out ahead would not fit beside the sums.
  __device__ __forceinline__ RowMover() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    chunk = thread % 8;
    first_row = (thread - kScoringThreads) / 8;
  }

  static constexpr int kRowStep = kSummingThreads<kHeads> / 8;
  static constexpr int kPasses = kBlockKeys / kRowStep;

  // How many of this warp's passes fall within the first `rows`.
  __device__ __forceinline__ static int passes(int rows) {
    return (rows - (warp_index() - kScoringThreads / 32) * 4 + kRowStep - 1) / kRowStep;
  }

  __device__ __forceinline__ int row(int pass) const { return first_row + pass * kRowStep; }
  __device__ __forceinline__ uint32_t place(Stage stage, int slab, int pass) const {
    return stage.slab(slab) + pass * kRowStep * 128 + swizzled<128>(first_row, chunk);
  }
};

// Runs ahead of the scorers by as many stages as there are.
template <int kHeads, bool kFloat8>
class Loader {
  using Mover = RowMover<kHeads>;

 public:
  __device__ Loader(const LatentArguments& arguments, const BlockShare<kHeads>& share)
      : arguments_(arguments), share_(share), index_(share.first_work) {}

  // Starts to fill a stage that no thread is using.
  __device__ __forceinline__ void fill(Stage stage) {
    narrow_rows_ &= ~(0xFFU << 8 * stage.index);
    if (key_ < end_key_) {
      const int rows = min(round_up(end_key_ - key_, kKeyStep), kBlockKeys);
      copy_keys(stage, rows);
      if constexpr (kFloat8) narrow_rows_ |= rows << 8 * stage.index;
      if constexpr (!kFloat8) stage.full().arrive_after_copies();
      key_ += kBlockKeys;
      if (key_ < end_key_) find_slots();
    } else if (index_ < share_.end_work) {
      const int token_row = open_work();
      wait_for_predecessor();
      copy_queries(stage, token_row);
    }
    if constexpr (kFloat8) commit_copies();
  }

  // Finishes the stage that was filled before the latest, in two parts so that other work can come between.
  template <int kPart>
  __device__ __forceinline__ void widen(Stage stage) const {
    const int rows = narrow_rows_ >> 8 * stage.index & 0xFF;
    if (rows == 0) return;
    if constexpr (kPart == 0) {
      wait_for_copies<1>();
      __syncwarp();
    }
    const int passes = Mover::passes(rows);
    if (Mover::kPasses == 2 && passes == 2) widen_groups<kPart, Mover::kPasses>(stage);
    if (passes == 1) widen_groups<kPart, 1>(stage);
    // The scorers fence these writes for wgmma: a fence here could wait for the next stage's copies.
    if constexpr (kPart == 1) stage.full().arrive();
  }

 private:
  static constexpr int kGroups = kRank / kScaleBlock;
  static constexpr int kSlotBytes = kFloat8 ? kRank + kGroups * sizeof(float) + 128 : 2 * kRank + 128;

  template <int kPart, int kPasses>
  __device__ __forceinline__ static void widen_groups(Stage stage) {
    const Mover mover;
    // Backwards, since the scales lie in the first slab.
    constexpr int kLastGroup = kGroups - 1 - 2 * kPart;
    // With one row, both groups fit in registers.
    constexpr int kAtOnce = 2 / kPasses;
#pragma unroll
    for (int first = 0; first < 2; first += kAtOnce) {
      uint2 bytes[2][2];
      float scales[2];
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const int group = kLastGroup - first - index / kPasses;
        scales[index] = at_shared<float>(scale_place(mover, stage, index % kPasses))[group];
#pragma unroll
        for (int half = 0; half < 2; ++half)
          bytes[index][half] = *at_shared<uint2>(
              narrow_place(mover, stage, group, index % kPasses, half * 64 + mover.chunk * 8));
      }
      __syncwarp();
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const int group = kLastGroup - first - index / kPasses;
        const __nv_bfloat162 factor = __float2bfloat162_rn(scales[index] * 0x1p120F);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto [low, high] = bytes[index][half];
          *at_shared<uint4>(mover.place(stage, 2 * group + half, index % kPasses)) = {
              widen_pair<0>(low, factor), widen_pair<1>(low, factor), widen_pair<0>(high, factor),
              widen_pair<1>(high, factor)};
        }
      }
    }
  }

  // E4M3's bits in BF16's fields stand for 2^-120 of its value, subnormals included. The factor makes that
  // good.
  template <int kPair>
  __device__ __forceinline__ static uint32_t widen_pair(uint32_t word, __nv_bfloat162 factor) {
    uint32_t extended;  // each byte under a copy of its sign
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "n"(kPair == 0 ? 0x9180 : 0xB3A2));
    const uint32_t bits = extended << 4 & 0x87F087F0;
    const __nv_bfloat162 product = __hmul2(*reinterpret_cast<const __nv_bfloat162*>(&bits), factor);
    return *reinterpret_cast<const uint32_t*>(&product);
  }

  // A group of FP8 values waits in the second of the two slabs that it will fill. Neighbouring rows swap
  // halves, to use different banks.
  __device__ __forceinline__ static uint32_t narrow_place(Mover mover, Stage stage, int group, int pass,
                                                          int byte) {
    return stage.slab(2 * group + 1) + mover.row(pass) * 128 + (byte ^ (mover.first_row % 2 * 64));
  }
  __device__ __forceinline__ static uint32_t scale_place(Mover mover, Stage stage, int pass) {
    return stage.slab(0) + pass * Mover::kRowStep * 128 + swizzled<128>(mover.first_row, 0);
  }

  // Returns its token row.
  __device__ __forceinline__ int open_work() {
    const LatentWork* work = arguments_.work + index_++;
    const int4 fields = __ldg(reinterpret_cast<const int4*>(work));
    const int first_page = __ldg(&work->first_page);
    const int top_k = arguments_.heads.shape.top_k;
    selected_ = top_k > 0 && uniform(fields.y) >= top_k;
    key_ = uniform(fields.z);
    end_key_ = uniform(fields.w);
    list_start_ = uniform(selected_ ? fields.x * top_k : first_page);
    // Page tables, unlike selections, are known before the predecessor ends.
    if (selected_) wait_for_predecessor();
    find_slots();
    return fields.x;
  }

  __device__ __forceinline__ int slot_shift() const { return selected_ ? 0 : arguments_.page_shift; }

  // Reads where the next keys are, a stage before that is needed.
  __device__ __forceinline__ void find_slots() {
    const Mover mover;
#pragma unroll
    for (int pass = 0; pass < Mover::kPasses; ++pass) {
      const int key = min(key_ + mover.row(pass), end_key_ - 1);
      const uint32_t entry = list_start_ + (key >> slot_shift());
      slots_or_pages_[pass] =
          selected_ ? __ldcg(arguments_.heads.selection + entry) : __ldg(arguments_.pages + entry);
    }
  }

  __device__ __forceinline__ void copy_queries(Stage stage, int token_row) const {
    const Mover mover;
    const LatentHeads& heads = arguments_.heads;
    // mma.sync multiplies 16 rows even for 8 heads.
#pragma unroll
    for (int pass = 0; pass < divide_up(kHeads, Mover::kRowStep); ++pass) {
      if (mover.row(pass) >= max(kHeads, 16)) break;
      const bool exists = mover.row(pass) < share_.heads;
      const int head = share_.first_head + (exists ? mover.row(pass) : 0);
      const uint16_t* absorbed = heads.absorbed.as<uint16_t>() + int64_t{token_row} * heads.absorbed.columns +
                                 head * arguments_.absorbed_stride + mover.chunk * 8;
#pragma unroll
      for (int slab = 0; slab < kLatentSlabs; ++slab)
        copy_async(mover.place(stage, slab, pass), absorbed + slab * 64, exists);
      copy_async(mover.place(stage, kLatentSlabs, pass),
                 heads.queries.as<uint16_t>() + int64_t{token_row} * heads.queries.columns +
                     (head + 1) * heads.query_stride - 64 + mover.chunk * 8,
                 exists);
    }
    stage.full().arrive_after_copies();
  }

  // Rows past the last key become zeros as far as they are summed: they get no weight, but zero times NaN is
  // NaN.
  __device__ __forceinline__ void copy_keys(Stage stage, int rows) const {
    const Mover mover;
    const uint64_t policy = cache_policy(arguments_.reads_keys_once ? Reuse::kOnce : Reuse::kAgain);
    const int shift = slot_shift();
#pragma unroll
    for (int pass = 0; pass < Mover::kPasses; ++pass) {
      if (pass >= Mover::passes(rows)) break;
      const int key = key_ + mover.row(pass);
      const bool exists = key < end_key_;
      const uint32_t slot = (slots_or_pages_[pass] << shift) + (key & ((1 << shift) - 1));
      const std::byte* source = static_cast<const std::byte*>(arguments_.heads.cache) +
                                uint64_t{slot} * kSlotBytes + mover.chunk * 16;
      if constexpr (kFloat8) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          copy_async(narrow_place(mover, stage, group, pass, mover.chunk * 16), source + group * kScaleBlock,
                     exists, policy);
        if (mover.chunk == 0) copy_async(scale_place(mover, stage, pass), source + kRank, exists, policy);
      } else {
#pragma unroll
        for (int slab = 0; slab < kLatentSlabs; ++slab)
          copy_async(mover.place(stage, slab, pass), source + slab * 128, exists, policy);
      }
      copy_async(mover.place(stage, kLatentSlabs, pass), source + kSlotBytes - 128, exists, policy);
    }
  }

  const LatentArguments& arguments_;
  const BlockShare<kHeads>& share_;
  int index_;
  int key_ = 0;
  int end_key_ = 0;
  bool selected_ = false;
  uint32_t list_start_ = 0;  // in the selection or the page tables
  int slots_or_pages_[Mover::kPasses] = {};
  uint32_t narrow_rows_ = 0;  // a byte for each stage: how many rows of FP8 it holds
};

}  // namespace katydid::cuda::hopper::latent
