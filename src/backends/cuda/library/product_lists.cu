#include <algorithm>

#include "backends/cuda/library/product_lists.h"
#include "backends/cuda/primitives.cuh"

namespace katydid::cuda::library {
namespace {

constexpr int kThreads = kMaxExperts;

// Runs start on kGroupAlignment rows, so one entry speaks for as many.
__device__ RowGroup first_run(const ProductLists& lists, int own_expert) {
  __shared__ int starts[kMaxExperts];
  __shared__ int ends[kMaxExperts];
  starts[own_expert] = ends[own_expert] = lists.rows;
  __syncthreads();
  for (int row = own_expert * kGroupAlignment; row < lists.rows; row += kThreads * kGroupAlignment) {
    const int next_row = row + kGroupAlignment;
    const int expert = lists.m_indices[row];
    const int next = next_row < lists.rows ? lists.m_indices[next_row] : expert;
    if (expert < 0 || expert >= lists.experts) continue;
    atomicMin(starts + expert, row);
    if (next != expert) atomicMin(ends + expert, next_row);
  }
  __syncthreads();
  return {own_expert, starts[own_expert], ends[own_expert] - starts[own_expert]};
}

__device__ void list_groups(const ProductLists& lists) {
  const int expert = static_cast<int>(threadIdx.x);
  if (lists.m_indices != nullptr) {
    const RowGroup group = first_run(lists, expert);
    if (expert < lists.experts) lists.groups[expert] = group;
  } else if (expert < lists.experts) {
    const int room = lists.rows / lists.experts;
    lists.groups[expert] = {expert, expert * room, max(0, min(lists.masked_m[expert], room))};
  }
}

__global__ __launch_bounds__(kThreads) void product_lists_kernel(const __grid_constant__ ProductLists lists) {
  release_and_wait();
  if (lists.groups != nullptr && blockIdx.x == 0) list_groups(lists);
  if (lists.arranged_scales == nullptr) return;
  const int stride = round_up(lists.rows, 4);
  for (int index = blockIdx.x * kThreads + threadIdx.x; index < stride * lists.slabs;
       index += gridDim.x * kThreads) {
    if (index % stride < lists.rows)
      lists.arranged_scales[index] = *lists.scales.at(index % stride, index / stride);
  }
}

}  // namespace

void make_lists(const Device& device, const ProductLists& lists) {
  const int wanted = lists.arranged_scales != nullptr ? divide_up(lists.rows * lists.slabs, kThreads) : 1;
  launch(device, product_lists_kernel, {dim3(std::min(wanted, 2 * device.multiprocessors())), kThreads},
         lists);
}

}  // namespace katydid::cuda::library
