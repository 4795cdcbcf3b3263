#include "engine/adapters/adapter_table.h"

#include "base/error.h"
#include "engine/adapters/loaded_adapter.h"

namespace katydid {

bool AdapterTable::admits(const Sequence& sequence) {
  if (!sequence.job().request.adapter || slot_for(sequence) >= 0) return true;
  if (claim_ && claim_->rank <= sequence.rank()) return false;
  claim_.reset();
  for (int32_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!is_pinned(slot) && (!claim_ || slots_[slot].users < slots_[claim_->slot].users))
      claim_ = Claim{sequence.rank(), slot, newest_};
  }
  return false;
}

int32_t AdapterTable::take(const Sequence& sequence) {
  const auto adapter = std::static_pointer_cast<const LoadedAdapter>(sequence.job().request.adapter);
  if (!adapter) return -1;
  const int32_t slot = slot_for(sequence);
  KATYDID_CHECK(slot >= 0);
  withdraw(sequence);
  if (slots_[slot].adapter.lock() != adapter) {
    slots_[slot].adapter = adapter;
    moves_.push_back({slot, adapter});
    // The new adapter may be pinned, so the claim must be made afresh.
    if (claim_ && claim_->slot == slot) claim_.reset();
  }
  ++slots_[slot].users;
  return slot;
}

void AdapterTable::release(int32_t slot) {
  if (slot < 0) return;
  --slots_[slot].users;
  slots_[slot].last_use = ++uses_;
}

void AdapterTable::withdraw(const Sequence& sequence) {
  if (claim_ && claim_->rank == sequence.rank()) claim_.reset();
}

int64_t AdapterTable::users() const {
  int64_t total = 0;
  for (const Slot& slot : slots_) total += slot.users;
  return total;
}

int32_t AdapterTable::slot_for(const Sequence& sequence) const {
  const auto last_use = [this](int32_t slot) {
    return slots_[slot].adapter.expired() ? 0 : slots_[slot].last_use;
  };
  int32_t idle = -1;
  for (int32_t slot = 0; slot < std::ssize(slots_); ++slot) {
    if (slots_[slot].adapter.lock() == sequence.job().request.adapter) {
      const bool was_waiting =
          claim_ && sequence.rank() <= Sequence::Rank(claim_->rank.first, claim_->newest);
      return is_closed_to(sequence, slot) && !was_waiting ? -1 : slot;
    }
    if (slots_[slot].users > 0 || is_pinned(slot) || is_closed_to(sequence, slot)) continue;
    if (idle < 0 || last_use(slot) < last_use(idle)) idle = slot;
  }
  return idle;
}

// Somebody is already reading the reply of one that was preempted.
bool AdapterTable::is_closed_to(const Sequence& sequence, int32_t slot) const {
  return claim_ && claim_->slot == slot && claim_->rank < sequence.rank() && !sequence.ever_started();
}

bool AdapterTable::is_pinned(int32_t slot) const {
  const std::shared_ptr<const LoadedAdapter> adapter = slots_[slot].adapter.lock();
  return adapter && adapter->pinned;
}

}  // namespace katydid
