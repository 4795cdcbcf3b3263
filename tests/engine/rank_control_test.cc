// How an engine with several ranks starts, routes, is managed and fails.

#include <array>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "base/error.h"
#include "tests/engine/divisible_models.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/errors.h"
#include "tests/support/expected.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

using ::testing::HasSubstr;

// What a test does to one rank's device. Each may be left empty.
struct Meddling {
  std::function<void()> before_packing;
  std::function<void()> before_launch;
  std::function<void()> before_collect;
  std::function<void(const Capacity&)> on_reserve;
  std::optional<size_t> free_bytes;
};

class MeddledBackend final : public ForwardingBackend {
 public:
  MeddledBackend(std::unique_ptr<Backend> device, Meddling meddling)
      : ForwardingBackend(std::move(device)), meddling_(std::move(meddling)) {}

  MemoryInfo memory() const override {
    MemoryInfo memory = ForwardingBackend::memory();
    memory.free_bytes = meddling_.free_bytes.value_or(memory.free_bytes);
    return memory;
  }

  std::unique_ptr<Weight> pack(const HostWeight& weight) override {
    if (meddling_.before_packing) std::exchange(meddling_.before_packing, nullptr)();
    return ForwardingBackend::pack(weight);
  }

  void reserve(const Capacity& capacity) override {
    if (meddling_.on_reserve) meddling_.on_reserve(capacity);
    ForwardingBackend::reserve(capacity);
  }

  void launch(const Batch& batch, const Forward& forward) override {
    if (meddling_.before_launch) meddling_.before_launch();
    ForwardingBackend::launch(batch, forward);
  }

  StepResult collect() override {
    if (meddling_.before_collect) meddling_.before_collect();
    return ForwardingBackend::collect();
  }

 private:
  Meddling meddling_;
};

class RankControlTest : public TinyEngineTest {
 protected:
  RankControlTest() {
    folder_.write("config.json", kDivisibleModel);
    options_.tp_size = 2;
    options_.stall_seconds = 600;
  }

  Engine start(std::map<int32_t, Meddling> by_rank) const {
    int32_t rank = 0;
    return EngineSeam::start(options_, [&](std::unique_ptr<Backend> device) -> std::unique_ptr<Backend> {
      return std::make_unique<MeddledBackend>(std::move(device), by_rank[rank++]);
    });
  }

  static std::vector<int64_t> of_each_replica(const Engine& engine, int64_t Statistics::* count) {
    std::vector<int64_t> counts;
    for (const Statistics& replica : EngineSeam::replica_statistics(engine)) counts.push_back(replica.*count);
    return counts;
  }

  static void expect_failure(Engine& engine, const std::string& cause) {
    const Submission first(engine, seeded_request(1, 20, 50));
    const Event reply = first.whole();
    EXPECT_EQ(reply.finish_reason, FinishReason::kError);
    EXPECT_THAT(reply.error, HasSubstr(cause));
    EXPECT_FALSE(engine.healthy());
    EXPECT_FAILS_WITH(engine.generate(seeded_request(2, 20, 1)), cause);
  }
};

TEST_F(RankControlTest, SizesThatDoNotGoTogetherAreRefused) {
  options_.tp_size = 4;
  options_.ep_size = 3;
  EXPECT_FAILS_WITH(const Engine engine(options_), "--ep-size must divide --tp-size 4");
  options_.ep_size = 1;
  options_.dp_size = 8;
  options_.dp_attention = true;
  EXPECT_FAILS_WITH(const Engine engine(options_), "it can be 1, 2 or 4");
  options_.dp_size = 0;
  EXPECT_FAILS_WITH(const Engine engine(options_), "--dp-size must be from 1");
  options_.dp_size = 1;
  options_.tp_size = 3;
  EXPECT_FAILS_WITH(const Engine engine(options_), "--tp-size");
}

TEST_F(RankControlTest, RanksShareTheThreads) {
  options_.threads = 4;
  EXPECT_THAT(Engine(options_).info().device, HasSubstr("2 threads"));
}

TEST_F(RankControlTest, EachRankKeepsToAThreadOfItsOwn) {
  std::array<std::set<std::thread::id>, 2> threads;
  const auto noting = [&](int32_t rank) {
    const auto note = [&threads, rank] { threads[rank].insert(std::this_thread::get_id()); };
    return Meddling{.before_launch = note, .before_collect = note};
  };
  start({{0, noting(0)}, {1, noting(1)}}).generate(seeded_request(1, 20, 50));
  EXPECT_EQ(threads[0].size(), 1);
  EXPECT_EQ(threads[1].size(), 1);
  EXPECT_NE(threads[0], threads[1]);
}

