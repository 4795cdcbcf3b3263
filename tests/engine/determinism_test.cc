// Two hundred seeded requests must give the same bits alone, in a crowd, from the cache and after preemption.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <span>

#include "backends/cuda/cuda_backend.h"
#include "base/format.h"
#include "tests/engine/tiny_engine.h"
#include "tests/support/scripted_backend.h"

namespace katydid::testing {
namespace {

constexpr size_t kRequests = 200;
// The last so many each go on from the reply to one of the first.
constexpr size_t kFollowUps = 40;
constexpr size_t kOpeners = kRequests - kFollowUps;
constexpr int32_t kRetractions = 3;

struct Setting {
  std::string name;
  Device device = Device::kCpu;
  std::string quantization;
  CacheType cache = CacheType::kAuto;

  friend std::ostream& operator<<(std::ostream& out, const Setting& setting) { return out << setting.name; }
};

std::vector<Setting> settings() {
  std::vector<Setting> all;
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    const std::string name = device == Device::kCpu ? "cpu" : "cuda";
    all.push_back({name + "_bf16", device});
    all.push_back({name + "_fp8_weights", device, "fp8"});
    all.push_back({name + "_fp8_weights_and_cache", device, "fp8", CacheType::kFloat8});
  }
  return all;
}

class DeterminismTest : public TinyEngineTest, public ::testing::WithParamInterface<Setting> {
 protected:
  void SetUp() override {
    const std::optional<std::string> obstacle = on_gpu() ? cuda_obstacle() : std::nullopt;
    if (obstacle) GTEST_SKIP() << *obstacle;
    options_.device = GetParam().device;
    options_.quantization = GetParam().quantization;
    options_.kv_cache_type = GetParam().cache;
    options_.skip_tokenizer = true;
    options_.deterministic = true;
    options_.max_total_tokens = on_gpu() ? 1 << 17 : 1 << 15;
  }

  static bool on_gpu() { return GetParam().device == Device::kCuda; }

