// Exact top-k. Up to three histograms of a row's keys find the cut, and prefix sums then list what lies above
// it in order of position, so nothing depends on the order of atomics or on how the scores are spread.
//
// A block keeps a chunk of keys in shared memory, and reads a longer row again for each pass. When rows are
// few, blocks each select from a part of a long row, and the last to finish selects from what they chose.

#include <algorithm>

#include "backends/cuda/portable/index_common.cuh"
#include "backends/cuda/portable/instructions.cuh"

namespace katydid::cuda::portable {
namespace {

// Half a multiprocessor, so that a block can start beside the kernel that writes the scores.
constexpr int kThreads = 512;
// Keys move in quads. Odd, so that threads which each read such a run use different banks.
constexpr int kThreadQuads = 11;
constexpr int kChunkKeys = 4 * kThreadQuads * kThreads;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == 4 * kThreads && kChunkKeys < 1 << 15);
// Fewer parts of a row just over a chunk would gain nothing. Each must still hold top_k keys.
constexpr int kFewestParts = 4;
constexpr int kMostTopKToShare = kChunkKeys / kFewestParts - 64;

using Quad = Vector<4, uint32_t>;

struct Arguments : TopK {
  int chunk_quads;  // the room in shared memory
};

// Selects the keys from `least` up, and the first `ties` that are one less.
struct Cut {
  uint32_t least;
  int ties;
};

struct Shared {
  // Zero between passes, but for one more for each lane, which takes the keys that do not count.
  alignas(16) int bins[kBins + 32];
  int warp_totals[kThreads / 32];
  int bin;
  int above_bin;
  int in_bin;
};

struct Block {
  int thread;
  Shared& shared;
  Quad* keys;        // of a chunk
  uint16_t* chosen;  // places in `keys`

  __device__ Vector<4, int>& bin_quad(int index) const {
    return reinterpret_cast<Vector<4, int>*>(shared.bins)[index];
  }
};

// Orders as the scores rank. The addition in ordered_key makes every NaN the highest, which wraps to 0 here.
__device__ __forceinline__ uint32_t rank_key(float score) { return ordered_key(score) + 1; }
__device__ __forceinline__ float from_rank_key(uint32_t key) { return from_ordered_key(key - 1); }

// Thread t fills and visits quads t, t + kThreads and so on. The last is padded with 0, which loses every tie
// by coming last.
template <typename Visit>
__device__ __forceinline__ void load_chunk(const Block& block, const float* scores, int count, Visit visit) {
  constexpr int kAhead = 6;
  const auto fetch = [&](int index) {
    if (4 * index < count) copy_async(shared_address(block.keys + index), scores + 4 * index, true);
    commit_copies();
  };
#pragma unroll
  for (int step = 0; step < kAhead; ++step) fetch(block.thread + step * kThreads);
#pragma unroll 1
  for (int index = block.thread; 4 * index < count; index += kThreads) {
    fetch(index + kAhead * kThreads);
    wait_for_copies<kAhead>();
    Quad quad = block.keys[index];
#pragma unroll
    for (int element = 0; element < 4; ++element) quad[element] = rank_key(__uint_as_float(quad[element]));
    if (4 * index + 4 > count) {
#pragma unroll
      for (int element = 1; element < 4; ++element) {
        if (4 * index + element >= count) quad[element] = 0;
      }
    }
    block.keys[index] = quad;
    visit(quad);
  }
}

// The keys from `low` to `low + range`, told apart by their bits from `shift` up.
struct Digit {
  uint32_t low = 0;
  uint32_t range = 0xFFFFFFFF;
  int shift = 32 - kDigitBits;

  __device__ __forceinline__ void count(const Block& block, const Quad& quad) const {
    const Quad offsets = {quad[0] - low, quad[1] - low, quad[2] - low, quad[3] - low};
    if (min(min(offsets[0], offsets[1]), min(offsets[2], offsets[3])) > range) return;
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const uint32_t bin = offsets[element] <= range ? offsets[element] >> shift : kBins + block.thread % 32U;
      atomicAdd(block.shared.bins + bin, 1);
    }
  }
};

struct Totals {
  int before;  // of the threads before this one
  int all;
};

// A barrier must come between two calls.
__device__ __forceinline__ Totals add_up(const Block& block, int value) {
  const int warp = block.thread >> 5;
  const int lane = block.thread & 31;
  const int running = warp_running_sum(value);
  if (lane == 31) block.shared.warp_totals[warp] = running;
  __syncthreads();
  const int total = lane < kThreads / 32 ? block.shared.warp_totals[lane] : 0;
  return {running - value + __reduce_add_sync(kWholeWarp, lane < warp ? total : 0),
          __reduce_add_sync(kWholeWarp, total)};
}

