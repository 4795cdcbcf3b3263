#pragma once

#include <cstdint>
#include <vector>

#include "base/arithmetic.h"
#include "ops/backend.h"

namespace katydid {

// A step of the draft network alone, in which each sequence brings one token.
inline constexpr int32_t kDraftProgram = 1;

// What the engine needs to know of a draft network.
struct DraftFacts {
  double relative_cost = 0;  // of the weights that it reads for a token, against the model's
  int32_t carried_size = 0;  // of the model's hidden states that it takes; 0 if it takes none
  // The model's token for each of the network's, once loaded. Empty if they are the same.
  std::vector<int32_t> tokens;
};

// Where hidden states wait for a draft network. Batch::gathered_rows counts from the first of all: those of
// the running step, by token. Batch::scattered_rows counts from the first of those that are kept for later.
class HiddenRows {
 public:
  explicit HiddenRows(const Capacity& capacity)
      : first_kept_(round_up(capacity.tokens, kAlignedRows)),
        slots_(capacity.slots),
        positions_(1 + capacity.draft_tokens),
        groups_(capacity.attention_groups) {}

  int32_t first_kept() const { return first_kept_; }
  // Every rank keeps the rows of every attention group, each of which has this many pages.
  int32_t kept(int32_t pages) const { return of_page(pages, 0); }

  // The network's own, from one of its steps to the next.
  int32_t of_draft(int32_t slot) const { return slot; }
  // The model's, at each position that may turn out to be a sequence's last.
  int32_t of_slot(int32_t slot, int32_t position) const {
    return slots_ + slot * positions_ + position % positions_;
  }
  // The model's, at the end of a page, from which any sequence may go on.
  int32_t of_page(int32_t page, int32_t group) const {
    return slots_ * (1 + positions_) + page * groups_ + group;
  }

 private:
  static constexpr int32_t kAlignedRows = 16;

  int32_t first_kept_;
  int32_t slots_;
  int32_t positions_;
  int32_t groups_;
};

}  // namespace katydid
