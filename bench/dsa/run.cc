#include "bench/dsa/run.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/error.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "bench/dsa/check.h"
#include "bench/random_cache.h"
#include "models/parameters.h"

namespace katydid::bench {
namespace {

// Nine of even the smallest layer pass through an H200's L2 cache twice over.
constexpr int32_t kColdLayers = 10;
constexpr int32_t kServerSlots = 512;
// Prime, so that no two rows of an input start alike.
constexpr size_t kNoiseElements = 1'000'003;
constexpr size_t kMostCasesPerCheck = 50;
constexpr size_t kWantedChecks = 32;

// The most that any case needs.
struct Demand {
  int32_t sequences = 0;
  int32_t length = 0;
  int32_t pages = 0;
  int32_t step_tokens = 0;
};

Demand demand_of(const std::vector<DsaCase>& cases, int32_t step_tokens) {
  Demand most;
  for (const DsaCase& each : cases) {
    const int32_t length = each.past_tokens + each.new_tokens;
    most = {std::max(most.sequences, each.batch), std::max(most.length, length),
            std::max(most.pages, each.batch * divide_up(length, kPageSize)),
            std::max(most.step_tokens, std::min(step_tokens, each.batch * each.new_tokens))};
  }
  return most;
}

// Takes the first `most` new tokens out of `rest`, as a scheduler cuts prompts into chunks.
Batch take_step(Batch& rest, int32_t most) {
  Batch step{.pages = rest.pages};
  for (BatchSequence& sequence : rest.sequences) {
    const int32_t taken = std::min(sequence.new_tokens, most - static_cast<int32_t>(step.tokens.size()));
    if (taken == 0) continue;
    step.sequences.push_back({sequence.past_tokens, taken, sequence.first_page});
    step.tokens.resize(step.tokens.size() + taken);
    sequence.past_tokens += taken;
    sequence.new_tokens -= taken;
  }
  return step;
}

Buffer repeated(Backend& backend, std::span<const std::byte> pattern, size_t bytes) {
  Buffer buffer = backend.allocate(bytes);
  for (size_t done = 0; done < bytes; done += pattern.size()) {
    backend.upload(static_cast<std::byte*>(buffer.get()) + done, pattern.data(),
                   std::min(pattern.size(), bytes - done));
  }
  return buffer;
}

std::vector<std::byte> noise_of(DType type, uint64_t seed) {
  std::vector<std::byte> noise(kNoiseElements * size_of(type));
  for (int64_t index = 0; index < int64_t{kNoiseElements}; ++index)
    store_element(noise.data(), type, index, random_normal(seed, index));
  return noise;
}

// Holds one kind of layer at a time, and the random data, which outlasts it.
class Rig {
 public:
  Rig(std::unique_ptr<Backend> backend, const DsaRunOptions& options, const Demand& demand)
      : tap_(std::move(backend), true),
        options_(options),
        demand_(demand),
        input_noise_(noise_of(tap_.activation_type(), 10)),
        projected_noise_(noise_of(tap_.activation_type(), 11)) {}

  ReferenceOptions reference_options() { return {takes_float8_input(tap_), cache_type()}; }

  void load(const DsaLayer& layer) {
    layers_.reset();
    // The rotary table is slow to fill and only as long as the cases need, which no kernel can tell.
    layers_ = load_layers(layer, layer_count(), tap_, demand_.length);
    const int32_t slots = std::min(options_.step_tokens, std::max(kServerSlots, demand_.sequences));
    tap_.reserve({.tokens = options_.step_tokens,
                  .slots = slots,
                  .logit_rows = slots,
                  .context = layer.model->context,
                  .page_size = kPageSize,
                  .vocabulary = 1,
                  .latent_shape = layers_->facts().latent_shape});
    const size_t column_bytes = demand_.step_tokens * size_of(tap_.activation_type());
    arena_.reset();
    arena_ = tap_.allocate(layers_->arena_bytes(demand_.step_tokens));
    input_ = repeated(tap_, input_noise_, column_bytes * layers_->hidden());
    projected_ = repeated(tap_, projected_noise_, column_bytes * layers_->projected_columns());
    out_ = tap_.allocate(column_bytes * layers_->hidden());
    if (states().empty()) fill_states();
  }

  // Leaves traces of the last step's last token and of one at random, if asked.
  double milliseconds(const DsaCase& timed, const CallTimer& timer, std::vector<TokenTrace>* traces) {
    // With pages of its own, a case cannot pass on what an earlier one stored.
    Batch rest = shuffled_batch(timed.batch, timed.past_tokens, timed.new_tokens, ++cases_run_);
    Batch step;
    double total = 0;
    while (rest.sequences.back().new_tokens > 0) {
      step = take_step(rest, options_.step_tokens);
      tap_.launch(step, [&](const StepShape& shape) { total += time_step(shape.token_rows, timer); });
      tap_.collect();
    }
    if (traces != nullptr) {
      const auto last = static_cast<int32_t>(step.tokens.size()) - 1;
      traces->push_back(trace_token(tap_, step, last));
      if (last > 0)
        traces->push_back(trace_token(tap_, step, static_cast<int32_t>(random_bits(12, cases_run_) % last)));
    }
    return total;
  }

