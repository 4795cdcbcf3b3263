#include "bench/plan/plan.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <tuple>

#include "base/error.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "bench/plan/estimate.h"
#include "checkpoint/quantization.h"
#include "engine/ranks/layout.h"
#include "models/layouts.h"

namespace katydid::bench {
namespace {

constexpr int32_t kMostGpus = 1024;
constexpr int32_t kDefaultContext = 4096;
// Times that are as close as this are no reason to give up cache.
constexpr double kNearlyAsFast = 1.02;
// Each declares a whole model.
constexpr int32_t kMostThreads = 8;

struct Candidate {
  Layout layout;
  int32_t replicas = 1;

  // The rest is found out.
  std::string obstacle;  // empty if it fits
  MemoryPlan plan;
  EngineInfo info;
  size_t used_bytes = 0;
  int32_t context = 0;                         // of the steps
  std::vector<std::optional<double>> seconds;  // for each batch that fits

  bool fits() const { return obstacle.empty(); }
  int64_t all_tokens() const { return plan.cache_tokens() * layout.attention_groups * replicas; }
  bool holds_a_context() const { return plan.cache_tokens() >= plan.capacity.context; }

  // What counts before speed.
  auto abilities() const {
    return std::tuple(fits(), std::ranges::count(seconds, true, &std::optional<double>::has_value),
                      holds_a_context());
  }

  // The geometric mean.
  double typical_seconds() const {
    double product = 1;
    for (const std::optional<double>& step : seconds) product *= step.value_or(1);
    return std::pow(product, 1 / std::max<double>(1, static_cast<double>(std::get<1>(abilities()))));
  }

