#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace katydid::server::responses {

struct StoredResponse {
  std::string id;
  std::string response;  // as the client got it
  std::string messages;  // the whole conversation but its instructions, as a JSON array of chat messages
};

// The responses used most recently, in memory. Safe on any thread.
class Store {
 public:
  explicit Store(size_t max_count = 10'000, size_t max_bytes = size_t{256} << 20)
      : max_count_(max_count), max_bytes_(max_bytes) {}

  void add(StoredResponse response);
  // Null for one that was never stored, or has been forgotten.
  std::shared_ptr<const StoredResponse> find(const std::string& id);
  // Whether there was one to remove.
  bool remove(const std::string& id);

 private:
  using Order = std::list<std::shared_ptr<const StoredResponse>>;

  void erase(Order::iterator position);

  const size_t max_count_;
  const size_t max_bytes_;
  std::mutex mutex_;
  Order order_;  // least recently used first
  std::unordered_map<std::string, Order::iterator> positions_;
  size_t bytes_ = 0;
};

}  // namespace katydid::server::responses
