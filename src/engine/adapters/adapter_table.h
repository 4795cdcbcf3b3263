#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/sequence.h"

namespace katydid {

struct LoadedAdapter;

// What must be copied to the device before the next step is launched.
struct AdapterMove {
  int32_t slot = 0;
  std::shared_ptr<const LoadedAdapter> adapter;
};

// The scheduler's book of which adapter each slot holds. A running sequence keeps its adapter in place, and
// idle ones make way, least recently used first.
//
// Others may pass a sequence that finds every slot busy. Lest it wait for ever, the first such claims the
// least busy slot, whose adapter then starts no sequence that arrives later until the claim is met. Those
// that already wait may still join it, or adapters that take turns would each run one sequence at a time.
class AdapterTable {
 public:
  explicit AdapterTable(int32_t slots) : slots_(slots) {}

  void note_arrival(const Sequence& sequence) { newest_ = std::max(newest_, sequence.id()); }
  // Whether a waiting sequence can start now, as far as its adapter goes.
  bool admits(const Sequence& sequence);
  // For one that does. Returns its adapter's slot, or -1 if it has no adapter.
  int32_t take(const Sequence& sequence);
  void release(int32_t slot);
  // For one that no longer waits.
  void withdraw(const Sequence& sequence);

  std::vector<AdapterMove> take_moves() { return std::exchange(moves_, {}); }
  int64_t users() const;

 private:
  struct Slot {
    std::weak_ptr<const LoadedAdapter> adapter;
    int32_t users = 0;
    uint64_t last_use = 0;
  };

  struct Claim {
    Sequence::Rank rank;
    int32_t slot = 0;
    SequenceId newest = 0;  // when it was made
  };

  // The slot that has its adapter or can get it, or -1.
  int32_t slot_for(const Sequence& sequence) const;
  bool is_closed_to(const Sequence& sequence, int32_t slot) const;
  bool is_pinned(int32_t slot) const;

  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  SequenceId newest_ = 0;
  std::optional<Claim> claim_;
  std::vector<AdapterMove> moves_;
};

}  // namespace katydid