TEST_F(RankControlTest, RanksEmbedAsOneDoes) {
  options_.is_embedding = true;
  const auto embeddings = [&] {
    Engine engine(options_);
    std::vector<float> values;
    for (const Event& reply : generate_together(
             engine, {engine.pooling_request("a katydid"), engine.pooling_request("sings at night")}))
      values.insert(values.end(), reply.pooled.begin(), reply.pooled.end());
    return values;
  };
  options_.tp_size = 1;
  const std::vector<float> expected = embeddings();
  ASSERT_EQ(expected.size(), 2 * 64);
  options_.tp_size = 2;
  for (const bool grouped : {false, true}) {
    options_.dp_attention = grouped;
    EXPECT_THAT(embeddings(), ::testing::Pointwise(::testing::FloatNear(1e-3), expected));
  }
}

TEST_F(RankControlTest, TheRankWithLeastMemorySetsThePlanOfAll) {
  options_.max_total_tokens.reset();
  options_.mem_fraction = 1;
  const Meddling poor{.free_bytes = size_t{256} << 20};
  const int64_t both_poor = start({{0, poor}, {1, poor}}).info().max_total_tokens;
  EXPECT_LT(both_poor, start({}).info().max_total_tokens);
  EXPECT_EQ(start({{1, poor}}).info().max_total_tokens, both_poor);
  EXPECT_LT(both_poor * 1024, 128 << 20)
      << "each of the two takes 512 bytes a token, out of half of the memory";
}

TEST_F(RankControlTest, AFailureAtStartHasItsRanksMessage) {
  options_.dp_size = 2;
  EXPECT_FAILS_WITH(start({{3, {.before_packing = [] { fail("no room"); }}}}), "rank 3: no room");
  EXPECT_FAILS_WITH(start({{1, {.on_reserve = [](const Capacity&) { fail("no room"); }}}}),
                    "rank 1: no room");
}

TEST_F(RankControlTest, ARankMayLoadForLongerThanTheWatchdogsTime) {
  options_.stall_seconds = 0.1;
  const auto dawdle = [] { std::this_thread::sleep_for(std::chrono::milliseconds(400)); };
  EXPECT_TRUE(start({{1, {.before_packing = dawdle}}}).healthy());
}

TEST_F(RankControlTest, AFailureInAStepEndsTheRequests) {
  for (const int32_t rank : {0, 1}) {
    const auto burn = [] { fail("on fire"); };
    Engine in_launch = start({{rank, {.before_launch = burn}}});
    expect_failure(in_launch, formatted("rank {}: on fire", rank));
    Engine in_collect = start({{rank, {.before_collect = burn}}});
    expect_failure(in_collect, formatted("rank {}: on fire", rank));
  }
}

TEST_F(RankControlTest, SoDoesARankThatStallsEvenWhileItIsStillStuck) {
  options_.stall_seconds = 0.4;
  for (const int32_t rank : {0, 1}) {
    for (const auto call : {&Meddling::before_launch, &Meddling::before_collect}) {
      std::promise<void> release;
      Meddling meddling;
      meddling.*call = [released = release.get_future().share()] { released.wait(); };
      Engine engine = start({{rank, meddling}});
      expect_failure(engine, "--watchdog-timeout");
      release.set_value();
    }
  }
}

TEST_F(RankControlTest, OneReplicasFailureEndsTheRequestsOfAll) {
  options_.tp_size = 1;
  options_.dp_size = 2;
  std::promise<void> release;
  Engine engine =
      start({{0, {.before_launch = [released = release.get_future().share()] { released.wait(); }}},
             {1, {.before_launch = [] { fail("on fire"); }}}});
  const Submission other(engine, seeded_request(3, 20, 50));
  expect_failure(engine, "rank 1: on fire");
  EXPECT_THAT(other.whole().error, HasSubstr("rank 1: on fire"));
  release.set_value();
}

