#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/job.h"

namespace katydid {

// The tokens that a constrained reply may draw: its grammar's, and those that end it where it may end.
class ReplyMasks {
 public:
  // The job, which has a grammar, must outlive this.
  explicit ReplyMasks(const Job& job) : job_(job), state_(job.grammar->start()) {}

  // `reply` ends in `drafts` tokens that are not yet accepted. Writes a mask for each of those and for the
  // token after them; once a draft is ruled out, the rest are empty. Throws if the grammar cannot be
  // followed.
  void write(std::span<const int32_t> reply, int32_t drafts, std::span<uint32_t> masks);

 private:
  void write_one(std::span<const int32_t> reply, std::span<uint32_t> mask);

  const Job& job_;
  std::unique_ptr<GrammarState> state_;
};

}  // namespace katydid
