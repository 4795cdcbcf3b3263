#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "engine/seam.h"
#include "ops/forwarding_backend.h"

namespace katydid::testing {

// Makes a running engine's device stall, fail or say what a test wants. Safe on any thread.
//
//   DeviceScript script;  // outlives the engine
//   Engine engine = script.start(options);
class DeviceScript {
 public:
  // Gives the token to report for a row that draws one, or nothing to keep the model's. The model is not
  // told.
  using Chooser = std::function<std::optional<int32_t>(const SamplingRow&)>;

  Engine start(const EngineOptions& options, bool free_drafts = false) {
    const auto wrap = [this](std::unique_ptr<Backend> device) -> std::unique_ptr<Backend> {
      return std::make_unique<Scripted>(std::move(device), *this);
    };
    return EngineSeam::start(options, wrap, free_drafts);
  }

  // No step completes until `resume`, which must come before the engine is destroyed.
  void stall() { allow_steps(0); }
  void resume() { allow_steps(-1); }
  // Lets this many more steps complete, then stalls.
  void allow_steps(int64_t count) {
    const std::lock_guard lock(mutex_);
    allowed_steps_ = count;
    changed_.notify_all();
  }

  // The next step to complete throws this instead.
  void fail_with(std::string message) {
    const std::lock_guard lock(mutex_);
    failure_ = std::move(message);
  }

  void choose_with(Chooser chooser) {
    const std::lock_guard lock(mutex_);
    chooser_ = std::move(chooser);
  }

  // Replies to prompts of the given length begin with these tokens.
  void force_reply(size_t prompt_tokens, std::vector<int32_t> reply) {
    choose_with([prompt_tokens, reply = std::move(reply)](const SamplingRow& row) {
      const size_t index = static_cast<size_t>(row.position) - prompt_tokens;
      return index < reply.size() ? std::optional(reply[index]) : std::nullopt;
    });
  }

 private:
  class Scripted final : public ForwardingBackend {
   public:
    Scripted(std::unique_ptr<Backend> device, DeviceScript& script)
        : ForwardingBackend(std::move(device)), script_(script) {}

    void launch(const Batch& batch, const Forward& forward) override {
      rows_.push_back(batch.sampling);
      ForwardingBackend::launch(batch, forward);
    }

    StepResult collect() override {
      StepResult result = ForwardingBackend::collect();
      script_.apply(rows_.front(), result);
      rows_.pop_front();
      return result;
    }

   private:
    DeviceScript& script_;
    std::deque<std::vector<SamplingRow>> rows_;
  };

  void apply(const std::vector<SamplingRow>& rows, StepResult& result) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return allowed_steps_ != 0; });
    if (allowed_steps_ > 0) --allowed_steps_;
    if (failure_) throw Error(*failure_);
    for (size_t row = 0; chooser_ && row < rows.size(); ++row) {
      if (rows[row].scored_token >= 0) continue;
      result.chosen[row].token = chooser_(rows[row]).value_or(result.chosen[row].token);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t allowed_steps_ = -1;
  std::optional<std::string> failure_;
  Chooser chooser_;
};

}  // namespace katydid::testing
