#include "backends/cuda/indexer.h"

#include "backends/cuda/carver.h"
#include "backends/cuda/hopper/index_scores.h"
#include "base/error.h"

namespace katydid::cuda {
namespace {

size_t plan_bytes(const IndexPlanner& planner) {
  return sizeof(RowGroup) + planner.most_rows() * sizeof(IndexRow) +
         planner.most_spans() * sizeof(ScoreSpan) + 3 * PlanBuffer::kAlignment;
}

struct Memory {
  float* scores;
  TopKWorkspace workspace;
};

Memory lay_out_memory(Carver& carver, const Device& device, const IndexPlanner& planner) {
  return {carver.take<float>(size_t{kIndexTileKeys} * planner.score_tiles()),
          lay_out_top_k(carver, device, planner.shape().top_k)};
}

PreparedQueries lay_out_queries(Carver& carver, const LatentAttention& op) {
  const size_t vectors = size_t{1} * op.projected.rows * op.shape.index_heads;
  return {carver.take<uint8_t>(vectors * op.shape.index_size), carver.take<float>(vectors)};
}

}  // namespace

void score_index(const Device& device, const IndexScores& op) {
  if constexpr (KATYDID_HOPPER) {
    if (device.hopper() && hopper::can_score_index(op)) return hopper::score_index(device, op);
  }
  portable::score_index(device, op);
}

TopKWorkspace lay_out_top_k(Carver& carver, const Device& device, int32_t top_k) {
  const size_t places = device.multiprocessors();
  const size_t candidates = places * round_up(top_k, 4);
  return {carver.take<uint32_t>(places), carver.take<float>(candidates), carver.take<int32_t>(candidates)};
}

IndexRunner::IndexRunner(const Device& device, const Capacity& capacity, size_t wave_bytes)
    : device_(device),
      planner_(capacity, device.multiprocessors(), wave_bytes),
      buffer_(device, plan_bytes(planner_)) {
  Carver measure;
  lay_out_memory(measure, device, planner_);
  memory_ = device.allocate_zeroed(measure.used());
  Carver carver(memory_.get());
  const Memory memory = lay_out_memory(carver, device, planner_);
  scores_ = memory.scores;
  workspace_ = memory.workspace;
}

size_t IndexRunner::device_bytes(const Device& device, const Capacity& capacity) {
  const IndexPlanner planner(capacity, device.multiprocessors(), kWaveBytes);
  Carver carver;
  lay_out_memory(carver, device, planner);
  return carver.used() + plan_bytes(planner);
}

size_t IndexRunner::scratch_bytes(const LatentAttention& op) {
  Carver carver;
  lay_out_queries(carver, op);
  return carver.used();
}

PreparedQueries IndexRunner::queries_in(const LatentAttention& op, void* scratch) {
  Carver carver(scratch);
  return lay_out_queries(carver, op);
}

void IndexRunner::plan(const Batch& batch, StepShape shape, bool drafts) {
  planner_.plan(batch, shape, drafts);
  const std::vector<RowGroup> scored = {{.rows = planner_.any_scored() ? shape.token_rows : 0}};
  scored_rows_ = {buffer_.add(scored), 1, shape.token_rows};
  const IndexRow* rows = buffer_.add(planner_.rows());
  const ScoreSpan* spans = buffer_.add(planner_.spans());
  buffer_.send();
  waves_.clear();
  for (const IndexPlanner::Wave& wave : planner_.waves()) {
    waves_.push_back({rows + wave.first_row, wave.rows, wave.most_keys, spans + wave.first_span,
                      planner_.decoding(), scores_});
  }
}

void IndexRunner::prepare(const LatentAttention& op, const StepPlan& step, const IndexKeys& keys,
                          const Tensor& queries, void* scratch) const {
  const LatentShape& shape = op.shape;
  KATYDID_CHECK(shape.index_size >= 16 && op.projected.rows == step.shape.token_rows);
  KATYDID_CHECK(queries.type == DType::kBFloat16 && queries.columns == shape.index_heads * shape.index_size);
  portable::prepare_index(device_, op, step, scored_rows_.groups, keys, queries, queries_in(op, scratch));
}

void IndexRunner::select(const LatentAttention& op, const StepPlan& step, void* scratch) const {
  for (const IndexWave& wave : waves_) {
    score(op, step, scratch, wave);
    choose(op, step, wave);
  }
}

void IndexRunner::score(const LatentAttention& op, const StepPlan& step, void* scratch,
                        const IndexWave& wave) const {
  // The plan's groups fit the capacity's heads.
  KATYDID_CHECK(op.shape == planner_.shape());
  score_index(device_, {op.shape, op.indexer.cache, queries_in(op, scratch), step, wave});
}

void IndexRunner::choose(const LatentAttention& op, const StepPlan& step, const IndexWave& wave) const {
  portable::select_top_k(device_,
                         {wave, step.pages, step.page_shift, op.shape.top_k, op.selection, workspace_});
}

}  // namespace katydid::cuda
