#include "backends/cuda/portable/peer_collectives.h"

#include <algorithm>

#include "backends/cuda/portable/peer_exchange.cuh"

namespace katydid::cuda::portable {
namespace {

template <typename Op>
struct Arguments {
  Op op;
  Peers peers;
};

__global__ __launch_bounds__(kPeerThreads) void all_reduce_kernel(
    const __grid_constant__ Arguments<AllReduce> arguments) {
  release_before_exchange(arguments.peers);
  wait_for_predecessor();
  auto* chunks = arguments.op.rows.as<PeerChunk>();
  const int64_t count = arguments.op.rows.elements() / 8;
  for (int64_t first = blockIdx.x * kPeerThreads; first < count; first += gridDim.x * kPeerThreads) {
    const int64_t index = first + threadIdx.x;
    const PeerChunk sum = sum_over_ranks(arguments.peers, index < count ? chunks[index] : PeerChunk{});
    if (index < count) chunks[index] = sum;
  }
}

constexpr int kGatheredColumns = 4 * kPeerThreads;

__global__ __launch_bounds__(kPeerThreads) void all_gather_kernel(
    const __grid_constant__ Arguments<AllGather> arguments) {
  const AllGather& op = arguments.op;
  release_before_exchange(arguments.peers);
  wait_for_predecessor();
  const int runs = divide_up(op.share, kGatheredColumns);
  for (int piece = blockIdx.x; piece < op.out.rows * runs; piece += gridDim.x) {
    const int64_t row = piece / runs;
    const int column = piece % runs * kGatheredColumns + 4 * threadIdx.x;
    const Letters letters(
        arguments.peers,
        load_floats<4>(op.input.as<float>() + row * op.input.columns + column, op.input.columns - column));
    for (int rank = 0; rank < arguments.peers.count; ++rank) {
      const int first = rank * op.share;
      store_floats(op.out.as<float>() + row * op.out.columns + first + column, letters.from<Floats<4>>(rank),
                   min(op.share, op.out.columns - first) - column);
    }
  }
}

LaunchShape shape_for(int64_t pieces, const Peers& peers) {
  return {dim3(static_cast<uint32_t>(std::min<int64_t>(pieces, peers.blocks))), kPeerThreads};
}

}  // namespace

void run_all_reduce(const Device& device, const AllReduce& op, const Peers& peers) {
  launch(device, all_reduce_kernel, shape_for(divide_up(op.rows.elements(), 8 * kPeerThreads), peers),
         Arguments<AllReduce>{op, peers});
}

void run_all_gather(const Device& device, const AllGather& op, const Peers& peers) {
  launch(device, all_gather_kernel, shape_for(op.out.rows * divide_up(op.share, kGatheredColumns), peers),
         Arguments<AllGather>{op, peers});
}

}  // namespace katydid::cuda::portable
