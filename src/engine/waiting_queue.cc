#include "engine/waiting_queue.h"

#include <algorithm>
#include <span>

namespace katydid {
namespace {

// Under a millisecond. A search that runs out goes on from there in the next step.
constexpr int32_t kLookUpsPerStep = 4096;

int32_t claim_to_go_first(const Sequence* sequence) {
  // Somebody is already reading its reply.
  return sequence->ever_started() ? INT32_MAX : sequence->cached_prefix().pages;
}

}  // namespace

void WaitingQueue::add(Sequence& sequence) {
  sequences_.emplace(sequence.rank(), &sequence);
  prompt_tokens_ += sequence.job().prompt_length();
  if (sequence.ever_started()) ++preempted_;
}

void WaitingQueue::remove(const Sequence& sequence) {
  if (sequences_.erase(sequence.rank()) == 0) return;
  prompt_tokens_ -= sequence.job().prompt_length();
  if (sequence.ever_started()) --preempted_;
}

// A few batches' worth, so that the wait is a few replies long however large the server is.
int32_t WaitingQueue::passing_window(int32_t running) { return std::clamp(4 * running, 16, kLookAhead); }

std::vector<Sequence*> WaitingQueue::front(int32_t count, std::span<const PagedCache> caches,
                                           int32_t running) const {
  std::vector<Sequence*> order;
  for (auto next = sequences_.begin(); next != sequences_.end() && std::ssize(order) < count; ++next) {
    order.push_back(next->second);
  }
  const std::span<Sequence*> near = std::span(order).first(std::min<size_t>(order.size(), kLookAhead));
  int32_t look_ups = kLookUpsPerStep;
  for (Sequence* sequence : near) look_ups -= sequence->follow_caches(caches, look_ups);
  if (policy_ != SchedulePolicy::kLongestPrefix || near.empty()) return order;

  const Job& oldest = near.front()->job();
  const auto end = std::ranges::find_if(near, [&](const Sequence* sequence) {
    const Job& job = sequence->job();
    return job.request.priority != oldest.request.priority || job.id >= oldest.id + passing_window(running);
  });
  std::ranges::stable_sort(near.begin(), end, std::ranges::greater(), claim_to_go_first);
  return order;
}

}  // namespace katydid