TEST_F(RankControlTest, AReplicaWithoutRoomIsPassedOver) {
  options_.tp_size = 1;
  options_.dp_size = 2;
  options_.max_total_tokens = 128;
  Engine engine(options_);
  EngineSeam::set_pause(engine, Pause::kInPlace);
  ASSERT_TRUE(eventually([&] { return EngineSeam::pause_settled(engine); }));
  std::vector<Submission> burst;
  burst.reserve(4);
  for (const int32_t length : {100, 10, 10, 50})
    burst.emplace_back(engine, seeded_request(length, length, 2));
  EXPECT_EQ(of_each_replica(engine, &Statistics::queued_tokens), (std::vector<int64_t>{100, 70}));
  EngineSeam::set_pause(engine, Pause::kNone);
  for (const Submission& submission : burst) submission.whole();
}

TEST_F(RankControlTest, ReplicasShareABurstAndKeepTheirConversations) {
  options_.tp_size = 1;
  options_.dp_size = 3;
  options_.max_running_requests = 4;
  Engine engine(options_);
  EXPECT_EQ(engine.info().max_running_requests, 12);
  EXPECT_EQ(engine.statistics().total_tokens, 3 * engine.info().max_total_tokens);

  EngineSeam::set_pause(engine, Pause::kInPlace);
  ASSERT_TRUE(eventually([&] { return EngineSeam::pause_settled(engine); }));
  std::vector<Submission> burst;
  burst.reserve(9);
  for (int32_t theme = 0; theme < 9; ++theme) burst.emplace_back(engine, seeded_request(theme, 64, 2));
  EXPECT_EQ(of_each_replica(engine, &Statistics::queued), (std::vector<int64_t>{3, 3, 3}));
  engine.abort(burst[7].id());
  EXPECT_EQ(burst[7].whole().finish_reason, FinishReason::kAbort);
  EXPECT_TRUE(eventually([&] { return engine.statistics().queued == 8; }));
  EXPECT_EQ(engine.statistics().steps, 0);
  EngineSeam::set_pause(engine, Pause::kNone);
  for (const Submission& submission : burst) submission.whole();

  for (const int32_t theme : {5, 0, 4, 1, 2, 3})
    EXPECT_EQ(engine.generate(seeded_request(theme, 80, 2)).front().cached_tokens, 64) << theme;
  EXPECT_EQ(engine.statistics().cached_tokens, 6 * 64);
  engine.clear_prefix_cache();
  EXPECT_TRUE(eventually([&] { return engine.statistics().evictable_tokens == 0; }));
}

TEST_F(RankControlTest, AnUpdateOfTheWeightsReachesEveryRank) {
  SeededCheckpoint recipe =
      read_seeded_checkpoint(repository_path("tests/oracle/expected/seeded/llama_biases.json"));
  const TemporaryFolder before;
  const TemporaryFolder after;
  recipe.write(before.path());
  for (SeededTensor& tensor : recipe.tensors) tensor.seed += 1000;
  recipe.write(after.path());
  EngineOptions options{.model = after.path().string(),
                        .skip_tokenizer = true,
                        .device = Device::kCpu,
                        .threads = 1,
                        .tp_size = 2,
                        .dp_size = 2,
                        .context_length = 64,
                        .stall_seconds = 600};
  std::vector<Request> requests;
  for (int32_t theme = 0; theme < 4; ++theme) {
    for (int32_t& token : requests.emplace_back(seeded_request(theme, 40, 8)).prompt) token %= 50;
  }
  Engine fresh(options);
  const std::vector<Event> expected = generate_together(fresh, requests);

  options.model = before.path().string();
  Engine engine(options);
  EXPECT_NE(generate_together(engine, requests).front().logprobs, expected.front().logprobs);
  EXPECT_THROW(engine.update_weights({folder_.path().string()}), InvalidRequest);
  const Submission running(engine, requests.front());
  running.events(1);
  engine.update_weights({after.path().string(), "second"});
  EXPECT_EQ(running.whole().weight_version, "default");
  const std::vector<int64_t> steps = of_each_replica(engine, &Statistics::steps);
  const std::vector<Event> replies = generate_together(engine, requests);
  for (size_t index = 0; index < replies.size(); ++index) {
    EXPECT_EQ(replies[index].logprobs, expected[index].logprobs);
    EXPECT_EQ(replies[index].weight_version, "second");
  }
  EXPECT_THAT(of_each_replica(engine, &Statistics::steps), ::testing::Pointwise(::testing::Gt(), steps));
}

}  // namespace
}  // namespace katydid::testing
