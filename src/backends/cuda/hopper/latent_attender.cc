#include "backends/cuda/hopper/latent_attender.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/carver.h"
#include "backends/cuda/hopper/latent_launch.h"
#include "base/error.h"

namespace katydid::cuda::hopper {
namespace {

size_t plan_bytes(const Device& device, const Capacity& capacity) {
  const auto lanes = static_cast<size_t>(device.multiprocessors());
  return (lanes + 1) * sizeof(int32_t) + (capacity.tokens + lanes) * sizeof(LatentWork) +
         PlanBuffer::kAlignment;
}

size_t workspace_bytes(const Device& device) {
  Carver carver;
  lay_out_partials(carver, device);
  return carver.used();
}

}  // namespace

LatentPartials lay_out_partials(Carver& carver, const Device& device) {
  const size_t tiles = size_t{2} * device.multiprocessors();
  return {carver.take<uint32_t>(tiles), carver.take<float>(tiles * kMostTileHeads),
          carver.take<uint16_t>(tiles * kMostTileHeads * kMaxLatentRank)};
}

// Each tile reads the keys again. But a few tokens cannot fill the GPU anyway, and smaller tiles start and
// end sooner.
int32_t choose_tile_heads(int32_t heads, int32_t token_rows) {
  constexpr int32_t kFewTiles = 8;
  const auto fitting = static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(std::max(heads, 8))));
  int32_t tile = std::min(fitting, kMostTileHeads);
  while (tile > 8 && int64_t{token_rows} * divide_up(heads, tile / 2) <= kFewTiles) tile /= 2;
  return tile;
}

bool LatentAttender::supports(const Device& device, const Capacity& capacity) {
  const LatentShape shape = capacity.latent_shape.value_or(LatentShape{});
  return device.hopper() && shape.rank == kMaxLatentRank && shape.rotary_size == kMaxLatentRotarySize &&
         shape.heads <= kMostLatentHeads;
}

size_t LatentAttender::device_bytes(const Device& device, const Capacity& capacity) {
  return plan_bytes(device, capacity) + workspace_bytes(device);
}

LatentAttender::LatentAttender(const Device& device, const Capacity& capacity)
    : device_(device),
      shape_(capacity.latent_shape.value_or(LatentShape{})),
      buffer_(device, plan_bytes(device, capacity)),
      workspace_(device.allocate_zeroed(workspace_bytes(device))) {
  KATYDID_CHECK(supports(device, capacity));
}

void LatentAttender::plan(const Batch& batch, StepShape shape) {
  tile_heads_ = choose_tile_heads(shape_.heads, shape.token_rows);
  planner_.plan(batch, shape_.top_k, device_.multiprocessors() / divide_up(shape_.heads, tile_heads_));
  lane_starts_ = buffer_.add(planner_.lane_starts());
  work_ = buffer_.add(planner_.work());
  buffer_.send();
}

void LatentAttender::run(const LatentHeads& heads, const StepPlan& plan) const {
  KATYDID_CHECK(heads.shape == shape_ && heads.query_stride % 8 == 0);
  const int32_t head_tiles = divide_up(shape_.heads, tile_heads_);
  Carver carver(workspace_.get());
  launch_latent_attention(device_,
                          {.heads = heads,
                           .head_tiles = head_tiles,
                           .lane_starts = lane_starts_,
                           .work = work_,
                           .pages = plan.pages,
                           .page_shift = plan.page_shift,
                           .reads_keys_once = plan.one_token_each,
                           .partials = lay_out_partials(carver, device_)},
                          tile_heads_, device_.multiprocessors() / head_tiles * head_tiles);
}

}  // namespace katydid::cuda::hopper
