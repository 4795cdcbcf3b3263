#include "bench/plan/estimate.h"

#include <algorithm>

#include "backends/cuda/stand_in.h"
#include "base/error.h"
#include "bench/profile/traced_backend.h"
#include "checkpoint/quantization.h"
#include "engine/ranks/layout.h"
#include "models/stored_codes.h"

namespace katydid::bench {
namespace {

constexpr double kLeastNvlinkRate = 100e9;
constexpr double kNvlinkLatency = 5e-6;
constexpr double kPcieLatency = 15e-6;
constexpr double kNetworkLatency = 30e-6;
constexpr double kNetworkRate = 100e9;

EngineOptions with_dummy_weights(EngineOptions options) {
  check_options(options);
  options.load_format = LoadFormat::kDummy;
  return options;
}

// A real start finds this out as it links the ranks.
void check_ordered_sums(const EngineOptions& options, const KnownGpu& gpu) {
  if (!options.deterministic || options.tp_size == 1) return;
  if (options.tp_size > kGpusPerMachine)
    fail("--enable-deterministic-inference needs each copy within one machine of {} GPUs", kGpusPerMachine);
  if (!gpu.peer_access)
    fail("--enable-deterministic-inference needs ranks that reach each other's memory, as no {} does",
         gpu.name);
}

std::unique_ptr<Backend> make_stand_in(const EngineOptions& options, const KnownGpu& gpu,
                                       const ModelFiles& files, bool linked) {
  if (linked) check_ordered_sums(options, gpu);
  StandInOptions stand_in{.gpu = gpu, .linked = linked && options.tp_size > 1};
  stand_in.cuda.max_graph_batch = options.max_graph_batch.value_or(stand_in.cuda.max_graph_batch);
  const Config config = read_model_config(files.folder, options.json_model_override_args);
  for (const Scheme& scheme : read_quantization(config, files.folder).schemes) {
    if (!scheme.codes) continue;
    stand_in.zero_points |= !scheme.codes->symmetric;
    stand_in.float4_codes |= code_form_of(*scheme.codes, 1, 1).type == CodeType::kFloat4;
  }
  return std::make_unique<TracedBackend>(make_cuda_stand_in(stand_in));
}

}  // namespace

Links::Links(const KnownGpu& gpu, int32_t ranks)
    : latency(gpu.link_rate >= kLeastNvlinkRate ? kNvlinkLatency : kPcieLatency), rate(gpu.link_rate) {
  if (ranks <= kGpusPerMachine) return;
  latency = kNetworkLatency;
  rate = std::min(rate, kNetworkRate);
}

ModelFiles find_config_files(const EngineOptions& options) {
  return LoadedModel(with_dummy_weights(options), Seat{}, {}).find_files();
}

RankEstimate::RankEstimate(const EngineOptions& options, const KnownGpu& gpu, const ModelFiles& files,
                           bool linked)
    : gpu_(gpu),
      linked_(linked),
      loaded_(with_dummy_weights(options), Seat{.placement = {layout_of(options)}},
              [&](const std::unique_ptr<Backend>& /*cpu*/) {
                return make_stand_in(options, gpu, files, linked);
              }),
      tracer_(&dynamic_cast<TracedBackend&>(*loaded_.backend).attach(make_host_tracer())) {
  loaded_.peak_rate = gpu.peak_rate();
  loaded_.declare(files);
  loaded_.load_weights(files);
  loaded_.plan_within(loaded_.memory());
  loaded_.reserve();
  loaded_.allocate();
}

size_t RankEstimate::used_bytes() const {
  const MemoryInfo memory = loaded_.backend->memory();
  return memory.total_bytes - memory.free_bytes;
}

std::optional<double> RankEstimate::step_seconds(const StepCase& step) {
  Batch batch;
  try {
    batch = make_batch(step, plan());
  } catch (const Error&) {
    return std::nullopt;
  }
  const Batch attended = attended_part(batch, plan());
  const Layout layout = linked_ ? layout_of(loaded_.options) : Layout{};
  const Links links(gpu_, layout.ranks);
  const PeakRate rate = gpu_.peak_rate();
  double seconds = 0;
  for (const Slice& slice : tracer_->trace([&] { loaded_.backend->launch(batch, loaded_.forward); })) {
    if (!slice.call) continue;
    const OpCall& call = *slice.call;
    const Work work = call.work_in(attended);
    const double reading = (work.bytes + call.experts.likely_bytes(layout.expert_groups)) / gpu_.memory_rate;
    const double multiplying =
        ((work.operations - work.float8_operations) / rate.bfloat16 + work.float8_operations / rate.float8) /
        2;
    seconds += std::max(reading, multiplying);
    // Around a ring, a sum goes twice and a gathering once.
    const double sent = (2 * call.summed_bytes + call.gathered_bytes) * (layout.ranks - 1) / layout.ranks;
    if (sent > 0) seconds += links.latency + sent / links.rate;
  }
  return seconds;
}

}  // namespace katydid::bench
