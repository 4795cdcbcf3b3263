#include "engine/step_loop.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "engine/adapters/loaded_adapter.h"

namespace katydid {
namespace {

constexpr std::string_view kStopped = "the engine has stopped: ";
// An idle loop hears of every other replica's cancellations.
constexpr size_t kMostUnreadCancellations = 4096;

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

StepLoop::StepLoop(const SchedulerOptions& options, bool overlap, StepRunner& runner, OutputWorker& output)
    : scheduler_(options),
      overlap_(overlap),
      runner_(runner),
      output_(output),
      mask_words_(mask_words(options.capacity.vocabulary)),
      statistics_(scheduler_.statistics()),
      thread_([this] { run(); }) {}

StepLoop::~StepLoop() { finish(); }

void StepLoop::add(std::shared_ptr<const Job> job) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  if (!waiting_since_) waiting_since_ = steady_seconds();
  inbox_.jobs.push_back(std::move(job));
  wake_.notify_one();
}

void StepLoop::cancel(SequenceId id) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  inbox_.cancelled.push_back(id);
  wake_.notify_one();
}

void StepLoop::clear_prefix_cache() {
  const std::lock_guard lock(mutex_);
  inbox_.clear_prefix_cache = true;
  wake_.notify_one();
}

void StepLoop::set_pause(Pause pause) {
  const std::lock_guard lock(mutex_);
  wanted_pause_ = pause;
  wake_.notify_one();
}

bool StepLoop::pause_settled() const {
  const std::lock_guard lock(mutex_);
  return pause_ == wanted_pause_ || failure_;
}

void StepLoop::begin_change() {
  const std::lock_guard lock(mutex_);
  change_wanted_ = true;
  wake_.notify_one();
}

void StepLoop::await_standstill() {
  std::unique_lock lock(mutex_);
  stood_still_.wait(lock, [this] { return standing_still_ || failure_; });
  if (failure_) throw Error(*failure_);
}

void StepLoop::end_change() {
  const std::lock_guard lock(mutex_);
  change_wanted_ = standing_still_ = false;
  if (waiting_since_) waiting_since_ = steady_seconds();
  wake_.notify_one();
}

void StepLoop::give_up(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = reason.starts_with(kStopped) ? reason : formatted("{}{}", kStopped, reason);
  log_line(LogLevel::kError, *failure_);
  inbox_ = {};
  statistics_.running = statistics_.queued = statistics_.preempted = 0;
  statistics_.queued_tokens = statistics_.used_tokens = 0;
  output_.fail(*failure_);
  wake_.notify_one();
  stood_still_.notify_all();
}

void StepLoop::finish() {
  {
    const std::lock_guard lock(mutex_);
    finishing_ = true;
    wake_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
}

Statistics StepLoop::statistics() const {
  const std::lock_guard lock(mutex_);
  Statistics statistics = statistics_;
  for (const auto& job : inbox_.jobs) {
    statistics.queued += job->request.n;
    statistics.queued_tokens += int64_t{job->request.n} * job->prompt_length();
  }
  return statistics;
}

std::optional<std::string> StepLoop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

double StepLoop::stalled_seconds() const {
  const std::lock_guard lock(mutex_);
  return waiting_since_ && pause_ == Pause::kNone && !standing_still_ ? steady_seconds() - *waiting_since_
                                                                      : 0;
}

void StepLoop::run() {
  try {
    while (read_inbox()) {
      if (pause_ != Pause::kNone) {
        if (draining_) stand_still();
        continue;
      }
      // Drafts go on from the last token, so they must wait for it.
      if (scheduler_.steps_in_flight() > 0 && scheduler_.wants_drafts()) collect_step();
      const Batch* batch = scheduler_.schedule(steady_seconds());
      {
        const std::lock_guard lock(mutex_);
        note_state();
      }
      for (const AdapterMove& move : scheduler_.take_adapter_moves())
        runner_.place_adapter(move.slot, move.adapter->weights);
      if (batch != nullptr) runner_.launch(*batch);
      if (batch != nullptr && batch->masks > 0) supply_masks(batch->masks);
      if (draining_ && scheduler_.steps_in_flight() == 0) {
        stand_still();
        continue;
      }
      KATYDID_CHECK(scheduler_.steps_in_flight() > 0 || scheduler_.idle());
      // The step just launched keeps the device busy while the host reads the one before and makes the next.
      const int32_t left_in_flight = overlap_ && batch != nullptr && !scheduler_.drafts_in_flight() ? 1 : 0;
      while (scheduler_.steps_in_flight() > left_in_flight) collect_step();
    }
    while (scheduler_.steps_in_flight() > 0) collect_step();
  } catch (const std::exception& exception) {
    give_up(exception.what());
  }
}

bool StepLoop::read_inbox() {
  // Held while the inbox is read, so that the statistics never miss a job on its way from the inbox to the
  // queue.
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [this] {
    if (finishing_ || failure_ || !inbox_.jobs.empty() || inbox_.clear_prefix_cache ||
        pause_ != wanted_pause_ || change_wanted_ || inbox_.cancelled.size() > kMostUnreadCancellations)
      return true;
    return pause_ == Pause::kNone ? !scheduler_.idle() : !inbox_.cancelled.empty();
  });
  if (pause_ != wanted_pause_) {
    lock.unlock();
    while (scheduler_.steps_in_flight() > 0) collect_step();
    lock.lock();
    pause_ = wanted_pause_;
    if (pause_ == Pause::kRetract) scheduler_.retract_all();
    // Time spent paused is not a stall.
    if (waiting_since_) waiting_since_ = steady_seconds();
  }
  draining_ = change_wanted_;
  scheduler_.hold_new_sequences(draining_);
  const Inbox inbox = std::exchange(inbox_, {});
  for (const auto& job : inbox.jobs) scheduler_.add(job);
  for (const SequenceId id : inbox.cancelled) scheduler_.cancel(id);
  if (inbox.clear_prefix_cache) scheduler_.clear_prefix_cache();
  note_state();
  return !finishing_ && !failure_;
}

void StepLoop::stand_still() {
  scheduler_.retract_all();
  scheduler_.clear_prefix_cache();
  std::unique_lock lock(mutex_);
  note_state();
  standing_still_ = true;
  stood_still_.notify_all();
  wake_.wait(lock, [this] { return !standing_still_ || failure_; });
}

// A GPU runs the step's forward pass meanwhile, and only its sampling waits.
void StepLoop::supply_masks(int32_t count) {
  while (scheduler_.steps_in_flight() > 1) collect_step();
  if (!mask_writers_) {
    mask_writers_.emplace(std::clamp(static_cast<int32_t>(std::thread::hardware_concurrency()) / 4, 1, 8));
  }
  masks_.resize(count * mask_words_);
  mask_writers_->run(scheduler_.masked_sequences(), [this](int64_t index, int32_t /*thread*/) {
    scheduler_.write_masks(static_cast<int32_t>(index), masks_);
  });
  runner_.supply_masks(masks_);
}

void StepLoop::collect_step() {
  std::vector<SequenceUpdate> updates = scheduler_.complete(runner_.collect());
  {
    // Before the events, so that whoever has seen a request end finds it gone from the statistics.
    const std::lock_guard lock(mutex_);
    waiting_since_ = steady_seconds();
    note_state();
  }
  if (!updates.empty()) output_.deliver(std::move(updates));
}

void StepLoop::note_state() {
  if (failure_) return;
  statistics_ = scheduler_.statistics();
  if (scheduler_.idle() && inbox_.jobs.empty()) waiting_since_.reset();
}

}  // namespace katydid
