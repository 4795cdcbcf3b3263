#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "katydid/engine.h"
#include "tests/support/files.h"

namespace katydid::testing {

// A two-layer Llama with dummy weights, whose tokens are the 256 bytes, BOS and EOS.
class TinyEngineTest : public ::testing::Test {
 protected:
  static constexpr int32_t kBos = 256;
  static constexpr int32_t kEos = 257;
  static constexpr int32_t kVocabulary = 258;

  TinyEngineTest();
  ~TinyEngineTest() override;

  TemporaryFolder folder_;
  EngineOptions options_;  // for the CPU
};

std::vector<int32_t> byte_tokens(std::string_view text);

// A seeded request that runs to its limit and reports log-probabilities. Those of one theme share their
// prompts as far as both go.
Request seeded_request(uint64_t theme, int32_t prompt_tokens, int32_t max_tokens);

// A submitted request and its events.
class Submission {
 public:
  Submission(Engine& engine, Request request);

  RequestId id() const { return id_; }
  // Waits for this many events, or the last, and returns all so far.
  std::vector<Event> events(size_t count = SIZE_MAX) const;
  // Waits for the last event, and joins those of the first choice.
  Event whole() const;

 private:
  struct Inbox {
    std::mutex mutex;
    std::condition_variable arrived;
    std::vector<Event> events;
  };

  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  RequestId id_;
};

class DeviceScript;

// Submits them all before waiting for any. The engine's script, if given, holds the device back until then,
// so that they do meet however the threads are timed.
std::vector<Event> generate_together(Engine& engine, const std::vector<Request>& requests,
                                     DeviceScript* script = nullptr);

// Whether a condition comes true within a time that only a hang would exceed.
bool eventually(const std::function<bool()>& condition);

}  // namespace katydid::testing
