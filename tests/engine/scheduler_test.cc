#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <set>
#include <tuple>

#include "tests/engine/fake_device.h"

namespace katydid {
namespace {

using testing::FakeDevice;

constexpr int32_t kMaskWords = mask_words(FakeDevice::kVocabulary);

// What it allows depends on every token of the reply, so a mask made a token too early is wrong. It never
// lets a reply end of itself.
class FakeGrammar final : public Grammar {
 public:
  static void allow(std::span<const int32_t> reply, std::span<uint32_t> mask) {
    for (int32_t word = 0; word < kMaskWords; ++word)
      mask[word] = random_bits(FakeDevice::chain(1, reply), word);
  }

  std::unique_ptr<GrammarState> start() const override { return std::make_unique<State>(); }
  std::span<const int32_t> special_tokens() const override { return {}; }

 private:
  class State final : public GrammarState {
    bool allow_next(std::span<const int32_t> reply, std::span<uint32_t> mask) override {
      allow(reply, mask);
      return false;
    }
  };
};

struct Outcome {
  std::vector<PositionLogprobs> drawn;
  std::vector<PositionLogprobs> scores;
  FinishReason finish_reason = FinishReason::kNone;
  int32_t cached_tokens = 0;
  int32_t preemptions = 0;
  double first_step = 0;
  int32_t last_step = 0;
};

// What a sequence gives when it is worked out alone, a token at a time, with no cache.
Outcome expected_outcome(const Job& job, int32_t choice) {
  const Request& request = job.request;
  Outcome outcome{.finish_reason = FinishReason::kLength};
  uint64_t hash = 0;
  for (const int32_t& token : request.prompt) {
    if (request.prompt_logprobs && &token != request.prompt.data()) {
      outcome.scores.push_back({token, FakeDevice::logprob(hash, token)});
    }
    hash = FakeDevice::chain(hash, token);
  }
  const uint64_t seed = choice == 0 ? job.sampling.seed : random_bits(job.sampling.seed, choice);
  std::vector<int32_t> reply;
  for (int32_t position = job.prompt_length(); position < job.final_length; ++position) {
    if (request.prompt.back() == FakeDevice::kPoison) return {{}, outcome.scores, FinishReason::kError};
    int32_t token = FakeDevice::draw(hash, seed, position, job.sampling.penalised() ? hash : 0,
                                     job.edits.empty() ? 0 : job.edits.front().bias);
    if (job.grammar) {
      uint32_t mask[kMaskWords];
      FakeGrammar::allow(reply, mask);
      token = reply.emplace_back(FakeDevice::within(mask, token));
    }
    outcome.drawn.push_back({token, FakeDevice::logprob(hash, token)});
    hash = FakeDevice::chain(hash, token);
    if (std::count(job.stop_tokens.begin(), job.stop_tokens.end(), token) > 0) {
      outcome.finish_reason = FinishReason::kStop;
      break;
    }
  }
  return outcome;
}

// Knows every reply, but is wrong about one token in four, and sometimes proposes fewer than are wanted.
class FakeDrafter final : public Drafter {
 public:
  void estimate(const Sequence& /*sequence*/, std::span<float> chances) override {
    std::ranges::fill(chances, chance);
  }

  void propose(std::span<Proposal> proposals) override {
    for (auto& [sequence, wanted, tokens] : proposals) {
      const Job& job = sequence->job();
      const std::vector<PositionLogprobs> reply = expected_outcome(job, choice_of(sequence->id())).drawn;
      for (size_t index = sequence->length() - job.prompt_length(); std::ssize(tokens) < wanted; ++index) {
        const uint64_t dice = random_bits(5, calls_++) % 20;
        if (dice == 0) break;
        tokens.push_back(dice > 4 && index < reply.size() ? reply[index].token : static_cast<int32_t>(dice));
      }
    }
  }

  float chance = 0.75F;

