#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "cache/prefix_tree.h"

namespace katydid {

// The pages of one sequence, in order.
struct PageTable {
  std::vector<int32_t> pages;
  // This many at the start are in the prefix tree, and must not be written. The rest are private.
  int32_t shared = 0;
};

// Cached pages that a sequence could start with. Good until the cache next changes.
struct PrefixMatch {
  std::vector<int32_t> pages;
  int32_t idle = 0;  // how many of them nobody holds, and so count as available
};

// How far some tokens were last found to be cached. It holds no page, and stays safe to use whatever the
// cache does.
struct PrefixCursor {
  int32_t pages = 0;
  int32_t last_page = kNoPage;
  uint64_t serial = 0;  // of that page
};

// Who has which page. A page number stands for the same tokens in the state of every layer; a sliding window
// keeps all its pages, as full attention does. A page is free, private to one table, or in the prefix tree.
class PagedCache {
 public:
  PagedCache(int32_t pages, int32_t page_size, bool share_prefixes);

  int32_t total_pages() const { return total_pages_; }
  int32_t idle_pages() const { return tree_.idle_pages(); }
  // Free, or idle and so ready to be evicted.
  int32_t available_pages() const { return static_cast<int32_t>(free_pages_.size()) + idle_pages(); }
  int32_t pages_for(int32_t tokens) const { return divide_up(tokens, page_size_); }

  // The longest run of cached pages that `tokens` begin with.
  PrefixMatch match(std::string_view space, std::span<const int32_t> tokens) const;
  // Moves a cursor on by up to `limit` pages towards the end of that run, from the start if its page has been
  // evicted. Returns how many pages it passed.
  int32_t follow(PrefixCursor& cursor, std::string_view space, std::span<const int32_t> tokens,
                 int32_t limit) const;
  PageTable take(PrefixMatch match);
  // Adds private pages until the table has room for `tokens`. Changes nothing when too few are available.
  [[nodiscard]] bool grow(PageTable& table, int32_t tokens);
  // Shares the pages that `tokens`, the written start of the sequence, fill. A page that the tree already has
  // takes the place of the table's own copy.
  void publish(PageTable& table, std::string_view space, std::span<const int32_t> tokens);
  // Empties the table. Its shared pages stay cached until their room is needed.
  void release(PageTable& table);
  void evict_idle_pages();

  // Throws unless `tables`, which are all that exist, account for every page exactly. Visits every page.
  void check(std::span<const PageTable* const> tables) const;

 private:
  int32_t total_pages_;
  int32_t page_size_;
  bool share_prefixes_;
  std::vector<int32_t> free_pages_;  // a stack, so that memory already touched is used again first
  PrefixTree tree_;
};

}  // namespace katydid
