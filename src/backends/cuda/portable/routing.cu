#include <algorithm>
#include <bit>

#include "backends/cuda/portable/choose_experts.cuh"
#include "backends/cuda/portable/routing.h"

namespace katydid::cuda::portable {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = 32 * kWarps;
constexpr int kChunk = 8;  // columns that a thread moves at once
static_assert(kMaxExperts == 2 * kThreads);

struct Arguments {
  MixtureOfExperts op;
  Dispatch dispatch;
  int tokens_per_block;  // of the grouping kernel; a power of two
};

__device__ Choice given_choice(const Dispatch& dispatch, int index) {
  const Choice choice{.expert = dispatch.given.experts[index * dispatch.given.expert_stride],
                      .weight = dispatch.given.weights[index]};
  return choice.expert < 0 || choice.expert >= dispatch.experts ? Choice{} : choice;
}

// Lanes beyond the token's choices or with another rank's expert, and all lanes for a padding token, get a
// negative expert.
template <int kPerLane>
__device__ Choice route_token(const Arguments& arguments, int token) {
  const Dispatch& dispatch = arguments.dispatch;
  if (token >= arguments.op.input.rows) return {};
  if (dispatch.given.experts != nullptr) {
    const int choices = arguments.op.routing.experts_per_token;
    return lane_index() < choices ? given_choice(dispatch, token * choices + lane_index()) : Choice{};
  }
  const bool padding = dispatch.places != nullptr && dispatch.places[token].page < 0;
  const Tensor& logits = arguments.op.router_logits;
  Choice choice =
      ExpertChooser<kPerLane>(arguments.op.routing, logits.as<float>() + int64_t{token} * logits.columns,
                              logits.columns)
          .choose();
  choice.expert -= arguments.op.first_expert;
  return padding || choice.expert < 0 || choice.expert >= dispatch.experts ? Choice{} : choice;
}

template <int kPerLane>
__global__ __launch_bounds__(kThreads) void route_kernel(const __grid_constant__ Arguments arguments) {
  release_and_wait();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_index();
  Choice choice = route_token<kPerLane>(arguments, token);
  if (choice.expert >= 0) choice.rank = atomicAdd(arguments.dispatch.counts + choice.expert, 1);
  const int choices = arguments.op.routing.experts_per_token;
  if (token < arguments.op.input.rows && lane_index() < choices) {
    arguments.dispatch.choices[token * choices + lane_index()] = choice;
  }
}

// What route_kernel does, for given choices. Being one block, it needs no counts cleared beforehand.
__global__ __launch_bounds__(kMaxExperts) void count_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int counts[kMaxExperts];
  const Dispatch& dispatch = arguments.dispatch;
  counts[threadIdx.x] = 0;
  __syncthreads();
  release_and_wait();
  const int choices = arguments.op.input.rows * arguments.op.routing.experts_per_token;
  for (int index = threadIdx.x; index < choices; index += kMaxExperts) {
    Choice choice = given_choice(dispatch, index);
    if (choice.expert >= 0) choice.rank = atomicAdd(counts + choice.expert, 1);
    dispatch.choices[index] = choice;
  }
  __syncthreads();
  dispatch.counts[threadIdx.x] = counts[threadIdx.x];
}

// Gives each expert its first row, from the counts of this thread's two. The first block also lists the
// groups.
__device__ void place_groups(const Dispatch& dispatch, int2 counts, int* first_rows) {
  __shared__ int2 warp_totals[kWarps];
  // x counts rows and y counts groups.
  const int2 own = {round_up(counts.x, kGroupAlignment) + round_up(counts.y, kGroupAlignment),
                    (counts.x > 0) + (counts.y > 0)};
  const int2 through = {warp_running_sum(own.x), warp_running_sum(own.y)};
  const int warp = warp_index();
  if (lane_index() == 31) warp_totals[warp] = through;
  __syncthreads();
  const int2 total = lane_index() < kWarps ? warp_totals[lane_index()] : int2{};
  const int row = through.x - own.x + __reduce_add_sync(kWholeWarp, lane_index() < warp ? total.x : 0);
  int group = through.y - own.y + __reduce_add_sync(kWholeWarp, lane_index() < warp ? total.y : 0);
  const int groups = __reduce_add_sync(kWholeWarp, total.y);
  const int expert = 2 * threadIdx.x;
  const int second_row = row + round_up(counts.x, kGroupAlignment);
  first_rows[expert] = row;
  first_rows[expert + 1] = second_row;
  if (blockIdx.x == 0) {
    if (counts.x > 0) dispatch.groups[group++] = {expert, row, counts.x};
    if (counts.y > 0) dispatch.groups[group] = {expert + 1, second_row, counts.y};
    for (int empty = groups + threadIdx.x; empty < dispatch.group_count; empty += kThreads)
      dispatch.groups[empty] = {};
  }
  __syncthreads();
}

