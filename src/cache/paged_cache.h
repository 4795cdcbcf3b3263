#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "cache/page_table.h"

namespace katydid {

struct CacheLayout {
  int32_t pages = 0;
  int32_t page_size = 0;
  bool share_prefixes = true;
  // For layers with a window, if they have pages of their own: at least pages_in_window, or `pages`.
  int32_t window_pages = 0;
  int32_t window = 0;
  int32_t states = 0;  // for recurrent layers: none, or at least two

  // The first page that a token at this position can see, and the most that any can.
  int32_t first_visible(int32_t position) const { return std::max(position + 1 - window, 0) / page_size; }
  int32_t pages_in_window() const { return divide_up(window - 1, page_size) + 1; }
};

// Cached pages that a sequence could start with. Good until the cache next changes.
struct PrefixMatch {
  std::vector<int32_t> pages;
  // How many pages match in the tree. Those beyond `pages` lack a window's pages or a snapshot.
  int32_t branch = 0;
  // How much of it nobody holds, and so counts as available.
  int32_t idle = 0;
  int32_t idle_window_pages = 0;
  int32_t idle_states = 0;
  int32_t held_once = 0;  // the pages that one sequence alone holds, and would free at its end
};

// How far some tokens were last found in the tree. It holds no page, and stays safe to use whatever the cache
// does.
struct PrefixCursor {
  int32_t pages = 0;
  int32_t last_page = kNoPage;
  uint64_t serial = 0;  // of that page
};

// Who has which memory. A page number stands for the same tokens in every layer that keeps them all, and is
// free, private to one table, or in the prefix tree. Window pages and recurrent states have pools of their
// own, and hang on the tree's pages while there is room. A sequence can start at a border that has a
// snapshot of the state, and the window's pages before it.
class PagedCache {
 public:
  explicit PagedCache(const CacheLayout& layout);

  const CacheLayout& layout() const { return layout_; }
  int32_t idle_pages() const { return tree_.idle_pages(); }
  // Free, or idle and so ready to be evicted.
  int32_t available_pages() const { return static_cast<int32_t>(free_pages_.size()) + idle_pages(); }
  int32_t available_window_pages() const { return windows_.available(); }
  int32_t available_states() const { return states_.available(); }
  int32_t pages_for(int32_t tokens) const { return divide_up(tokens, layout_.page_size); }

  // How many of its pages other tables hold too.
  int32_t pages_in_common(const PageTable& table) const;

  // The longest start of `tokens` that a sequence could go on from.
  PrefixMatch match(std::string_view space, std::span<const int32_t> tokens) const;
  // Moves a cursor on by up to `limit` pages along `tokens`, from the start if its page has been evicted.
  // Returns how many pages it passed.
  int32_t follow(PrefixCursor& cursor, std::string_view space, std::span<const int32_t> tokens,
                 int32_t limit) const;
  // For a sequence whose prompt has this many tokens. A state must be available beside the match's.
  PageTable take(PrefixMatch match, int32_t prompt_tokens);

  // Adds private pages until the table has room for `tokens`. Changes nothing when too few are available.
  [[nodiscard]] bool grow(PageTable& table, int32_t tokens);
  // Adds window pages for as many of `tokens` as it can, and returns how many that is.
  int32_t grow_window(PageTable& table, int32_t tokens);
  // Where a step that starts at `position` should end for the sake of a snapshot, or INT32_MAX.
  int32_t next_stop(const PageTable& table, int32_t position) const;

  // Notes that a step takes the sequence to `position`, drafts aside; `tokens` are the known ones before it.
  // Shares the pages that those fill, of which one that the tree already has takes the place of the table's
  // own. Lets go of what has left the window, and at a border sets the state aside as a snapshot.
  void advance(PageTable& table, std::string_view space, std::span<const int32_t> tokens, int32_t position);
  // Likewise once the last `drafts` of `tokens` have been accepted from that step.
  void accept(PageTable& table, std::string_view space, std::span<const int32_t> tokens, int32_t drafts);
  // Shares what is left to share, and empties the table. That stays cached until its room is needed.
  void release(PageTable& table, std::string_view space, std::span<const int32_t> tokens);
  void evict_idle_pages();

  // Throws unless `tables`, which are all that exist, account for all memory exactly. Visits every page.
  void check(std::span<const PageTable* const> tables) const;

 private:
  void cut_to_usable(PrefixMatch& match) const;
  void evict_page();
  void publish(PageTable& table, std::string_view space, std::span<const int32_t> tokens);
  void slide_window(PageTable& table, int32_t position);
  void set_state_aside(PageTable& table, int32_t position);
  void attach_snapshot(PageTable& table);

  CacheLayout layout_;
  std::vector<int32_t> free_pages_;  // a stack, so that memory already touched is used again first
  PrefixTree tree_;
  SidePool windows_;
  SidePool states_;
  // By state, for a snapshot: how many of its tentative tokens come before its border.
  std::vector<int32_t> snapshot_kept_;
};

}  // namespace katydid