  // On a GPU, large enough for the tuned kernels and for their ways of dividing sums.
  static std::string small_model(std::string_view members) {
    const int32_t scale = on_gpu() ? 8 : 1;
    return formatted(R"({{"hidden_size": {0}, "intermediate_size": {0}, "num_attention_heads": {1},
                         "num_key_value_heads": {2}, "head_dim": {3}, "vocab_size": {4}{5}}})",
                     128 * scale, on_gpu() ? 8 : 2, on_gpu() ? 2 : 1, on_gpu() ? 128 : 64, 512 * scale,
                     members);
  }

  void check() {
    Engine engine = script_.start(options_);
    generate_alone(engine);
    expect_as_alone("in a crowd", generate_in_a_crowd(engine));
    expect_as_alone("sharing prefixes", generate_sharing_prefixes(engine));
    expect_as_alone("from the cache", generate_from_the_cache(engine));
    expect_as_alone("after preemption", generate_with_preemption(engine));
  }

 private:
  // Lengths are in pages, so that prefixes are shared whatever the page size.
  Request make_request(size_t index, const EngineInfo& info) const {
    const auto draw = [&](uint64_t purpose, int32_t bound) {
      return static_cast<int32_t>(random_bits(random_bits(index, purpose), 0) % bound);
    };
    const int32_t page = info.page_size;
    Request request{.sampling = {.max_tokens = 2 + draw(0, 11), .seed = index, .ignore_eos = true},
                    .logprobs = 2};
    const auto extend = [&](uint64_t theme, int32_t count) {
      for (int32_t place = 0; place < count; ++place) {
        request.prompt.push_back(static_cast<int32_t>(random_bits(theme, place) % info.vocabulary_size));
      }
    };
    if (index < kFollowUps) {
      // Its reply completes a page, which a decoding step therefore writes.
      extend(kRequests + index, (1 + draw(1, 3)) * page - 3);
      request.sampling.max_tokens = 6 + draw(0, 7);
    } else if (index >= kOpeners) {
      const std::vector<int32_t>& reply = alone_[index - kOpeners].tokens;
      request.prompt = requests_[index - kOpeners].prompt;
      request.prompt.insert(request.prompt.end(), reply.begin(), reply.end());
      extend(kRequests + index, draw(1, 20));
    } else {
      if (index % 3 == 0) extend(index % 4, page + draw(2, 2 * page));
      const int32_t longest = std::min(48 * page, info.context_length - 4 * page);
      extend(kRequests + index,
             1 + (index % 16 == 0 ? longest / 3 + draw(1, longest * 2 / 3) : draw(1, 3 * page)));
    }

    SamplingParameters& sampling = request.sampling;
    if (index % 5 < 2) sampling.temperature = 0;
    if (index % 5 == 2) sampling.top_p = 0.9F;
    if (index % 10 == 3) sampling.top_k = 40;
    if (index % 10 == 4) sampling.min_p = 0.05F;
    if (index % 7 == 0) sampling.repetition_penalty = 1.3F;
    if (index % 11 == 0) sampling.frequency_penalty = 0.5F;
    return request;
  }

  void generate_alone(Engine& engine) {
    for (size_t index = 0; index < kRequests; ++index) {
      requests_.push_back(make_request(index, engine.info()));
      Request request = requests_.back();
      request.cache_salt = formatted("alone {}", index);
      alone_.push_back(engine.generate(request).front());
      ASSERT_EQ(std::ssize(alone_.back().logprobs), request.sampling.max_tokens);
    }
  }

  // Holds the device back until all are queued, so that they do meet however the threads are timed.
  std::vector<Submission> submit_at_once(Engine& engine, std::span<const Request> requests) {
    script_.stall();
    std::vector<Submission> submissions;
    for (const Request& request : requests) submissions.emplace_back(engine, request);
    script_.resume();
    return submissions;
  }

  static std::vector<Event> replies_to(const std::vector<Submission>& submissions) {
    std::vector<Event> replies;
    replies.reserve(submissions.size());
    for (const Submission& submission : submissions) replies.push_back(submission.whole());
    return replies;
  }

  std::vector<Event> generate_in_a_crowd(Engine& engine) {
    std::vector<Request> requests = requests_;
    for (size_t index = 0; index < kRequests; ++index)
      requests[index].cache_salt = formatted("crowd {}", index);
    const Statistics before = engine.statistics();
    std::vector<Event> replies = replies_to(submit_at_once(engine, requests));
    EXPECT_LT(engine.statistics().steps - before.steps, before.steps / 8) << "they ran together";
    EXPECT_EQ(engine.statistics().cached_tokens, 0);
    return replies;
  }

  std::vector<Event> generate_sharing_prefixes(Engine& engine) {
    std::vector<Event> replies = replies_to(submit_at_once(engine, std::span(requests_).first(kOpeners)));
    EXPECT_GT(std::ranges::count_if(replies, [](const Event& reply) { return reply.cached_tokens > 0; }), 20);
    for (const Event& reply : replies_to(submit_at_once(engine, std::span(requests_).subspan(kOpeners)))) {
      EXPECT_GT(reply.cached_tokens, replies[replies.size() - kOpeners].prompt_tokens) << "it reused a reply";
      replies.push_back(reply);
    }
    return replies;
  }

  std::vector<Event> generate_from_the_cache(Engine& engine) {
    std::vector<Event> replies = replies_to(submit_at_once(engine, requests_));
    const int32_t page = engine.info().page_size;
    for (const Event& reply : replies)
      EXPECT_EQ(reply.cached_tokens, (reply.prompt_tokens - 1) / page * page);
    return replies;
  }

  // A full cache preempts few replies as short as these, so everything that runs is sent back to the queue
  // several times. Every other time its pages are forgotten too, and prefill computes what decoding had.
  std::vector<Event> generate_with_preemption(Engine& engine) {
    int64_t tokens = 0;
    for (const Event& reply : alone_) tokens += reply.completion_tokens;
    script_.choose_with(
        [&, period = tokens / (kRetractions + 2), draws = int64_t{0}](const SamplingRow&) mutable {
          if (++draws >= period && !retracting_ && retractions_ < kRetractions) {
            draws = 0;
            ++retractions_;
            EngineSeam::set_pause(engine, Pause::kRetract);
            retracting_ = true;
          }
          return std::nullopt;
        });
    const int64_t end = engine.statistics().generated_tokens + tokens;
    const std::vector<Submission> submissions = submit_at_once(engine, requests_);
    EXPECT_TRUE(eventually([&] {
      if (retracting_ && EngineSeam::pause_settled(engine)) {
        if (retractions_ % 2 == 1) engine.clear_prefix_cache();
        retracting_ = false;
        EngineSeam::set_pause(engine, Pause::kNone);
      }
      return engine.statistics().generated_tokens == end;
    }));
    std::vector<Event> replies = replies_to(submissions);
    EXPECT_GT(std::ranges::count_if(replies, [](const Event& reply) { return reply.preemptions > 0; }), 50);
    return replies;
  }

  void expect_as_alone(const char* how, const std::vector<Event>& replies) const {
    std::string differences;
    size_t different = 0;
    for (size_t index = 0; index < kRequests; ++index) {
      const Event& reply = replies.at(index);
      const auto [ours, theirs] = std::ranges::mismatch(reply.logprobs, alone_[index].logprobs);
      if (reply.tokens == alone_[index].tokens && reply.logprobs == alone_[index].logprobs) continue;
      if (++different > 5) continue;
      differences += formatted("\n  request {} ({} tokens, {} cached, {} preemptions), from its token {} {}",
                               index, reply.prompt_tokens, reply.cached_tokens, reply.preemptions,
                               ours - reply.logprobs.begin(), reply.error);
    }
    EXPECT_EQ(different, 0) << "replies differ " << how << ", such as" << differences;
  }

  DeviceScript script_;
  std::vector<Request> requests_;
  std::vector<Event> alone_;
  std::atomic<bool> retracting_ = false;
  std::atomic<int32_t> retractions_ = 0;
};

INSTANTIATE_TEST_SUITE_P(, DeterminismTest, ::testing::ValuesIn(settings()),
                         ::testing::PrintToStringParamName());

TEST_P(DeterminismTest, DenseModel) {
  options_.json_model_override_args = small_model("");
  check();
}

TEST_P(DeterminismTest, MixtureOfExperts) {
  options_.json_model_override_args = small_model(R"(, "architectures": ["Qwen3MoeForCausalLM"],
      "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128)");
  check();
}

// A folder with no weights gets dummy ones.
TEST_P(DeterminismTest, GivenCheckpoint) {
  const char* folder = std::getenv("KATYDID_CHECKPOINT");
  if (folder == nullptr) GTEST_SKIP() << "KATYDID_CHECKPOINT is not set; see docs/architecture.md";
  options_.model = folder;
  options_.threads.reset();
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().extension() == ".safetensors") options_.load_format = LoadFormat::kSafetensors;
  }
  check();
}

}  // namespace
}  // namespace katydid::testing