 private:
  uint64_t calls_ = 0;
};

struct Limits {
  int32_t pool_tokens = 4096;
  int32_t page_size = 4;
  int32_t chunk = 32;
  int32_t slots = 8;
  int32_t extra_logit_rows = 0;
  bool prefix_cache = true;
  bool overlap = true;
  SchedulePolicy policy = SchedulePolicy::kLongestPrefix;
  int32_t row_multiple = 1;
  int32_t window = 0;
  int32_t spare_window_pages = 0;  // beyond what one token needs
  int32_t states = 0;
  int32_t draft_tokens = 0;
  DraftCosts draft_costs;
  int32_t groups = 1;
};

SchedulerOptions options_for(const Limits& limits, Drafter& drafter) {
  CacheLayout cache{.pages = limits.pool_tokens / limits.page_size,
                    .page_size = limits.page_size,
                    .share_prefixes = limits.prefix_cache,
                    .window = limits.window,
                    .states = limits.states};
  if (limits.window > 0)
    cache.window_pages = std::min(cache.pages, cache.pages_in_window() + limits.spare_window_pages);
  return {.capacity = {.tokens = std::max(limits.chunk, limits.slots),
                       .slots = limits.slots,
                       .logit_rows = limits.slots + limits.extra_logit_rows,
                       .context = limits.pool_tokens,
                       .page_size = limits.page_size,
                       .vocabulary = FakeDevice::kVocabulary,
                       .delta_shape = limits.states > 0 ? std::optional(DeltaShape()) : std::nullopt,
                       .window_pages = limits.window > 0,
                       .draft_tokens = limits.draft_tokens,
                       .attention_groups = limits.groups},
          .cache = cache,
          .prefill_tokens = limits.chunk,
          .policy = limits.policy,
          .row_multiple = limits.row_multiple,
          .drafter = limits.draft_tokens > 0 ? &drafter : nullptr,
          .draft_costs = limits.draft_costs};
}

// Drives a scheduler and a fake device as the engine does, checking both after every move.
class Simulation {
 public:
  FakeDrafter drafter;

  explicit Simulation(const Limits& limits)
      : overlap_(limits.overlap), options_(options_for(limits, drafter)) {}

  // Returns the id of its first choice.
  SequenceId add(Request request, const std::shared_ptr<const Grammar>& grammar = nullptr) {
    const EngineInfo info{.vocabulary_size = FakeDevice::kVocabulary,
                          .context_length = options_.capacity.context,
                          .max_total_tokens = options_.capacity.context};
    validate_request(request, info);
    const RequestId id = jobs_.size();
    jobs_.push_back(std::make_shared<Job>(make_job(id, std::move(request), info, 1000 + id, grammar)));
    scheduler.add(jobs_.back());
    for (int32_t choice = 0; choice < jobs_.back()->request.n; ++choice)
      outcomes[sequence_id(id, choice)] = {};
    return sequence_id(id, 0);
  }

  void cancel(SequenceId id) {
    scheduler.cancel(id);
    if (!finished(id)) outcomes.at(id).finish_reason = FinishReason::kAbort;
  }

  void step() {
    if (!results_.empty() && scheduler.wants_drafts()) read_all_but(0);
    if (!results_.empty()) ++overlapped;
    const Batch* batch = scheduler.schedule(launches);
    scheduler.check();
    if (batch != nullptr) {
      StepResult result = device_.run(*batch, [&] {
        read_all_but(0);
        std::vector<uint32_t> masks(size_t{1} * batch->masks * kMaskWords);
        for (int32_t index = 0; index < scheduler.masked_sequences(); ++index)
          scheduler.write_masks(index, masks);
        return masks;
      });
      results_.push_back(std::move(result));
      ++launches;
      step_tokens = std::ssize(batch->tokens);
      step_sequences.assign(options_.capacity.attention_groups, 0);
      for (const BatchSequence& sequence : batch->sequences) ++step_sequences[sequence.group];
      computed_tokens += step_tokens;
    }
    KATYDID_CHECK(!results_.empty() || scheduler.idle());
    read_all_but(overlap_ && batch != nullptr && !scheduler.drafts_in_flight() ? 1 : 0);
  }

