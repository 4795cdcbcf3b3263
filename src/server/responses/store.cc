#include "server/responses/store.h"

#include <utility>

namespace katydid::server::responses {
namespace {

size_t size_of(const StoredResponse& stored) { return stored.response.size() + stored.messages.size(); }

}  // namespace

void Store::add(StoredResponse response) {
  if (size_of(response) > max_bytes_) return;
  // Text that was built by appending may hold twice what it is counted for.
  response.response.shrink_to_fit();
  response.messages.shrink_to_fit();
  const auto stored = std::make_shared<const StoredResponse>(std::move(response));
  const std::lock_guard lock(mutex_);
  positions_[stored->id] = order_.insert(order_.end(), stored);
  bytes_ += size_of(*stored);
  while (order_.size() > max_count_ || bytes_ > max_bytes_) erase(order_.begin());
}

std::shared_ptr<const StoredResponse> Store::find(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = positions_.find(id);
  if (found == positions_.end()) return nullptr;
  order_.splice(order_.end(), order_, found->second);
  return order_.back();
}

bool Store::remove(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = positions_.find(id);
  if (found == positions_.end()) return false;
  erase(found->second);
  return true;
}

void Store::erase(Order::iterator position) {
  bytes_ -= size_of(**position);
  positions_.erase((*position)->id);
  order_.erase(position);
}

}  // namespace katydid::server::responses