// Finds the bin that holds the key of this rank, counted from 1 at the top, and clears the bins.
__device__ __forceinline__ void find_bin(const Block& block, int rank) {
  __syncthreads();
  const int own = kThreads - 1 - block.thread;
  const Vector<4, int> counts = block.bin_quad(own);
  block.bin_quad(own) = {};
  int above = add_up(block, counts[0] + counts[1] + counts[2] + counts[3]).before;
  int bin = 3;
  int in_bin = counts[3];
#pragma unroll
  for (int index = 2; index >= 0; --index) {
    if (above + in_bin >= rank) continue;
    above += in_bin;
    bin = index;
    in_bin = counts[index];
  }
  if (above < rank && rank <= above + in_bin) {
    block.shared.bin = 4 * own + bin;
    block.shared.above_bin = above;
    block.shared.in_bin = in_bin;
  }
  __syncthreads();
}

// Leaves a row of one chunk in `keys`.
__device__ __forceinline__ Cut find_cut(const Block& block, const float* scores, int count, int top_k) {
  Digit digit;
  int wanted = top_k;
#pragma unroll 1
  for (bool first_pass = true;; first_pass = false) {
    if (first_pass || count > kChunkKeys) {
#pragma unroll 1
      for (int first = 0; first < count; first += kChunkKeys) {
        load_chunk(block, scores + first, min(count - first, kChunkKeys), [&](const Quad& quad) {
          if (!first_pass) return digit.count(block, quad);
#pragma unroll
          for (int element = 0; element < 4; ++element)
            atomicAdd(block.shared.bins + (quad[element] >> Digit{}.shift), 1);
        });
      }
    } else {
#pragma unroll 1
      for (int index = block.thread; 4 * index < count; index += kThreads)
        digit.count(block, Quad(block.keys[index]));
    }
    find_bin(block, wanted);
    const uint32_t low = digit.low + (static_cast<uint32_t>(block.shared.bin) << digit.shift);
    wanted -= block.shared.above_bin;
    if (wanted == block.shared.in_bin) return {low, 0};
    if (digit.shift == 0) return {low + 1, wanted};
    digit = {low, (1U << digit.shift) - 1, max(digit.shift - kDigitBits, 0)};
  }
}

// A bit for each key of a run of quads that passes the test.
template <typename Test>
__device__ __forceinline__ uint64_t mark(const Quad* run, int quads, Test test) {
  uint64_t marks = 0;
#pragma unroll 1
  for (int index = quads - 1; index >= 0; --index) {
    const Quad quad = run[index];
    marks = marks << 4 | ((test(quad[0]) ? 1U : 0U) | (test(quad[1]) ? 2U : 0U) | (test(quad[2]) ? 4U : 0U) |
                          (test(quad[3]) ? 8U : 0U));
  }
  return marks;
}

// Lists the chunk's selected keys in order, takes its ties from the cut, and returns the list's length.
__device__ __forceinline__ int list_chosen(const Block& block, int count, Cut& cut) {
  const int quads = divide_up(count, 4);
  const int run = divide_up(quads, kThreads) | 1;
  const int first = block.thread * run;
  const int own = min(run, quads - first);
  const uint32_t least = cut.least;
  uint64_t marks = mark(block.keys + first, own, [=](uint32_t key) { return key >= least; });
  uint64_t tied =
      mark(block.keys + first, cut.ties > 0 ? own : 0, [=](uint32_t key) { return key == least - 1; });

  const Totals totals = add_up(block, __popcll(marks) + (__popcll(tied) << 16));
  const int ties_before = min(totals.before >> 16, cut.ties);
#pragma unroll 1
  for (int left = cut.ties - ties_before; left > 0 && tied != 0; --left) {
    marks |= tied & (0 - tied);
    tied &= tied - 1;
  }
  uint16_t* place = block.chosen + (totals.before & 0xFFFF) + ties_before;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll 1
    for (auto bits = static_cast<uint32_t>(marks >> 32 * half); bits != 0; bits &= bits - 1)
      *place++ = static_cast<uint16_t>(4 * first + 32 * half + __ffs(static_cast<int>(bits)) - 1);
  }
  __syncthreads();
  const int ties = min(totals.all >> 16, cut.ties);
  cut.ties -= ties;
  return (totals.all & 0xFFFF) + ties;
}

// Some scores, at least top_k, and where their selection goes. Score i belongs to the slot
// table[p >> shift] << shift | p's low bits, where p = first + i: a page table, or a list of slots.
struct Selection {
  const float* scores;
  int count;
  const int32_t* table;
  int shift;
  int first;
  int32_t* out_slots;
  float* out_scores;  // optional
};