  // Runs to the end, and checks every sequence's outcome and that nothing is left held.
  void finish() {
    while (!scheduler.idle()) {
      KATYDID_CHECK(launches < 100'000);
      step();
    }
    scheduler.check();
    EXPECT_EQ(scheduler.statistics().used_tokens, 0);
    EXPECT_EQ(scheduler.statistics().queued_tokens, 0);
    EXPECT_EQ(scheduler.statistics().preempted, 0);
    for (const auto& [id, outcome] : outcomes) {
      Outcome expected = expected_outcome(*jobs_[request_of(id)], choice_of(id));
      if (outcome.finish_reason == FinishReason::kAbort) {
        expected.drawn.resize(std::min(expected.drawn.size(), outcome.drawn.size()));
      } else {
        ASSERT_EQ(outcome.finish_reason, expected.finish_reason) << "sequence " << id;
        ASSERT_TRUE(outcome.scores == expected.scores) << "sequence " << id;
      }
      ASSERT_TRUE(outcome.drawn == expected.drawn) << "sequence " << id;
    }
  }

  bool finished(SequenceId id) const { return outcomes.at(id).finish_reason != FinishReason::kNone; }

 private:
  void read_all_but(size_t left) {
    for (; results_.size() > left; results_.pop_front()) {
      for (const SequenceUpdate& update : scheduler.complete(results_.front())) record(update);
    }
  }

  void record(const SequenceUpdate& update) {
    KATYDID_CHECK(!finished(update.id));
    Outcome& outcome = outcomes.at(update.id);
    if (outcome.drawn.empty()) outcome.scores = update.prompt_logprobs;
    if (update.drawn) outcome.drawn.push_back(*update.drawn);
    outcome.finish_reason = update.finish_reason;
    outcome.cached_tokens = update.cached_tokens;
    outcome.preemptions = update.preemptions;
    outcome.first_step = update.queue_seconds;  // every job arrives at 0, and a step takes a second
    outcome.last_step = launches;
  }

  bool overlap_;
  SchedulerOptions options_;
  FakeDevice device_{options_};
  std::deque<StepResult> results_;
  std::vector<std::shared_ptr<const Job>> jobs_;

 public:
  Scheduler scheduler{options_};
  std::map<SequenceId, Outcome> outcomes;
  int32_t launches = 0;
  int32_t overlapped = 0;
  int64_t step_tokens = 0;
  std::vector<int32_t> step_sequences;  // by group
  int64_t computed_tokens = 0;
};

// Requests of one theme share their prompts as far as both go.
Request themed(uint64_t theme, int32_t prompt_tokens, int32_t max_tokens) {
  Request request{.sampling = {.max_tokens = max_tokens}};
  for (int32_t index = 0; index < prompt_tokens; ++index) {
    request.prompt.push_back(static_cast<int32_t>(random_bits(theme, index) % FakeDevice::kPoison));
  }
  return request;
}

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  int32_t between(int32_t least, int32_t most) {
    return least + static_cast<int32_t>(random_bits(seed_, counter_++) % (most - least + 1));
  }
  bool one_in(int32_t count) { return between(1, count) == 1; }

