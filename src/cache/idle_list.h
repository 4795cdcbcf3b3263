#pragma once

#include <cstdint>
#include <vector>

namespace katydid {

// The order in which numbered things that nobody holds are to be evicted. Every operation takes constant
// time.
class IdleList {
 public:
  static constexpr int32_t kNone = -1;

  explicit IdleList(int32_t count) : links_(count) {}

  int32_t size() const { return size_; }
  int32_t oldest() const { return oldest_; }
  int32_t newer_than(int32_t entry) const { return links_[entry].newer; }

  void add_newest(int32_t entry) { link(entry, {newest_, kNone}); }
  void add_oldest(int32_t entry) { link(entry, {kNone, oldest_}); }

  void remove(int32_t entry) {
    const Links links = links_[entry];
    after(links.older) = links.newer;
    before(links.newer) = links.older;
    --size_;
  }

 private:
  struct Links {
    int32_t older = kNone;
    int32_t newer = kNone;
  };

  int32_t& after(int32_t entry) { return entry == kNone ? oldest_ : links_[entry].newer; }
  int32_t& before(int32_t entry) { return entry == kNone ? newest_ : links_[entry].older; }

  void link(int32_t entry, Links links) {
    links_[entry] = links;
    after(links.older) = before(links.newer) = entry;
    ++size_;
  }

  std::vector<Links> links_;
  int32_t oldest_ = kNone;
  int32_t newest_ = kNone;
  int32_t size_ = 0;
};

}  // namespace katydid
