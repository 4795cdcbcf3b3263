#pragma once

// Merges the partial results of split tokens without another launch. The blocks that share a token are all
// running, so each waits for the others and then finishes an equal share of the outputs. Only summers take
// part.

#include <cuda/atomic>

#include "backends/cuda/hopper/latent_stage.cuh"

namespace katydid::cuda::hopper::latent {

// The work's share, which passes through the ring so that all of its loads are in flight at once.
template <int kHeads>
__device__ __forceinline__ void merge_share(const LatentArguments& arguments, const BlockShare<kHeads>& share,
                                            const LatentWork& work, uint32_t shared) {
  // A chunk is 8 channels.
  constexpr uint32_t kHeadChunks = kRank / 8;
  const uint32_t splits = work.splits;
  const uint32_t first_chunk = share.heads * kHeadChunks * work.split / splits;
  const uint32_t chunks = share.heads * kHeadChunks * (work.split + 1) / splits - first_chunk;
  const uint32_t first_head = first_chunk / kHeadChunks;
  const uint32_t heads = divide_up(first_chunk + chunks, kHeadChunks) - first_head;
  const auto* sums = at_shared<Vector<8, BFloat16>>(shared);  // [split][chunk]
  float* log_sums = at_shared<float>(shared + kStageBytes);   // [head][split]

  for (uint32_t index = summer_index(); index < splits * chunks; index += kSummingThreads<kHeads>) {
    const int head = share.partial_head(arguments, work.first_partial + index / chunks);
    copy_async(shared_address(sums + index),
               arguments.partials.sums + head * kRank + (first_chunk + index % chunks) * 8, true);
  }
  commit_copies();
  for (uint32_t index = summer_index(); index < splits * heads; index += kSummingThreads<kHeads>)
    log_sums[index] = __ldcg(arguments.partials.log_sums +
                             share.partial_head(arguments, work.first_partial + index % splits) + first_head +
                             index / splits);
  wait_for_copies<0>();
  synchronize_summers<kHeads>();

  // When chunks are few, several lanes divide each one's splits.
  const int way_shift = chunks <= kSummingThreads<kHeads> / 8   ? 3
                        : chunks <= kSummingThreads<kHeads> / 4 ? 2
                        : chunks <= kSummingThreads<kHeads> / 2 ? 1
                                                                : 0;
  const uint32_t ways = 1 << way_shift;
  const uint32_t way = lane_index() & (ways - 1);
  BFloat16* out = arguments.heads.out.as<BFloat16>() +
                  (int64_t{work.token_row} * arguments.heads.shape.heads + share.first_head) * kRank;
  for (uint32_t first = 0; first < chunks; first += kSummingThreads<kHeads> >> way_shift) {
    const uint32_t wanted = first + (summer_index() >> way_shift);
    const uint32_t chunk = min(wanted, chunks - 1);
    const float* own_log_sums = log_sums + ((first_chunk + chunk) / kHeadChunks - first_head) * splits;
    float largest = -INFINITY;
#pragma unroll 4
    for (uint32_t split = way; split < splits; split += ways) largest = fmaxf(largest, own_log_sums[split]);
    __syncwarp();
    largest = warp_reduce(largest, Largest{}, ways);
    Floats<8> merged = {};
    float total = 0;
#pragma unroll 4
    for (uint32_t split = way; split < splits; split += ways) {
      const float weight = power_of_two(own_log_sums[split] - largest);
      const Floats<8> values = widen(Vector<8, BFloat16>(sums[split * chunks + chunk]));
      total += weight;
#pragma unroll
      for (int index = 0; index < 8; ++index) merged[index] = fmaf(weight, values[index], merged[index]);
    }
    __syncwarp();
    for (uint32_t distance = 1; distance < ways; distance *= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
#pragma unroll
      for (int index = 0; index < 8; ++index)
        merged[index] += __shfl_xor_sync(kWholeWarp, merged[index], distance);
    }
    const float inverse = __fdividef(1, total);
    if (wanted < chunks && way == 0) {
      *reinterpret_cast<uint4*>(out + (first_chunk + chunk) * 8) = {
          pack_bfloat16(merged[0] * inverse, merged[1] * inverse),
          pack_bfloat16(merged[2] * inverse, merged[3] * inverse),
          pack_bfloat16(merged[4] * inverse, merged[5] * inverse),
          pack_bfloat16(merged[6] * inverse, merged[7] * inverse)};
    }
    __syncwarp();
  }
}

// Comes after all of the block's work. A token's counter is raised twice by each of its blocks, on arriving
// and on leaving, and so wraps to zero.
template <int kHeads>
__device__ __forceinline__ void merge_splits(const LatentArguments& arguments,
                                             const BlockShare<kHeads>& share, uint32_t shared) {
  const LatentWork ends[2] = {arguments.work[share.first_work], arguments.work[share.end_work - 1]};
  const bool split[2] = {uniform(ends[0].splits) > 1,
                         uniform(ends[1].splits) > 1 && share.end_work - share.first_work > 1};
  if (!split[0] && !split[1]) return;
  const auto counter = [&](const LatentWork& work) {
    return arguments.partials.arrivals + work.first_partial * arguments.head_tiles + share.tile;
  };
  const auto raise = [&](const LatentWork& work) { atomicInc(counter(work), 2 * work.splits - 1); };

  synchronize_summers<kHeads>();
  if (summer_index() == 0) {
    ::cuda::atomic_thread_fence(::cuda::memory_order_release, ::cuda::thread_scope_device);
    if (split[0]) raise(ends[0]);
    if (split[1]) raise(ends[1]);
  }
#pragma unroll 1
  for (int end = split[0] ? 0 : 1; end < (split[1] ? 2 : 1); ++end) {
    const LatentWork work = end == 0 ? ends[0] : ends[1];
    if (summer_index() == 0) {
      const ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_device> arrivals(*counter(work));
      while (arrivals.load(::cuda::memory_order_acquire) < work.splits) {
      }
      raise(work);
    }
    __syncwarp();
    synchronize_summers<kHeads>();
    merge_share(arguments, share, work, shared);
  }
}

}  // namespace katydid::cuda::hopper::latent