 private:
  uint64_t seed_;
  uint64_t counter_ = 0;
};

Request random_request(Dice& dice, int32_t pool_tokens) {
  const int32_t length = dice.between(1, dice.one_in(8) ? pool_tokens - 1 : pool_tokens / 5);
  const int32_t room = pool_tokens - length;
  Request request =
      themed(dice.between(0, 2), length, dice.one_in(8) ? 0 : dice.between(1, std::min(room, 40)));
  if (dice.one_in(2)) request.prompt[dice.between(0, length - 1)] = dice.between(0, 3);
  if (dice.one_in(20)) request.prompt.back() = FakeDevice::kPoison;
  if (dice.one_in(20)) request.sampling.max_tokens.reset();
  if (dice.one_in(3)) request.sampling.stop_token_ids = {dice.between(0, 20), dice.between(21, 40)};
  if (dice.one_in(3)) request.sampling.frequency_penalty = 1;
  if (dice.one_in(3)) request.sampling.logit_bias = {{1, dice.between(1, 99)}};
  if (dice.one_in(2)) request.sampling.seed = 7;  // so that some replies are the same too
  if (dice.one_in(5)) request.n = dice.between(2, 4);
  if (dice.one_in(5)) request.prompt_logprobs = 0;
  if (dice.one_in(5)) request.cache_salt = "salt";
  return request;
}

// `vary` adds to the limits of each.
Statistics run_random_workloads(const std::function<void(Limits&, Dice&)>& vary) {
  Statistics totals;
  for (uint64_t seed = 0; seed < 150 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Limits limits{.pool_tokens = 16 * dice.between(3, 12),
                  .page_size = 1 << dice.between(0, 4),
                  .chunk = dice.between(1, 48),
                  .slots = dice.between(1, 12),
                  .extra_logit_rows = dice.between(0, 8),
                  .prefix_cache = !dice.one_in(5),
                  .overlap = !dice.one_in(3),
                  .policy = seed % 4 == 1 ? SchedulePolicy::kArrival : SchedulePolicy::kLongestPrefix,
                  .row_multiple = 1 << seed % 5};
    vary(limits, dice);
    Simulation simulation(limits);
    std::vector<SequenceId> ids;
    while (ids.size() < 30) {
      if (dice.one_in(3)) {
        Request request = random_request(dice, limits.pool_tokens);
        if (seed % 3 == 0) request.priority = dice.between(0, 2) - 1;
        const bool constrained = seed % 2 == 0 && dice.one_in(3);
        ids.push_back(
            simulation.add(std::move(request), constrained ? std::make_shared<FakeGrammar>() : nullptr));
      }
      if (simulation.scheduler.steps_in_flight() == 0 && dice.one_in(30)) simulation.scheduler.retract_all();
      if (dice.one_in(12) && !ids.empty()) simulation.cancel(ids[dice.between(0, std::ssize(ids) - 1)]);
      if (dice.one_in(100)) simulation.scheduler.clear_prefix_cache();
      if (!dice.one_in(4)) simulation.step();
    }
    simulation.finish();
    totals.preemptions += simulation.scheduler.statistics().preemptions;
    totals.cached_tokens += simulation.scheduler.statistics().cached_tokens;
    totals.accepted_tokens += simulation.scheduler.statistics().accepted_tokens;
  }
  return totals;
}

TEST(SchedulerTest, RandomWorkloadsGiveTheRightAnswersAndLeakNothing) {
  const Statistics totals = run_random_workloads([](Limits&, Dice&) {});
  EXPECT_GT(totals.preemptions, 100);
  EXPECT_GT(totals.cached_tokens, 10'000);
}

void add_windows_states_and_drafts(Limits& limits, Dice& dice) {
  if (!dice.one_in(3)) limits.window = dice.between(1, 24);
  limits.spare_window_pages = dice.between(0, dice.one_in(3) ? 2 : 100 / limits.page_size);
  if (!dice.one_in(3)) limits.states = dice.between(2, dice.one_in(2) ? 5 : 40);
  if (!dice.one_in(3)) limits.draft_tokens = dice.between(1, 6);
  if (dice.one_in(2)) limits.draft_costs.fixed_rows = 1;  // so that drafts come and go with the load
  limits.extra_logit_rows *= 3;
}

TEST(SchedulerTest, SoDoThoseWithWindowsStatesAndDrafts) {
  const Statistics totals = run_random_workloads(add_windows_states_and_drafts);
  EXPECT_GT(totals.preemptions, 100);
  EXPECT_GT(totals.cached_tokens, 10'000);
  EXPECT_GT(totals.accepted_tokens, 10'000);
}

TEST(SchedulerTest, AndThoseInSeveralAttentionGroups) {
  const Statistics totals = run_random_workloads([](Limits& limits, Dice& dice) {
    limits.groups = dice.between(2, 4);
    limits.slots *= limits.groups;
    if (!dice.one_in(3)) add_windows_states_and_drafts(limits, dice);
  });
  EXPECT_GT(totals.preemptions, 100);
  EXPECT_GT(totals.cached_tokens, 10'000);
  EXPECT_GT(totals.accepted_tokens, 10'000);
}

TEST(SchedulerTest, AttentionGroupsShareTheLoadEvenOfOnePrefix) {
  for (const bool one_prefix : {false, true}) {
    Simulation simulation({.chunk = 512, .slots = 32, .groups = 4});
    for (int32_t index = 0; index < 32; ++index) simulation.add(themed(one_prefix ? 0 : index, 60, 30));
    for (int32_t step = 0; step < 20; ++step) simulation.step();
    EXPECT_EQ(simulation.step_sequences, (std::vector{8, 8, 8, 8}));
    simulation.finish();
    EXPECT_EQ(simulation.scheduler.statistics().cached_tokens, one_prefix ? 28 * 56 : 0);
  }
}

TEST(SchedulerTest, ASequenceGoesToTheGroupThatHasItsPrefix) {
  // No one group could keep all four.
  Simulation simulation({.pool_tokens = 512, .chunk = 512, .groups = 4});
  for (int32_t turn = 0; turn < 3; ++turn) {
    for (const int32_t theme : {0, 1, 2, 3}) {
      const SequenceId id = simulation.add(themed((theme + turn) % 4, 300 + 20 * turn, 2));
      simulation.finish();
      EXPECT_EQ(simulation.outcomes[id].cached_tokens, turn == 0 ? 0 : 280 + 20 * turn);
    }
  }
}

TEST(SchedulerTest, ButToAnotherIfThatOneHasNoRoom) {
  Simulation simulation({.pool_tokens = 512, .chunk = 512, .groups = 2});
  simulation.add(themed(1, 400, 100));
  simulation.step();
  Request request = themed(1, 500, 2);
  request.prompt[300] = (request.prompt[300] + 1) % FakeDevice::kPoison;
  simulation.add(request);
  simulation.step();
  EXPECT_EQ(simulation.step_sequences, (std::vector{1, 1}));
  simulation.finish();
}

TEST(SchedulerTest, DraftsShortenWithAcceptanceAndLoadAndOtherStepsStillOverlap) {
  const auto drafts_for = [](float chance, int32_t sequences) {
    Simulation simulation({.chunk = 512,
                           .slots = 64,
                           .extra_logit_rows = 448,
                           .draft_tokens = 7,
                           .draft_costs = {.fixed_rows = 16, .pause = 0.05}});
    simulation.drafter.chance = chance;
    for (int32_t index = 0; index < sequences; ++index) simulation.add(themed(index, 4, 40));
    simulation.finish();
    const Statistics statistics = simulation.scheduler.statistics();
    if (statistics.verifications > 0) return (statistics.drafted_tokens + 0.0) / statistics.verifications;
    EXPECT_GE(simulation.overlapped, simulation.launches - 1);
    return 0.0;
  };
  EXPECT_GT(drafts_for(0.95F, 1), 5);
  EXPECT_LT(drafts_for(0.5F, 1), 3.5);
  EXPECT_EQ(drafts_for(0.05F, 1), 0);
  EXPECT_LT(drafts_for(0.75F, 16), drafts_for(0.75F, 1) / 2);
  EXPECT_EQ(drafts_for(0.75F, 64), 0);
}

TEST(SchedulerTest, PromptsThatArriveTogetherComputeTheirSharedStateTwiceAtMost) {
  Simulation simulation({.chunk = 512, .states = 16});
  for (int32_t index = 0; index < 8; ++index) {
    Request request = themed(1, 150, 2);
    request.prompt[101] = (request.prompt[101] + index) % FakeDevice::kPoison;
    simulation.add(request);
  }
  simulation.finish();
  EXPECT_EQ(simulation.scheduler.statistics().cached_tokens, 6 * 100);
}

TEST(SchedulerTest, LaunchesNoStepBeyondAKnownLimit) {
  Simulation simulation({});
  simulation.add(themed(1, 10, 5));
  simulation.finish();
  EXPECT_EQ(simulation.launches, 5);
  EXPECT_EQ(simulation.computed_tokens, 14);
}

TEST(SchedulerTest, ServesByPriorityAndThenByAge) {
  Simulation simulation({.slots = 1});
  std::vector<SequenceId> ids;
  for (const int64_t priority : {0, -1, 5, 0, 5}) {
    Request request = themed(static_cast<int32_t>(ids.size()), 10, 3);
    request.priority = priority;
    ids.push_back(simulation.add(request));
  }
  EXPECT_EQ(simulation.scheduler.statistics().queued_tokens, 50);
  simulation.finish();
  int32_t step = 0;
  for (const size_t index : {2, 4, 0, 3, 1}) {
    EXPECT_GT(simulation.outcomes[ids[index]].last_step, step) << index;
    step = simulation.outcomes[ids[index]].last_step;
  }
}

TEST(SchedulerTest, StartsTheLongestCachedPrefixFirstWithinAPriority) {
  for (const SchedulePolicy policy : {SchedulePolicy::kLongestPrefix, SchedulePolicy::kArrival}) {
    Simulation simulation({.slots = 1, .policy = policy});
    simulation.add(themed(1, 30, 1));
    simulation.finish();
    std::vector<SequenceId> ids;
    for (const auto& [theme, length, priority] :
         {std::tuple{2, 20, 0}, {1, 10, 0}, {1, 29, -1}, {1, 20, 0}, {3, 20, 1}, {4, 20, 0}}) {
      Request request = themed(theme, length, 2);
      request.priority = priority;
      ids.push_back(simulation.add(request));
    }
    simulation.finish();
    std::vector<size_t> order{0, 1, 2, 3, 4, 5};
    std::ranges::sort(order, {}, [&](size_t index) { return simulation.outcomes[ids[index]].first_step; });
    EXPECT_EQ(order, policy == SchedulePolicy::kArrival ? (std::vector<size_t>{4, 0, 1, 3, 5, 2})
                                                        : (std::vector<size_t>{4, 3, 1, 0, 5, 2}));
  }
}

TEST(SchedulerTest, CachedPrefixesFirstComputesLessWhereTheyDoNotAllFit) {
  const auto computed_under = [](SchedulePolicy policy) {
    Simulation simulation({.pool_tokens = 256, .chunk = 128, .slots = 2, .policy = policy});
    Dice dice(1);
    for (int32_t index = 0; index < 200; ++index) simulation.add(themed(dice.between(1, 6), 101, 4));
    simulation.finish();
    return simulation.computed_tokens;
  };
  EXPECT_LT(computed_under(SchedulePolicy::kLongestPrefix), computed_under(SchedulePolicy::kArrival) / 2);
}

// Cached requests never stop coming, so by its prefix alone an uncached one would never start.
TEST(SchedulerTest, FewRequestsEverPassOneThatIsNotCached) {
  int32_t all_passes = 0;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Limits limits{.pool_tokens = 64 * dice.between(2, 8),
                        .chunk = 64,
                        .slots = dice.between(1, 10),
                        .overlap = seed % 2 == 0};
    Simulation simulation(limits);
    std::vector<SequenceId> ids;
    std::set<SequenceId> uncached;
    while (ids.size() < 200) {
      while (simulation.scheduler.statistics().queued < 60) {
        const uint64_t theme = dice.one_in(10) ? 100 + ids.size() : dice.between(0, 1);
        ids.push_back(simulation.add(themed(theme, dice.between(9, 40), dice.between(1, 6))));
        if (theme >= 100) uncached.insert(ids.back());
      }
      simulation.step();
    }
    simulation.finish();
    for (auto id = ids.begin(); id != ids.end(); ++id) {
      const auto passes = std::count_if(id, ids.end(), [&](SequenceId later) {
        return simulation.outcomes[later].first_step < simulation.outcomes[*id].first_step;
      });
      // The others may also stand back while a running prompt computes their prefix.
      ASSERT_LT(uncached.contains(*id) ? passes : 0, WaitingQueue::passing_window(limits.slots));
      all_passes += static_cast<int32_t>(passes);
    }
  }
  EXPECT_GT(all_passes, 10'000);
}

TEST(SchedulerTest, AFullStepIsAWholeNumberOfTiles) {
  Simulation simulation({.chunk = 50, .slots = 64, .overlap = false, .row_multiple = 16});
  simulation.add(themed(0, 4, 100));
  simulation.step();
  for (int32_t index = 1; index <= 40; ++index) simulation.add(themed(index, 21, 50));
  while (simulation.scheduler.statistics().queued > 3) {
    simulation.step();
    EXPECT_GE(simulation.step_tokens, 48);
    EXPECT_EQ(simulation.step_tokens % 16, 0);
  }
  simulation.finish();
}

TEST(SchedulerTest, RepliesOfKnownLengthFillTheCacheAndAreNeverPreempted) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Limits limits{
        .pool_tokens = 1024, .page_size = 1 << seed % 3, .chunk = 64, .slots = 64, .overlap = seed < 3};
    Simulation simulation(limits);
    for (int32_t index = 0; index < 150; ++index)
      simulation.add(themed(index, dice.between(5, 14), dice.between(25, 50)));
    int64_t most_used = 0;
    int64_t most_running = 0;
    while (!simulation.scheduler.idle()) {
      simulation.step();
      most_used = std::max(most_used, simulation.scheduler.statistics().used_tokens);
      most_running = std::max(most_running, simulation.scheduler.statistics().running);
    }
    simulation.finish();
    EXPECT_EQ(simulation.scheduler.statistics().preemptions, 0);
    EXPECT_GT(most_used, 900);
    EXPECT_GT(most_running, 1024 / 47) << "more than if each had room for its whole length from the start";
  }
}

// Each prefix outlives the request that computed it, whose end therefore frees less than it holds.
TEST(SchedulerTest, NorAreTheyWhenTheyShareTheirPrompts) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Simulation simulation({.pool_tokens = 2048, .chunk = 256, .slots = 128, .overlap = seed < 3});
    for (int32_t index = 0; index < 100; ++index) {
      simulation.add(themed(index, 65, dice.between(10, 30)));
      simulation.add(themed(index, 65, dice.between(50, 60)));
    }
    simulation.finish();
    EXPECT_GT(simulation.scheduler.statistics().cached_tokens, 80 * 64);
    EXPECT_EQ(simulation.scheduler.statistics().preemptions, 0);
  }
}

TEST(SchedulerTest, AShortPromptPassesALongOneWhichStillFinishes) {
  Simulation simulation({});
  const SequenceId stream = simulation.add(themed(1, 4, 200));
  simulation.step();
  const SequenceId long_one = simulation.add(themed(2, 30 * 32, 1));
  simulation.step();
  for (int32_t round = 0; !simulation.finished(long_one); ++round) {
    ASSERT_LT(round, 33) << "the long prompt gets at least half of each step";
    const size_t streamed = simulation.outcomes[stream].drawn.size();
    const SequenceId short_one = simulation.add(themed(10 + round, 10, 1));
    simulation.add(themed(100 + round, 20, 1));
    simulation.step();
    simulation.step();
    EXPECT_TRUE(simulation.finished(short_one) || simulation.finished(long_one));
    EXPECT_EQ(simulation.outcomes[stream].drawn.size(), streamed + 2);
  }
  simulation.finish();
}

TEST(SchedulerTest, PromptsOfOneLengthGoInOrder) {
  Simulation simulation({.overlap = false});
  const SequenceId first = simulation.add(themed(1, 320, 1));
  const SequenceId second = simulation.add(themed(2, 320, 1));
  simulation.finish();
  EXPECT_EQ(simulation.outcomes[first].last_step, 10);
  EXPECT_EQ(simulation.outcomes[second].last_step, 20);
}

TEST(SchedulerTest, SmallRequestsDoNotStarveOneThatNeedsTheWholePool) {
  Simulation simulation({.pool_tokens = 128});
  simulation.add(themed(1, 8, 8));
  const SequenceId large = simulation.add(themed(2, 120, 8));
  for (int32_t round = 0; round < 30; ++round) {
    simulation.add(themed(10 + round, 8, 8));
    simulation.step();
  }
  EXPECT_TRUE(simulation.finished(large));
  simulation.finish();
}

TEST(SchedulerTest, ConcurrentRequestsAndChoicesComputeASharedPrefixOnce) {
  Simulation simulation({});
  Request request = themed(1, 101, 1);
  request.n = 4;
  const SequenceId first = simulation.add(request);
  const SequenceId shorter = simulation.add(themed(1, 70, 1));
  simulation.finish();
  EXPECT_EQ(simulation.outcomes[first + 3].cached_tokens, 100);
  EXPECT_EQ(simulation.outcomes[shorter].cached_tokens, 68);
  EXPECT_EQ(simulation.computed_tokens, 101 + 3 + 2);
}

TEST(SchedulerTest, AFullPoolPreemptsWithoutThrashing) {
  Simulation simulation(
      {.pool_tokens = 1024, .page_size = 16, .chunk = 256, .slots = 32, .prefix_cache = false});
  for (int32_t index = 0; index < 32; ++index) simulation.add(themed(index, 100, 300));
  while (simulation.scheduler.statistics().preemptions == 0 && !simulation.scheduler.idle())
    simulation.step();
  EXPECT_EQ(simulation.scheduler.statistics().preempted, 1);
  simulation.finish();
  int64_t reported = 0;
  for (const auto& entry : simulation.outcomes) reported += entry.second.preemptions;
  EXPECT_EQ(reported, simulation.scheduler.statistics().preemptions);
  EXPECT_GT(simulation.scheduler.statistics().preemptions, 0);
  EXPECT_LE(simulation.scheduler.statistics().preemptions, 32);
  EXPECT_LT(simulation.computed_tokens, 32 * 400 * 3 / 2);
}

TEST(SchedulerTest, CancellingFreesEverythingEvenWithAStepInFlight) {
  Simulation simulation({});
  for (int32_t index = 0; index < 20; ++index) simulation.add(themed(index, 20, 1000));
  for (int32_t step = 0; step < 3; ++step) simulation.step();
  ASSERT_EQ(simulation.scheduler.steps_in_flight(), 1);
  for (const auto& entry : simulation.outcomes) simulation.cancel(entry.first);
  const Statistics statistics = simulation.scheduler.statistics();
  EXPECT_EQ(statistics.running + statistics.queued + statistics.used_tokens, 0);
  simulation.finish();
  EXPECT_EQ(simulation.launches, 3);
}

}  // namespace
}  // namespace katydid