  std::string flags() const {
    return flags_of(layout) + (replicas > 1 ? formatted(" --dp-size {}", replicas) : "");
  }
};

bool agrees(const Candidate& candidate, const LayoutFlags& flags) {
  const Layout& layout = candidate.layout;
  const auto allows = [](const std::optional<int32_t>& given, int32_t size) {
    return given.value_or(size) == size;
  };
  // A switch asks for several groups, unless that cannot be.
  const bool may_be_alone = flags.tp_size == 1 || layout.ranks * candidate.replicas == 1;
  if (!allows(flags.tp_size, layout.ranks)) return false;
  if (flags.expert_parallel && flags.ep_size.value_or(1) == 1) {
    if (layout.expert_groups != layout.ranks || (layout.ranks == 1 && !may_be_alone)) return false;
  } else if (!allows(flags.ep_size, layout.expert_groups)) {
    return false;
  }
  if (!flags.dp_attention)
    return !flags.dp_size || (candidate.replicas == flags.dp_size && layout.attention_groups == 1);
  return candidate.replicas == 1 && allows(flags.dp_size, layout.attention_groups) &&
         (layout.attention_groups > 1 || flags.dp_size || may_be_alone);
}

// Every layout of so many ranks that the flags allow, whatever the model, and the simplest first.
std::vector<Layout> wanted_layouts(int32_t ranks, int32_t replicas, const LayoutFlags& flags) {
  std::vector<Layout> layouts;
  // --dp-size counts either attention groups or replicas.
  for (int32_t groups = 1; groups <= (replicas == 1 ? ranks : 1); ++groups) {
    for (int32_t experts = 1; experts <= ranks && ranks % groups == 0; ++experts) {
      const Layout layout{ranks, experts, groups};
      if (ranks % experts == 0 && agrees({layout, replicas}, flags)) layouts.push_back(layout);
    }
  }
  return layouts;
}

// Adds to `refusals` a line for each --tp-size whose simplest layout cannot work.
std::vector<Candidate> find_candidates(const EngineOptions& engine, const ModelFiles& files, int32_t gpus,
                                       const LayoutFlags& flags, std::string& refusals) {
  const Config config = read_model_config(files.folder, engine.json_model_override_args);
  const Quantization quantization = read_quantization(config, files.folder, engine.quantization);
  const PoolingSettings pooling = read_pooling_settings(files.folder);
  const LayoutSearch search{config, quantization, pooling, &files.draft};
  std::vector<Candidate> candidates;
  for (int32_t ranks = gpus; ranks >= 1; --ranks) {
    if (gpus % ranks != 0) continue;
    const std::vector<Layout> wanted = wanted_layouts(ranks, gpus / ranks, flags);
    if (wanted.empty()) continue;
    std::vector<Layout> layouts = search.valid_layouts(ranks);
    std::erase_if(layouts, [&](const Layout& layout) { return std::ranges::count(wanted, layout) == 0; });
    if (const Layout& simplest = wanted.front(); layouts.empty() || layouts.front() != simplest) {
      refusals += formatted("{}{} does not suit: {}.\n", flags_of(simplest),
                            simplest == Layout{ranks} ? " by itself" : "", search.obstacle(simplest).value());
    }
    for (const Layout& layout : layouts) candidates.push_back({layout, gpus / ranks});
  }
  return candidates;
}

EngineOptions with_layout(EngineOptions engine, const Candidate& candidate) {
  const Layout& layout = candidate.layout;
  engine.tp_size = layout.ranks;
  engine.ep_size = layout.expert_groups;
  engine.dp_attention = layout.attention_groups > 1;
  engine.dp_size = layout.attention_groups * candidate.replicas;
  return engine;
}

// Each machine's process drives whole copies, or a part of one.
void check_machines(const Candidate& candidate) {
  const int32_t ranks = candidate.layout.ranks;
  if (ranks * candidate.replicas > kGpusPerMachine && ranks % kGpusPerMachine != 0 &&
      kGpusPerMachine % ranks != 0)
    fail("machines of {} GPUs cannot share copies of {} ranks evenly", kGpusPerMachine, ranks);
}

void estimate(const EngineOptions& engine, const PlanOptions& options, const KnownGpu& gpu,
              const ModelFiles& files, Candidate& candidate) {
  try {
    check_machines(candidate);
    RankEstimate rank(with_layout(engine, candidate), gpu, files, /*linked=*/true);
    candidate.plan = rank.plan();
    candidate.info = rank.info();
    candidate.used_bytes = rank.used_bytes();
    if (rank.info().task != Task::kGenerate) return;
    candidate.context = options.context.value_or(
        std::min(kDefaultContext, rank.info().context_length - 1 - rank.info().draft_tokens));
    for (const int32_t batch : options.batches)
      candidate.seconds.push_back(
          rank.step_seconds({divide_up(batch, candidate.replicas), candidate.context}));
  } catch (const Error& error) {
    candidate.obstacle = error.what();
  }
}

const Candidate& best_of(const std::vector<Candidate>& candidates) {
  const Candidate* fastest = &candidates.front();
  for (const Candidate& other : candidates) {
    if (std::pair(other.abilities(), -other.typical_seconds()) >
        std::pair(fastest->abilities(), -fastest->typical_seconds()))
      fastest = &other;
  }
  const Candidate* best = fastest;
  for (const Candidate& other : candidates) {
    if (other.abilities() == fastest->abilities() &&
        other.typical_seconds() <= kNearlyAsFast * fastest->typical_seconds() &&
        other.all_tokens() > best->all_tokens())
      best = &other;
  }
  return *best;
}

std::string table_of(const std::vector<Candidate>& candidates, const Candidate& best,
                     const PlanOptions& options) {
  const auto gibibytes = [](size_t bytes) { return static_cast<double>(bytes) / (1 << 30); };
  std::string text = formatted("{:22}{:^44} {:^22}", "", "GiB on each GPU", "tokens of KV cache");
  if (!best.seconds.empty()) text += "   ms a step at batch";
  text +=
      formatted("\n  {:>3} {:>3} {:>4} {:>6} {:>8} {:>8} {:>8} {:>8} {:>8} {:>11} {:>10}", "tp", "ep", "attn",
                "copies", "weights", "activ.", "scratch", "cache", "in use", "in all", "each pool");
  for (size_t index = 0; index < best.seconds.size(); ++index)
    text += formatted(" {:>8}", options.batches[index]);
  for (const Candidate& candidate : candidates) {
    const Layout& layout = candidate.layout;
    const MemoryPlan& plan = candidate.plan;
    text += formatted("\n{} {:>3} {:>3} {:>4} {:>6}", &candidate == &best ? '*' : ' ', layout.ranks,
                      layout.expert_groups, layout.attention_groups, candidate.replicas);
    if (!candidate.fits()) {
      // What follows a semicolon is advice for a real start.
      text += "  " + candidate.obstacle.substr(0, candidate.obstacle.find(';'));
      continue;
    }
    for (const size_t bytes : {plan.weight_bytes, plan.activation_bytes, plan.scratch_bytes,
                               plan.cache_bytes + plan.state_bytes, candidate.used_bytes})
      text += formatted(" {:>8.2f}", gibibytes(bytes));
    text += formatted(" {:>11} {:>10}", candidate.all_tokens(), plan.cache_tokens());
    for (const std::optional<double>& seconds : candidate.seconds)
      text += seconds ? formatted(" {:>8.2f}", *seconds * 1e3) : formatted(" {:>8}", "-");
  }
  return text + "\n";
}

std::string notes_on(const Candidate& best, const KnownGpu& gpu, int32_t gpus) {
  std::string text =
      "Each attention group (attn) of each copy has a pool of cache, and a request lives in one.\n";
  if (!best.holds_a_context()) {
    text += formatted("Even the best layout's pools are smaller than the context of {} tokens.\n",
                      best.info.context_length);
  }
  if (best.seconds.empty()) return text;
  text += formatted(
      "A step decodes a batch with {} tokens cached in each sequence, on all GPUs together; - does not fit.\n"
      "Its time is a floor: each op at {:.0f} GB/s or {:.0f} TFLOPS in BF16, whichever is slower, with even "
      "routing.\n",
      best.context, gpu.memory_rate / 1e9, 2 * gpu.peak_rate().bfloat16 / 1e12);
  const auto add_links = [&](const char* place, const Links& links) {
    text +=
        formatted("{}, a collective is assumed to take {:.0f} us, plus a ring's traffic at {:.0f} GB/s.\n",
                  place, links.latency * 1e6, links.rate / 1e9);
  };
  if (gpus > 1) add_links("Within a machine", {gpu, 2});
  if (gpus > kGpusPerMachine) add_links("Across machines", {gpu, gpus});
  return text;
}

std::string quoted_for_shell(const std::string& word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_./:=,@+%").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  return quoted + "'";
}

std::string launch_command(const Candidate& best, const PlanOptions& options, int32_t gpus) {
  std::string command = "katydid serve";
  for (const std::string& argument : options.serve_arguments) command += " " + quoted_for_shell(argument);
  if (gpus > 1) command += " " + best.flags();
  if (gpus <= kGpusPerMachine) return command;
  return formatted("mpirun -np {} --hostfile HOSTS --map-by ppr:1:node --bind-to none {}",
                   gpus / kGpusPerMachine, command);
}

}  // namespace

void plan_model(const EngineOptions& asked, const PlanOptions& given) {
  // With --gpus, the flags need not make a layout by themselves.
  const EngineOptions engine = given.gpus ? with_layout(asked, {}) : asked;
  if (given.gpu.empty()) fail("name the kind of GPU with --gpu, such as --gpu h200");
  const KnownGpu& gpu = gpu_named(given.gpu);
  if (engine.device == Device::kCpu) fail("plan is for GPUs, and cannot take --device cpu");
  check_options(engine);
  PlanOptions options = given;
  if (options.batches.empty()) options.batches = {1, 16, 128};
  if (options.gpus > kMostGpus) fail("--gpus must be at most {}", kMostGpus);
  const int32_t gpus = options.gpus.value_or(all_ranks_of(engine));
  if (gpus > kGpusPerMachine && gpus % kGpusPerMachine != 0)
    fail("--gpus is {}, but beyond {} it must count whole machines of that many", gpus, kGpusPerMachine);

  const ModelFiles files = find_config_files(engine);
  std::string refusals;
  std::vector<Candidate> candidates = options.gpus
                                          ? find_candidates(engine, files, gpus, options.layout, refusals)
                                          : std::vector<Candidate>{{layout_of(engine), replicas_of(engine)}};
  std::string reasons = refusals;
  std::ranges::replace(reasons, '\n', ' ');
  if (candidates.empty() && refusals.empty())
    fail(
        "--gpus is {}, but no layout of so many agrees with --tp-size, --ep-size, --dp-size and their "
        "switches",
        gpus);
  if (candidates.empty())
    fail("nothing runs on {} x {}. {}", gpus, gpu.name, reasons.substr(0, reasons.size() - 1));
  ThreadPool(std::min(usable_cores(), kMostThreads))
      .run(std::ssize(candidates), [&](int64_t index, int32_t /*thread*/) {
        estimate(engine, options, gpu, files, candidates[index]);
      });
  const Candidate& best = best_of(candidates);
  if (!best.fits()) {
    fail("nothing runs on {} x {}. {}With {}: {}", gpus, gpu.name, reasons, candidates.front().flags(),
         candidates.front().obstacle);
  }
  if (options.context && *options.context >= best.info.context_length)
    fail("--context is {}, but must be below the context length of {}", *options.context,
         best.info.context_length);
  const std::string text = formatted(
      "{} on {} x {} of {:.1f} GiB, with a context of {} tokens\n\n{}\n{}{}\n{}\n", best.info.architecture,
      gpus, gpu.name, gpu.gibibytes, best.info.context_length, table_of(candidates, best, options), refusals,
      notes_on(best, gpu, gpus), launch_command(best, options, gpus));
  std::fputs(text.c_str(), stdout);
}

}  // namespace katydid::bench