// Copies a warp's run of columns to every row that a lane names, quantising it once.
template <typename Element>
__device__ __forceinline__ void scatter_chunk(const Tensor& destination, int own_row, int choices, int column,
                                              Floats<kChunk> values) {
  constexpr bool kFloat8 = sizeof(Element) == 1;
  const int valid = destination.columns - column;
  float scale = 0;
  if constexpr (kFloat8) {
    const BlockScale block = scale_of_block(values, valid);
    scale = block.scale;
#pragma unroll
    for (int index = 0; index < kChunk; ++index) values[index] *= block.multiplier;
  }
  for (int choice = 0; choice < choices; ++choice) {
    const int row = __shfl_sync(kWholeWarp, own_row, choice);
    if (row < 0 || valid <= 0) continue;
    store_floats(destination.as<Element>() + int64_t{row} * destination.columns + column, values, valid);
    if (kFloat8 && column % kScaleBlock == 0) {
      destination.scales()[column / kScaleBlock * destination.scale_stride() + row] = scale;
    }
  }
}

// With kPerLane above zero there is no routing kernel before this one: there are no more tokens than warps,
// and every block routes them all for itself, which is quicker than another launch.
template <int kPerLane>
__global__ __launch_bounds__(kThreads) void group_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int first_rows[kMaxExperts];
  const Dispatch& dispatch = arguments.dispatch;
  const Tensor& input = arguments.op.input;
  const int choices = arguments.op.routing.experts_per_token;
  const int warps_per_token = kWarps / arguments.tokens_per_block;
  const int token = blockIdx.x * arguments.tokens_per_block + warp_index() / warps_per_token;
  const int first_column = warp_index() % warps_per_token * 32 * kChunk;
  const auto load_chunk = [&](int warp_column) {
    const int column = warp_column + lane_index() * kChunk;
    return load_floats<kChunk>(input.as<BFloat16>() + int64_t{token} * input.columns + column,
                               token < input.rows ? input.columns - column : 0);
  };
  release_and_wait();
  Floats<kChunk> values = load_chunk(first_column);

  Choice choice;
  int2 counts;
  if constexpr (kPerLane > 0) {
    __shared__ uint32_t takers[kMaxExperts];  // a bit for each token
    __shared__ Choice own_choices[32];
    takers[2 * threadIdx.x] = takers[2 * threadIdx.x + 1] = 0;
    choice = route_token<kPerLane>(arguments, warp_index());
    __syncthreads();
    if (choice.expert >= 0) atomicOr(takers + choice.expert, 1U << (threadIdx.x / 32));
    if (warp_index() == token) own_choices[lane_index()] = choice;
    __syncthreads();
    choice = own_choices[lane_index()];
    if (choice.expert >= 0) choice.rank = __popc(takers[choice.expert] & ((1U << token) - 1));
    counts = {__popc(takers[2 * threadIdx.x]), __popc(takers[2 * threadIdx.x + 1])};
  } else {
    if (token < input.rows && lane_index() < choices)
      choice = dispatch.choices[token * choices + lane_index()];
    counts = 2 * threadIdx.x < dispatch.experts ? reinterpret_cast<const int2*>(dispatch.counts)[threadIdx.x]
                                                : int2{};
  }
  place_groups(dispatch, counts, first_rows);
  if (token >= input.rows) return;
  if (choice.expert >= 0) choice.row = first_rows[choice.expert] + choice.rank;
  if (first_column == 0 && lane_index() < choices) dispatch.choices[token * choices + lane_index()] = choice;

  const int stride = warps_per_token * 32 * kChunk;
  for (int warp_column = first_column; warp_column < input.columns; warp_column += stride) {
    const Floats<kChunk> next = load_chunk(warp_column + stride);
    const int column = warp_column + lane_index() * kChunk;
    if (dispatch.inputs.type == DType::kFloat8) {
      scatter_chunk<__nv_fp8_e4m3>(dispatch.inputs, choice.row, choices, column, values);
    } else {
      scatter_chunk<BFloat16>(dispatch.inputs, choice.row, choices, column, values);
    }
    values = next;
  }
}

