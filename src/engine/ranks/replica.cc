#include "engine/ranks/replica.h"

#include <algorithm>
#include <utility>

#include "models/adapters/adapter_slots.h"
#include "parallel/each_thread.h"
#include "parallel/processes.h"

namespace katydid {

Replica::Replica(const GroupExtent& extent, std::vector<LoadedModel*> own, RankHealth& health,
                 Processes* processes)
    : extent_(extent),
      own_(std::move(own)),
      health_(health),
      processes_(processes),
      threads_(std::max(static_cast<int32_t>(own_.size()), 1)) {
  if (processes == nullptr || processes->index() != 0) return;
  for (int32_t process = std::max(extent.first_process, 1); process < extent.first_process + extent.processes;
       ++process) {
    followers_.push_back(process);
  }
}

template <typename... Values>
void Replica::tell_followers(Call call, const Values&... values) {
  if (followers_.empty()) return;
  const Channel channel = Channel::of_steps(extent_.replica);
  const Message message = make_message(call, values...);
  for (const int32_t process : followers_) processes_->send(process, channel, message);
  processes_->flush(channel);
}

template <typename Work>
void Replica::on_own_ranks(const Work& work) {
  health_.check();
  if (own_.empty()) return;
  on_each_thread(threads_, [&](int32_t index) {
    try {
      work(*own_[index]);
    } catch (const std::exception& error) {
      health_.give_up(own_[index]->blame(extent_.replica, error));
    }
  });
}

void Replica::launch(const Batch& batch) {
  tell_followers(Call::kLaunch, batch);
  on_own_ranks([&](LoadedModel& rank) { rank.backend->launch(batch, rank.forward); });
}

void Replica::supply_masks(std::span<const uint32_t> masks) {
  tell_followers(Call::kSupplyMasks, masks);
  on_own_ranks([&](LoadedModel& rank) { rank.backend->supply_masks(masks); });
}

StepResult Replica::collect() {
  tell_followers(Call::kCollect);
  if (own_.empty()) {
    return MessageReader(processes_->receive(extent_.first_process, Channel::of_steps(extent_.replica)))
        .next<StepResult>();
  }
  StepResult first;
  on_own_ranks([&](LoadedModel& rank) {
    StepResult result = rank.backend->collect();
    if (&rank == own_.front()) first = std::move(result);
  });
  return first;
}

void Replica::place_adapter(int32_t slot, const AdapterWeights& weights) {
  // An adapter can be larger than any one message may be.
  constexpr ptrdiff_t kPieceBytes = 16 << 20;
  for (auto first = weights.values.begin(); !followers_.empty() && first != weights.values.end();) {
    const auto last = first + std::min(kPieceBytes, weights.values.end() - first);
    tell_followers(Call::kAdapterValues, std::vector(std::exchange(first, last), last));
  }
  tell_followers(Call::kPlaceAdapter, slot, weights.modules);
  on_own_ranks([&](LoadedModel& rank) { rank.model->adapter_slots()->place(slot, weights, *rank.backend); });
}

void Replica::settle(bool last) {
  tell_followers(Call::kSettle, last);
  for (const int32_t process : followers_) processes_->receive(process, Channel::of_steps(extent_.replica));
}

void Replica::follow() {
  // A backend reads both until a step's sampling is under way.
  Batch batch;
  std::vector<uint32_t> masks;
  AdapterWeights adapter;  // as far as it has arrived
  for (bool last = false; !last;) {
    MessageReader read(processes_->receive(0, Channel::of_steps(extent_.replica)));
    switch (read.next<Call>()) {
      case Call::kLaunch:
        read(batch);
        launch(batch);
        break;
      case Call::kSupplyMasks:
        read(masks);
        supply_masks(masks);
        break;
      case Call::kCollect:
        if (const StepResult result = collect(); processes_->index() == extent_.first_process)
          answer(make_message(result));
        break;
      case Call::kAdapterValues: {
        const auto piece = read.next<std::vector<std::byte>>();
        adapter.values.insert(adapter.values.end(), piece.begin(), piece.end());
        break;
      }
      case Call::kPlaceAdapter: {
        const auto slot = read.next<int32_t>();
        read(adapter.modules);
        place_adapter(slot, std::exchange(adapter, {}));
        break;
      }
      case Call::kSettle:
        read(last);
        answer({});
        break;
    }
  }
}

void Replica::answer(Message message) {
  const Channel channel = Channel::of_steps(extent_.replica);
  processes_->send(0, channel, std::move(message));
  processes_->flush(channel);
}

}  // namespace katydid
