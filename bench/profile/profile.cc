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
#include "bench/plan/estimate.h"
#include "bench/profile/report.h"
#include "bench/profile/steps.h"
#include "bench/profile/traced_backend.h"
#include "engine/loaded_model.h"
#include "models/layouts.h"

namespace katydid::bench {
namespace {

constexpr int32_t kDefaultContext = 1024;
constexpr int32_t kDefaultSteps = 8;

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

// What a rank really took, and how long its steps were, beside what `plan` makes of the config alone.
std::string comparison_with_plan(const LoadedModel& loaded, const MemoryInfo& memory, const KnownGpu& gpu,
                                 const std::vector<StepCase>& cases,
                                 const std::vector<CaseProfile>& profiles) {
  constexpr double kGibibyte = 1 << 30;
  RankEstimate estimate(loaded.options, gpu, find_config_files(loaded.options), /*linked=*/false);
  std::string text = formatted("{:<40} {:>12} {:>12} {:>8}\n", formatted("beside `plan --gpu {}`", gpu.name),
                               "measured", "planned", "ratio");
  const auto add_line = [&](std::string_view name, double measured, double planned, int32_t digits) {
    text += formatted("{:<40} {:>12.{}f} {:>12.{}f} {:>8.3f}\n", name, measured, digits, planned, digits,
                      measured / planned);
  };
  const auto add_bytes = [&](std::string_view name, size_t measured, size_t planned) {
    add_line(formatted("{}, GiB", name), static_cast<double>(measured) / kGibibyte,
             static_cast<double>(planned) / kGibibyte, 3);
  };
  const MemoryPlan& real = loaded.plan;
  const MemoryPlan& planned = estimate.plan();
  add_bytes("the device's memory", memory.total_bytes, gpu.total_bytes());
  // The cache takes what the rest leaves, so with it the two would agree whatever the plan got wrong.
  const auto beside_cache = [](size_t used, const MemoryPlan& plan) {
    return used - std::min(used, plan.cache_bytes + plan.state_bytes);
  };
  add_bytes("in use, but for cache and states", beside_cache(memory.total_bytes - memory.free_bytes, real),
            beside_cache(estimate.used_bytes(), planned));
  add_bytes("weights", real.weight_bytes, planned.weight_bytes);
  add_bytes("activations", real.activation_bytes, planned.activation_bytes);
  add_bytes("scratch", real.scratch_bytes, planned.scratch_bytes);
  add_bytes("cache and states", real.cache_bytes + real.state_bytes,
            planned.cache_bytes + planned.state_bytes);
  add_line("tokens of KV cache", static_cast<double>(real.cache_tokens()),
           static_cast<double>(planned.cache_tokens()), 0);
  for (size_t index = 0; index < cases.size(); ++index) {
    if (const std::optional<double> floor = estimate.step_seconds(cases[index]))
      add_line(formatted("{}, ms", profiles[index].name), profiles[index].plain_microseconds / 1e3,
               *floor * 1e3, 3);
  }
  return text +
         "A step's planned time is its floor: every op at the peak rate of the memory or of the "
         "arithmetic.\n";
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

  const KnownGpu* gpu = options.gpu.empty() ? nullptr : &gpu_named(options.gpu);
  Backend* device = nullptr;
  const LoadedModel loaded(engine, [&](std::unique_ptr<Backend> backend) {
    device = backend.get();
    return std::make_unique<TracedBackend>(std::move(backend));
  });
  auto& backend = dynamic_cast<TracedBackend&>(*loaded.backend);
  if (loaded.info.task != Task::kGenerate) fail("only a model that generates can be profiled");

  std::vector<CaseProfile> profiles;
  std::vector<StepCase> cases;
  std::string misfits;
  size_t pages = 0;
  for (const StepCase& step : cases_of(options, loaded.info.context_length - 1 - loaded.info.draft_tokens)) {
    try {
      const Batch batch = make_batch(step, loaded.plan, engine.tp_size);
      profiles.push_back({step.name(), batch, attended_part(batch, loaded.plan)});
      cases.push_back(step);
      pages = std::max(pages, profiles.back().attended.pages.size());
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

  const MemoryInfo memory = backend.memory();
  if (gpu == nullptr && backend.is_gpu()) gpu = gpu_described_as(loaded.info.device, memory.total_bytes);

  Tracer& tracer =
      backend.attach(backend.is_gpu() ? make_gpu_tracer(*device, options.events) : make_host_tracer());
  backend.warm_up(loaded.forward);
  print(formatted("{} on {}, by {}; medians of {} steps\n", loaded.info.architecture, loaded.info.device,
                  tracer.method(), steps));
  if (engine.tp_size > 1) {
    print(formatted("Rank 0 of {} by itself: COMMUNICATION IS LEFT OUT, and a real step takes longer\n",
                    flags_of(loaded.model->facts().placement.layout)));
  }
  for (CaseProfile& profile : profiles) {
    trace_steps(loaded, tracer, steps, profile);
    print("\n" + profile_table(profile));
  }
  if (!options.trace.empty() && !(std::ofstream(options.trace) << trace_json(profiles) << std::flush)) {
    fail("cannot write {}: {}", options.trace, std::strerror(errno));
  }
  if (gpu != nullptr) print("\n" + comparison_with_plan(loaded, memory, *gpu, cases, profiles));
  if (!misfits.empty()) fail("{}", misfits);
}

}  // namespace katydid::bench
