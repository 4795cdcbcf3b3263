#pragma once

#include <cstddef>
#include <memory>

namespace katydid {

// Like any allocation, these take memory only once written.
std::shared_ptr<void> allocate_huge_pages(size_t bytes);

// Lays weights end to end on huge pages, which are quicker both to fill and to stream through. Most weights
// are too small to have such pages to themselves.
class WeightArena {
 public:
  // Aligned to a cache line. A region of the arena is freed along with the last piece taken from it.
  std::shared_ptr<void> take(size_t bytes);

 private:
  std::weak_ptr<void> region_;
  void* next_ = nullptr;
  size_t room_ = 0;
};

}  // namespace katydid
