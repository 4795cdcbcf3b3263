#include "engine/ranks/ranks.h"

#include <algorithm>
#include <future>
#include <set>
#include <utility>

#include "base/interruption.h"
#include "engine/ranks/layout.h"
#include "engine/ranks/likeness.h"
#include "parallel/each_thread.h"
#include "parallel/processes.h"

namespace katydid {
namespace {

enum class Order : uint8_t { kLoad, kPrepareUpdate, kApplyUpdate, kUnload, kExit };

// Does nothing but in the first of several processes.
template <typename... Values>
void give_order(Processes* processes, Order order, const Values&... values) {
  if (processes == nullptr || processes->index() != 0) return;
  for (int32_t process = 1; process < processes->count(); ++process)
    processes->send(process, Channel::of_orders(), make_message(order, values...));
  processes->flush(Channel::of_orders());
}

MessageReader next_order(Processes& processes) {
  return MessageReader(processes.receive(0, Channel::of_orders()));
}

template <typename Value>
std::vector<Value> from_all(Processes* processes, const Value& own) {
  if (processes == nullptr) return {own};
  std::vector<Value> all;
  for (Message& message : processes->gather(make_message(own)))
    all.push_back(MessageReader(std::move(message)).next<Value>());
  return all;
}

MemoryOffer least_of(const std::vector<MemoryOffer>& offers) {
  MemoryOffer least = offers.front();
  for (const MemoryOffer& offer : offers) {
    least = {std::min(least.total_bytes, offer.total_bytes), std::min(least.free_bytes, offer.free_bytes),
             std::max(least.weight_bytes, offer.weight_bytes)};
  }
  return least;
}

// What a plan owes to the memory and not to the model.
struct PlanSizes {
  int32_t tokens = 0;
  int32_t slots = 0;
  int32_t logit_rows = 0;
  CacheLayout cache;
};

}  // namespace

std::shared_ptr<RankHealth> make_rank_health(const EngineOptions& options) {
  return std::make_shared<RankHealth>(options.stall_seconds / 2);
}

Ranks::Ranks(const EngineOptions& options, const EngineSeam::WrapBackend& wrap, Processes* processes)
    : options_(options),
      processes_(processes),
      health_(processes != nullptr ? processes->health() : make_rank_health(options)) {
  // What fails quickly comes before what takes long.
  give_order(processes_, Order::kLoad);
  if (processes_ != nullptr) check_same_start(options_, *processes_);
  check_options(options_);
  open_devices(wrap);
  timer_.end("device");
  files_ = first().find_files();
  for (const auto& rank : ranks_) rank->declare(files_);
  check_same_ranks(ranks_, files_, processes_);
}

// NCCL wants a group's ranks to leave it together.
Ranks::~Ranks() {
  std::vector<std::future<void>> leaving;
  leaving.reserve(ranks_.size());
  reloads_.clear();
  for (size_t index = 1; index < ranks_.size(); ++index)
    leaving.push_back(std::async([&rank = ranks_[index]] { rank.reset(); }));
  ranks_.front().reset();
  for (const std::future<void>& left : leaving) left.wait();
}

void Ranks::open_devices(const EngineSeam::WrapBackend& wrap) {
  const int32_t size = options_.tp_size;
  const int32_t count = all_ranks_of(options_) / processes();
  const int32_t process = processes_ != nullptr ? processes_->index() : 0;
  first_rank_ = process * count;
  for (const Seat& seat : choose_seats(options_, first_rank_, count, processes_))
    ranks_.push_back(std::make_unique<LoadedModel>(options_, seat, wrap));

  for (int32_t replica = 0; replica < replicas_of(options_); ++replica) {
    const GroupExtent extent{.replica = replica,
                             .first_process = replica * size / count,
                             .processes = std::max(size / count, 1),
                             .ranks_in_each = std::min(size, count)};
    std::vector<LoadedModel*> own;
    for (int32_t index = 0; index < count; ++index) {
      if ((first_rank_ + index) / size == replica) own.push_back(ranks_[index].get());
    }
    if (own.empty() && process != 0) continue;
    if (!own.empty() && size > 1)
      std::ranges::move(make_communicators(extent, health_, processes_), std::back_inserter(communicators_));
    replicas_.push_back(std::make_unique<Replica>(extent, std::move(own), *health_, processes_));
  }
}

int32_t Ranks::processes() const { return processes_ != nullptr ? processes_->count() : 1; }

int32_t Ranks::machines() const {
  if (processes_ == nullptr) return 1;
  return static_cast<int32_t>(std::set(processes_->hosts().begin(), processes_->hosts().end()).size());
}

void Ranks::stage(const std::function<void(size_t)>& work) {
  if (all_ranks_of(options_) == 1) return work(0);
  const RankHealth::Leniency leniency(*health_);
  ThreadPool threads(static_cast<int32_t>(ranks_.size()));
  const std::stop_token callers = interruption;
  on_each_thread(threads, [&](int32_t index) {
    interruption = callers;
    try {
      work(index);
    } catch (const std::exception& error) {
      health_->give_up(ranks_[index]->blame((first_rank_ + index) / options_.tp_size, error));
    }
  });
  if (processes_ != nullptr) processes_->gather({});
}

void Ranks::load_weights() {
  timer_.end("files");
  // First, since the links take memory and may fail.
  if (!communicators_.empty()) {
    stage([&](size_t index) { ranks_[index]->backend->join(*communicators_[index]); });
    if (first().seat.on_gpu) timer_.end("links");
  }
  first().fetch_draft_weights(files_);
  stage([&](size_t index) { ranks_[index]->load_weights(files_); });
  settle_plan();
  timer_.end("weights");
}

// The first rank's sizes hold for all, since no other has a larger share of the vocabulary.
void Ranks::settle_plan() {
  std::vector<MemoryOffer> offers;
  offers.reserve(ranks_.size());
  for (const auto& rank : ranks_) offers.push_back(rank->memory());
  const MemoryOffer least = least_of(from_all(processes_, least_of(offers)));
  for (const auto& rank : ranks_) rank->plan_within(least);

  const MemoryPlan& own = first().plan;
  const PlanSizes sizes = from_all(processes_, PlanSizes{own.capacity.tokens, own.capacity.slots,
                                                         own.capacity.logit_rows, own.cache})
                              .front();
  for (const auto& rank : ranks_) {
    Capacity& capacity = rank->plan.capacity;
    capacity.tokens = sizes.tokens;
    capacity.slots = sizes.slots;
    capacity.logit_rows = sizes.logit_rows;
    rank->plan.cache = sizes.cache;
  }
}

void Ranks::prepare_steps() {
  stage([&](size_t index) { ranks_[index]->reserve(); });
  stage([&](size_t index) { ranks_[index]->allocate(); });
  timer_.end("cache");
  stage([&](size_t index) { ranks_[index]->warm_up(); });
  if (first().seat.on_gpu) timer_.end("graphs");
  timer_.log();
}

void Ranks::prepare_update(const std::string& name) {
  give_order(processes_, Order::kPrepareUpdate, name);
  reloads_.clear();
  std::vector<std::function<void()>> reloads;
  std::string fault;
  try {
    const std::filesystem::path folder = first().find_update(name);
    for (const auto& rank : ranks_) reloads.push_back(rank->prepare_update(folder));
  } catch (const std::exception& error) {
    if (processes_ == nullptr) throw;
    fault = formatted("{}: {}", processes_->name(processes_->index()), error.what());
  }
  for (const std::string& found : from_all(processes_, fault)) {
    if (!found.empty()) throw Error(found);
  }
  reloads_ = std::move(reloads);
}

void Ranks::apply_update() {
  if (processes_ != nullptr && processes_->index() == 0) {
    for (const auto& replica : replicas_) replica->settle(/*last=*/false);
  }
  give_order(processes_, Order::kApplyUpdate);
  const std::vector<std::function<void()>> reloads = std::exchange(reloads_, {});
  stage([&](size_t index) { reloads.at(index)(); });
  // Recorded steps hold the scales of an FP8 cache.
  if (std::ranges::any_of(first().model->facts().attention_shapes, &AttentionShape::float8_cache))
    stage([&](size_t index) { ranks_[index]->warm_up(); });
}

void Ranks::dismiss() {
  for (const auto& replica : replicas_) replica->settle(/*last=*/true);
  give_order(processes_, Order::kUnload);
}

void Ranks::obey_orders() {
  while (true) {
    MessageReader read = next_order(*processes_);
    const auto order = read.next<Order>();
    if (order == Order::kUnload) return;
    if (order == Order::kApplyUpdate) {
      apply_update();
      continue;
    }
    KATYDID_CHECK(order == Order::kPrepareUpdate);
    try {
      prepare_update(read.next<std::string>());
    } catch (const Error& error) {
      log_message(LogLevel::kDebug, "an update of the weights is refused: {}", error.what());
    }
  }
}

void Ranks::follow(const EngineOptions& options, Processes& processes) {
  // The others are told before anything is unloaded, which may take long.
  const auto failing_all = [&](const auto& work) {
    try {
      work();
    } catch (const std::exception& error) {
      processes.health()->give_up(formatted("{}: {}", processes.name(processes.index()), error.what()));
    }
  };
  while (next_order(processes).next<Order>() == Order::kLoad) {
    std::optional<Ranks> ranks;
    std::vector<std::future<void>> replicas;
    failing_all([&] {
      ranks.emplace(options, nullptr, &processes);
      ranks->load_weights();
      ranks->prepare_steps();
      for (const auto& replica : ranks->replicas_)
        replicas.push_back(std::async(std::launch::async, [&] { failing_all([&] { replica->follow(); }); }));
      ranks->obey_orders();
    });
  }
}

void Ranks::release_followers(Processes& processes) { give_order(&processes, Order::kExit); }

}  // namespace katydid