 private:
  int32_t layer_count() const { return options_.cold ? kColdLayers : 1; }
  DType cache_type() const { return tap_.is_gpu() ? DType::kBFloat16 : DType::kFloat16; }
  // The models' caches differ in nothing but this.
  std::vector<Buffer>& states() { return states_[layers_->facts().latent_shape->float8_cache ? 1 : 0]; }

  void fill_states() {
    const LatentShape& shape = *layers_->facts().latent_shape;
    const std::vector<std::byte> latents = random_latent_pages(shape, cache_type());
    const std::vector<std::byte> index_keys = random_index_pages(shape, demand_.pages);
    for (const LayerState& state : layers_->facts().states) {
      const bool index = state.bytes_per_token == shape.index_bytes_per_token();
      states().push_back(
          repeated(tap_, index ? index_keys : latents, state.bytes_per_token * demand_.pages * kPageSize));
    }
  }

  double time_step(int32_t rows, const CallTimer& timer) {
    const DType type = tap_.activation_type();
    const LatentLayers::Operands operands{.arena = arena_.get(),
                                          .states = states(),
                                          .input = {input_.get(), type, rows, layers_->hidden()},
                                          .projected = {options_.full_block ? nullptr : projected_.get(),
                                                        type, rows, layers_->projected_columns()},
                                          .out = {out_.get(), type, rows, layers_->hidden()}};
    // The first layer, which is the one checked, goes last.
    std::vector<Call> calls;
    for (int32_t index = layer_count() - 1; index >= 0; --index)
      calls.emplace_back([&, index] { layers_->forward(index, operands); });
    return timer(calls, operands.out);
  }

  OpTap tap_;
  DsaRunOptions options_;
  Demand demand_;
  std::vector<std::byte> input_noise_;
  std::vector<std::byte> projected_noise_;
  std::array<std::vector<Buffer>, 2> states_;
  std::unique_ptr<LatentLayers> layers_;
  Buffer arena_{nullptr, nullptr};
  Buffer input_{nullptr, nullptr};
  Buffer projected_{nullptr, nullptr};
  Buffer out_{nullptr, nullptr};
  uint32_t cases_run_ = 0;
};

struct TracedCase {
  std::string name;
  std::vector<TokenTrace> tokens;
  std::string fault;
};

struct LayerWork {
  DsaLayer layer;
  std::vector<size_t> cases;
  std::vector<TracedCase> traced;
};

std::vector<LayerWork> group_by_layer(const std::vector<DsaCase>& cases) {
  std::vector<LayerWork> groups;
  for (size_t index = 0; index < cases.size(); ++index) {
    const auto group = std::ranges::find(groups, cases[index].layer, &LayerWork::layer);
    (group != groups.end() ? *group : groups.emplace_back(LayerWork{cases[index].layer}))
        .cases.push_back(index);
  }
  return groups;
}

void check_layer(LayerWork& work, const ReferenceOptions& reference, bool full_block) {
  if (work.traced.empty()) return;
  int32_t longest = 0;
  for (const TracedCase& traced : work.traced) {
    for (const TokenTrace& token : traced.tokens) longest = std::max(longest, token.position + 1);
  }
  const LayerChecker checker(work.layer, reference, longest);
  for (TracedCase& traced : work.traced) {
    try {
      for (TokenTrace& token : traced.tokens) checker.check(std::move(token), full_block);
    } catch (const Error& error) {
      traced.fault = formatted("{}: {}", traced.name, error.what());
    }
  }
}

}  // namespace

DsaVerdict run_dsa_cases(std::unique_ptr<Backend> backend, const CallTimer& timer,
                         const std::vector<DsaCase>& cases, const DsaRunOptions& options,
                         const std::function<void(size_t index, double milliseconds)>& report) {
  Rig rig(std::move(backend), options, demand_of(cases, options.step_tokens));
  std::vector<LayerWork> groups = group_by_layer(cases);
  const size_t cases_per_check = std::clamp<size_t>(cases.size() / kWantedChecks, 1, kMostCasesPerCheck);
  size_t done = 0;
  for (LayerWork& work : groups) {
    rig.load(work.layer);
    for (const size_t index : work.cases) {
      const bool checked = done++ % cases_per_check == 0;
      if (checked) work.traced.push_back({cases[index].name()});
      report(index, rig.milliseconds(cases[index], timer, checked ? &work.traced.back().tokens : nullptr));
    }
  }

  // Only now, since busy cores would delay the launches that are timed. The largest layers go first.
  std::ranges::stable_sort(groups, std::greater(), [](const LayerWork& work) { return work.layer.heads; });
  const ReferenceOptions reference = rig.reference_options();
  ThreadPool(usable_cores()).run(std::ssize(groups), [&](int64_t index, int32_t /*thread*/) {
    check_layer(groups[index], reference, options.full_block);
  });
  DsaVerdict verdict;
  for (const LayerWork& work : groups) {
    verdict.checked += work.traced.size();
    for (const TracedCase& traced : work.traced) {
      if (!traced.fault.empty()) verdict.faults.push_back(traced.fault);
    }
  }
  return verdict;
}

}  // namespace katydid::bench