constexpr int kCombineThreads = 128;

__global__ __launch_bounds__(kCombineThreads) void combine_kernel(
    const __grid_constant__ Arguments arguments) {
  release_successor();
  const MixtureOfExperts& op = arguments.op;
  const Dispatch& dispatch = arguments.dispatch;
  const int columns = op.out.columns;
  const int blocks_per_token = divide_up(columns, kCombineThreads * kChunk);
  const int token = blockIdx.x / blocks_per_token;
  const int column = (blockIdx.x % blocks_per_token * kCombineThreads + threadIdx.x) * kChunk;
  const int choices = op.routing.experts_per_token;
  // The GEMMs before this kernel let it start only once the choices were made, so they can be read early,
  // past L1.
  const Choice* made = dispatch.choices + token * choices + lane_index();
  const Choice own =
      lane_index() < choices ? Choice{.row = __ldcg(&made->row), .weight = __ldcg(&made->weight)} : Choice{};
  wait_for_predecessor();
  if (blockIdx.x == 0) {
    for (int expert = threadIdx.x; expert < dispatch.experts; expert += kCombineThreads)
      dispatch.counts[expert] = 0;
  }

  Floats<kChunk> sums = {};
  const auto add = [&](const Floats<kChunk>& values, float weight) {
#pragma unroll
    for (int index = 0; index < kChunk; ++index) sums[index] = fmaf(weight, values[index], sums[index]);
  };
  // All of a batch's loads are issued before the first is used.
  constexpr int kBatch = 8;
  for (int first = 0; first < choices; first += kBatch) {
    Vector<kChunk, BFloat16> rows[kBatch];
#pragma unroll
    for (int index = 0; index < kBatch; ++index) {
      const int row = __shfl_sync(kWholeWarp, own.row, first + index);
      rows[index] = load_packed<kChunk>(dispatch.outputs.as<BFloat16>() + int64_t{row} * columns + column,
                                        row < 0 ? 0 : columns - column);
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index)
      add(widen(rows[index]), __shfl_sync(kWholeWarp, own.weight, first + index));
  }
  const int64_t offset = int64_t{token} * columns + column;
  if (op.shared_output.present()) {
    add(load_floats<kChunk>(op.shared_output.as<BFloat16>() + offset, columns - column),
        op.shared_gate.present() ? sigmoid(op.shared_gate.as<float>()[token]) : 1.0F);
  }
  store_floats(op.out.as<BFloat16>() + offset, sums, columns - column);
}

template <int kPerLane>
void launch_routing(const Device& device, Arguments arguments) {
  const int tokens = arguments.op.input.rows;
  if (tokens <= kWarps) return launch(device, group_kernel<kPerLane>, {dim3(tokens), kThreads}, arguments);
  constexpr int kRouteWarps = 4;
  if (arguments.dispatch.given.experts != nullptr) {
    launch(device, count_kernel, {dim3(1), kMaxExperts}, arguments);
  } else {
    launch(device, route_kernel<kPerLane>, {dim3(divide_up(tokens, kRouteWarps)), 32 * kRouteWarps},
           arguments);
  }
  // Every block works out the groups' places, so blocks take more tokens once the GPU is full.
  const auto share = static_cast<uint32_t>(divide_up(tokens, 2 * device.multiprocessors()));
  arguments.tokens_per_block = std::min(kWarps, static_cast<int>(std::bit_ceil(share)));
  launch(device, group_kernel<0>, {dim3(divide_up(tokens, arguments.tokens_per_block)), kThreads}, arguments);
}

}  // namespace

void route_and_group(const Device& device, const MixtureOfExperts& op, const Dispatch& dispatch) {
  if (op.router_logits.columns <= 128) return launch_routing<4>(device, {op, dispatch, 1});
  if (op.router_logits.columns <= 256) return launch_routing<8>(device, {op, dispatch, 1});
  return launch_routing<kMaxExperts / 32>(device, {op, dispatch, 1});
}

void combine_experts(const Device& device, const MixtureOfExperts& op, const Dispatch& dispatch) {
  const dim3 grid(op.out.rows * divide_up(op.out.columns, kCombineThreads * kChunk));
  launch(device, combine_kernel, {grid, kCombineThreads}, Arguments{op, dispatch, 1});
}

}  // namespace katydid::cuda::portable
