#include "bench/profile/profile.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "bench/profile/report.h"
#include "bench/profile/steps.h"
#include "engine/loaded_model.h"
#include "ops/forwarding_backend.h"

namespace katydid::bench {
namespace {

constexpr int32_t kDefaultContext = 1024;
constexpr int32_t kDefaultSteps = 8;

// Tells a tracer of each op, once it has one.
class TracedBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  Tracer& attach(std::unique_ptr<Tracer> tracer) { return *(tracer_ = std::move(tracer)); }

  using ForwardingBackend::run;
  void run(const Embed& op) override { pass_on(op); }
  void run(const AddNorm& op) override { pass_on(op); }
  void run(const Quantize& op) override { pass_on(op); }
  void run(const Linear& op) override { pass_on(op); }
  void run(const GroupedLinear& op) override { pass_on(op); }
  void run(const MixtureOfExperts& op) override { pass_on(op); }
  void run(const Attention& op) override { pass_on(op); }
  void run(const LatentAttention& op) override { pass_on(op); }
  void run(const GatedDelta& op) override { pass_on(op); }
  void run(const CopyRows& op) override { pass_on(op); }
  void run(const GatherLogitRows& op) override { pass_on(op); }
  void run(const AllReduce& op) override { pass_on(op); }
  void run(const AllGather& op) override { pass_on(op); }
  void run(const Sample& op) override { pass_on(op); }

 private:
  template <typename Op>
  void pass_on(const Op& op) {
    if (tracer_) tracer_->begin(std::make_shared<OpCall>(describe(op)));
    ForwardingBackend::run(op);
    if (tracer_) tracer_->end();
  }

  std::unique_ptr<Tracer> tracer_;
};

std::vector<StepCase> cases_of(const ProfileOptions& options, int32_t longest_context) {
  const auto given_or = [](const std::vector<int32_t>& given, int32_t fallback) {
    return given.empty() ? std::vector{fallback} : given;
  };
  std::vector<StepCase> cases;
  for (const int32_t prefill : given_or(options.prefill_tokens, 0)) {
    for (const int32_t batch : given_or(options.batches, prefill > 0 ? 0 : 1)) {
      if (batch == 0 && prefill == 0) continue;
      for (const int32_t context : given_or(options.contexts, std::min(kDefaultContext, longest_context))) {
        cases.push_back({batch, context, prefill, options.prompt_tokens.value_or(prefill)});
        if (batch == 0) break;
      }
    }
  }
  return cases;
}

// A GPU gets each step before the last has ended, as it does from the engine. The first step is not counted.
double plain_microseconds(const LoadedModel& loaded, const Batch& batch, int32_t steps) {
  Backend& backend = *loaded.backend;
  const int32_t ahead = backend.is_gpu() && loaded.options.overlap ? 1 : 0;
  std::vector<double> intervals;
  std::chrono::steady_clock::time_point previous;
  for (int32_t index = -ahead; index <= steps; ++index) {
    if (index + ahead <= steps) backend.launch(batch, loaded.forward);
    if (index < 0) continue;
    const StepResult result = backend.collect();
    const auto now = std::chrono::steady_clock::now();
    if (index > 0) intervals.push_back(std::chrono::duration<double, std::micro>(now - previous).count());
    previous = now;
    if (std::ranges::any_of(result.chosen, [](const ScoredToken& chosen) { return chosen.token < 0; }))
      fail("the model's logits are not finite, so its times would mean nothing");
  }
  return median(intervals);
}

void trace_steps(const LoadedModel& loaded, Tracer& tracer, int32_t steps, CaseProfile& profile) {
  const auto step = [&] {
    loaded.backend->launch(profile.batch, loaded.forward);
    loaded.backend->collect();
  };
  tracer.trace(step);  // pays for whatever the profiler does only once
  for (int32_t index = 0; index < steps; ++index) profile.steps.push_back(tracer.trace(step));
}

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

}  // namespace

void profile_model(const EngineOptions& engine, const ProfileOptions& options) {
  if (cases_of(options, kDefaultContext).empty()) fail("--batch and --prefill-tokens cannot both be 0");
  if (options.prompt_tokens && options.prefill_tokens.empty()) fail("--input-len needs --prefill-tokens");
  // An earlier trace stays whole until there is another.
  if (!options.trace.empty() && !std::ofstream(options.trace, std::ios::app))
    fail("cannot write {}: {}", options.trace, std::strerror(errno));

  Backend* device = nullptr;
  const LoadedModel loaded(engine, [&](std::unique_ptr<Backend> backend) {
    device = backend.get();
    return std::make_unique<TracedBackend>(std::move(backend));
  });
  auto& backend = dynamic_cast<TracedBackend&>(*loaded.backend);
  if (loaded.info.task != Task::kGenerate) fail("only a model that generates can be profiled");

  std::vector<CaseProfile> profiles;
  std::string misfits;
  size_t pages = 0;
  for (const StepCase& step : cases_of(options, loaded.info.context_length - 1 - loaded.info.draft_tokens)) {
    try {
      profiles.push_back({step.name(), make_batch(step, loaded.plan)});
      pages = std::max(pages, profiles.back().batch.pages.size());
    } catch (const Error& error) {
      misfits += formatted("{}cannot run {}: {}", misfits.empty() ? "" : "; ", step.name(), error.what());
    }
  }
  if (profiles.empty()) fail("{}", misfits);
  fill_cache(loaded.model->facts(), *loaded.runner, backend, loaded.plan, static_cast<int32_t>(pages));

  // All of these come first, since a GPU's profiler leaves its mark once it is loaded.
  const int32_t steps = options.steps.value_or(kDefaultSteps);
  for (CaseProfile& profile : profiles) {
    profile.plain_microseconds = plain_microseconds(loaded, profile.batch, steps);
    log_message(LogLevel::kInfo, "{}: {:.3f} ms a step", profile.name, profile.plain_microseconds / 1e3);
  }

  Tracer& tracer =
      backend.attach(backend.is_gpu() ? make_gpu_tracer(*device, options.events) : make_host_tracer());
  backend.warm_up(loaded.forward);
  print(formatted("{} on {}, by {}; medians of {} steps\n", loaded.info.architecture, loaded.info.device,
                  tracer.method(), steps));
  for (CaseProfile& profile : profiles) {
    trace_steps(loaded, tracer, steps, profile);
    print("\n" + profile_table(profile));
  }
  if (!options.trace.empty() && !(std::ofstream(options.trace) << trace_json(profiles) << std::flush)) {
    fail("cannot write {}: {}", options.trace, std::strerror(errno));
  }
  if (!misfits.empty()) fail("{}", misfits);
}

}  // namespace katydid::bench
