#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "cache/paged_cache.h"
#include "engine/sequence.h"
#include "katydid/options.h"

namespace katydid {

// The sequences that wait to start or to resume, and the order in which they may.
//
// That order is their rank, except that under SchedulePolicy::kLongestPrefix a request can pass earlier ones
// of its own priority. Only the few that arrived soon after the oldest waiting request may do so, which
// bounds how many can ever pass it. Short prompts that run beside a long one's chunks are not counted, since
// they stop passing when it ends.
class WaitingQueue {
 public:
  // How many sequences one step looks up in the cache, which keeps its cost apart from the queue's length.
  static constexpr int32_t kLookAhead = 256;

  explicit WaitingQueue(SchedulePolicy policy) : policy_(policy) {}

  void add(Sequence& sequence);
  // Does nothing if it is not here.
  void remove(const Sequence& sequence);

  int64_t size() const { return std::ssize(sequences_); }
  int64_t prompt_tokens() const { return prompt_tokens_; }
  int64_t preempted() const { return preempted_; }

  // Fewer requests than this ever pass one, while no more than `running` sequences run.
  static int32_t passing_window(int32_t running);

  // The next `count` in turn. Brings the cached prefixes of the first kLookAhead up to date, as far as a
  // fixed number of look-ups goes.
  std::vector<Sequence*> front(int32_t count, std::span<const PagedCache> caches, int32_t running) const;

 private:
  SchedulePolicy policy_;
  std::map<Sequence::Rank, Sequence*> sequences_;
  int64_t prompt_tokens_ = 0;
  int64_t preempted_ = 0;
};

}  // namespace katydid