__device__ __forceinline__ void select(const Block& block, const Selection& job, int top_k) {
  constexpr int kBatch = 4;
  Cut cut = find_cut(block, job.scores, job.count, top_k);
  int written = 0;
#pragma unroll 1
  for (int first = 0; first < job.count; first += kChunkKeys) {
    const int chunk = min(job.count - first, kChunkKeys);
    if (job.count > kChunkKeys) {
      __syncthreads();
      load_chunk(block, job.scores + first, chunk, [](const Quad& /*quad*/) {});
      __syncthreads();
    }
    const int listed = list_chosen(block, chunk, cut);
#pragma unroll 1
    for (int start = block.thread; start < listed; start += kBatch * kThreads) {
      int places[kBatch];
      int entries[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        places[index] = block.chosen[min(start + index * kThreads, listed - 1)];
        entries[index] = __ldcg(job.table + ((job.first + first + places[index]) >> job.shift));
      }
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const int item = start + index * kThreads;
        if (item >= listed) break;
        job.out_slots[written + item] =
            entries[index] << job.shift | ((job.first + first + places[index]) & ((1 << job.shift) - 1));
        if (job.out_scores != nullptr)
          job.out_scores[written + item] = from_rank_key(block.keys[places[index] / 4][places[index] % 4]);
      }
    }
    written += listed;
  }
}

KATYDID_SHARED int wanted_parts(int keys) {
  if (keys <= kChunkKeys) return 1;
  return keys <= kFewestParts * kChunkKeys ? kFewestParts : divide_up(keys, kChunkKeys);
}

__device__ __forceinline__ int parts_of(const IndexRow& row) {
  return min(wanted_parts(row.keys), static_cast<int>(gridDim.y));
}

// This block's part of the row, and then the whole if it is the last to finish.
__device__ __forceinline__ void select_row(const Arguments& arguments, const Block& block,
                                           const IndexRow& row) {
  const int top_k = arguments.top_k;
  const int part = static_cast<int>(blockIdx.y);
  int parts = parts_of(row);
  const int part_keys = round_up(divide_up(row.keys, parts), 4);
  const int first = part * part_keys;
  int32_t* selection = arguments.selection + int64_t{row.token_row} * top_k;
  Selection job{arguments.wave.scores + int64_t{row.score_tile} * arguments.wave.score_unit() + first,
                min(part_keys, row.keys - first),
                arguments.pages + row.first_page,
                arguments.page_shift,
                first,
                selection,
                nullptr};
  const TopKWorkspace& workspace = arguments.workspace;
  const int meeting = static_cast<int>(blockIdx.x * gridDim.y) * round_up(top_k, 4);
  if (parts > 1) {
    job.out_slots = workspace.slots + meeting + part * top_k;
    job.out_scores = workspace.scores + meeting + part * top_k;
  }
  // The bins are clear, and the last row's list has been read.
  __syncthreads();
  wait_for_predecessor();
#pragma unroll 1
  for (;; parts = 1) {
    select(block, job, top_k);
    if (parts == 1 || !arrives_last(workspace.arrivals + blockIdx.x, parts)) return;
    job = {workspace.scores + meeting, parts * top_k, workspace.slots + meeting, 0, 0, selection, nullptr};
  }
}

// A block takes several rows only in a grid that shares none, and padding comes last.
__global__ __launch_bounds__(kThreads, 2) void top_k_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  const IndexWave& wave = arguments.wave;
  IndexRow row = wave.rows[blockIdx.x];
  if (row.keys == 0 || blockIdx.y >= parts_of(row)) return stand_aside();
  release_successor();
  auto* keys = reinterpret_cast<Quad*>(memory + sizeof(Shared));
  // Without the shuffle, ptxas reads the slow special register again before nearly every use.
  const Block block{__shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x), lane_index()),
                    *reinterpret_cast<Shared*>(memory), keys,
                    reinterpret_cast<uint16_t*>(keys + arguments.chunk_quads)};
  block.bin_quad(block.thread) = {};
#pragma unroll 1
  for (uint32_t next = blockIdx.x + gridDim.x; row.keys > 0; next += gridDim.x) {
    select_row(arguments, block, row);
    row = next < wave.row_count ? wave.rows[next] : IndexRow{};
  }
}

}  // namespace

void select_top_k(const Device& device, const TopK& op) {
  const IndexWave& wave = op.wave;
  if (wave.row_count == 0) return;
  const int top_k = op.top_k;
  const int room = top_k <= kMostTopKToShare ? std::max(1, device.multiprocessors() / wave.row_count) : 1;
  const int parts = std::min(wanted_parts(wave.most_keys), room);
  const int chunk_quads = divide_up(std::min(wave.most_keys, kChunkKeys), 4);
  const size_t shared_bytes =
      sizeof(Shared) + chunk_quads * sizeof(Quad) + std::min(top_k, kChunkKeys) * sizeof(uint16_t);
  // No more than run at once, so that they all end quickly in a decode step that needs no selection.
  const int blocks = wave.decoding ? std::min(wave.row_count, 2 * device.multiprocessors()) : wave.row_count;
  launch(device, top_k_kernel, {dim3(blocks, parts), kThreads, shared_bytes}, Arguments{op, chunk_quads});
}

}  // namespace katydid::cuda::portable
