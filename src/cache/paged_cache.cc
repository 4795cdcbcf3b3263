#include "cache/paged_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"

namespace katydid {
namespace {

constexpr int32_t kNone = SidePool::kNone;
// A chat template may write the end of a prompt differently in the next turn, as when it opens reasoning.
constexpr int32_t kUnsettledTokens = 8;

}  // namespace

PagedCache::PagedCache(const CacheLayout& layout)
    : layout_(layout),
      free_pages_(layout.pages),
      tree_(layout.pages, layout.page_size),
      windows_(layout.window_pages, layout.pages),
      states_(layout.states, layout.pages),
      snapshot_kept_(layout.states) {
  KATYDID_CHECK(layout.states != 1);
  KATYDID_CHECK(layout.window_pages == 0 ||
                layout.window_pages >= std::min(layout.pages, layout.pages_in_window()));
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

// Whoever holds a page holds those before it, so these come first.
int32_t PagedCache::pages_in_common(const PageTable& table) const {
  const std::span<const int32_t> shared = std::span(table.pages).first(table.shared);
  const auto end =
      std::ranges::partition_point(shared, [&](int32_t page) { return tree_.holders(page) > 1; });
  return static_cast<int32_t>(end - shared.begin());
}

PrefixMatch PagedCache::match(std::string_view space, std::span<const int32_t> tokens) const {
  const int32_t page_size = layout_.page_size;
  PrefixMatch found;
  for (int32_t page = kNoPage; std::ssize(tokens) >= page_size; tokens = tokens.subspan(page_size)) {
    page = tree_.find({space, page, tokens.first(page_size)});
    if (page == kNoPage) break;
    found.pages.push_back(page);
  }
  found.branch = static_cast<int32_t>(found.pages.size());
  cut_to_usable(found);

  const auto end = static_cast<int32_t>(found.pages.size());
  for (const int32_t page : found.pages) {
    found.idle += tree_.holders(page) == 0 ? 1 : 0;
    found.held_once += tree_.holders(page) == 1 ? 1 : 0;
  }
  for (int32_t index = layout_.first_visible(end * page_size); windows_.size() > 0 && index < end; ++index) {
    found.idle_window_pages += windows_.held(windows_.at(found.pages[index])) ? 0 : 1;
  }
  if (states_.size() > 0 && end > 0 && !states_.held(states_.at(found.pages.back()))) found.idle_states = 1;
  return found;
}

void PagedCache::cut_to_usable(PrefixMatch& match) const {
  int32_t usable = 0;
  int32_t unbroken_from = 0;
  for (int32_t border = 1; border <= match.branch; ++border) {
    const int32_t page = match.pages[border - 1];
    if (windows_.size() > 0 && windows_.at(page) == kNone) unbroken_from = border;
    const bool has_state = states_.size() == 0 || states_.at(page) != kNone;
    if (has_state && unbroken_from <= layout_.first_visible(border * layout_.page_size)) usable = border;
  }
  match.pages.resize(usable);
}

int32_t PagedCache::follow(PrefixCursor& cursor, std::string_view space, std::span<const int32_t> tokens,
                           int32_t limit) const {
  const int32_t page_size = layout_.page_size;
  if (cursor.pages > 0 && tree_.serial(cursor.last_page) != cursor.serial) cursor = {};
  int32_t passed = 0;
  for (; passed < limit && cursor.pages < std::ssize(tokens) / page_size; ++passed) {
    const int32_t page = tree_.find(
        {space, cursor.last_page, tokens.subspan(static_cast<size_t>(cursor.pages) * page_size, page_size)});
    if (page == kNoPage) break;
    cursor = {cursor.pages + 1, page, tree_.serial(page)};
  }
  return passed;
}

PageTable PagedCache::take(PrefixMatch match, int32_t prompt_tokens) {
  const auto start = static_cast<int32_t>(match.pages.size());
  PageTable table{.pages = std::move(match.pages), .shared = start};
  for (const int32_t page : table.pages) tree_.hold(page);
  if (layout_.share_prefixes) {
    table.landmarks = {start, match.branch,
                       std::max(prompt_tokens - kUnsettledTokens, 0) / layout_.page_size};
  }
  if (windows_.size() > 0) {
    table.window_start = layout_.first_visible(start * layout_.page_size);
    table.window.assign(table.window_start, kNoPage);
    for (int32_t index = table.window_start; index < start; ++index) {
      windows_.hold(table.window.emplace_back(windows_.at(table.pages[index])));
    }
  }
  if (states_.size() > 0) {
    StateUse& state = table.state;
    if (start > 0) {
      state.source = states_.at(table.pages.back());
      state.kept = snapshot_kept_[state.source];
      states_.hold(state.source);
    }
    state.target = states_.take();
    if (start == 0) state.source = state.target;
  }
  return table;
}

void PagedCache::evict_page() {
  const int32_t page = free_pages_.emplace_back(tree_.evict());
  windows_.drop(page);
  states_.drop(page);
}

bool PagedCache::grow(PageTable& table, int32_t tokens) {
  int64_t missing = pages_for(tokens) - std::ssize(table.pages);
  if (missing > available_pages()) return false;
  for (; missing > 0; --missing) {
    if (free_pages_.empty()) evict_page();
    table.pages.push_back(free_pages_.back());
    free_pages_.pop_back();
  }
  return true;
}

int32_t PagedCache::grow_window(PageTable& table, int32_t tokens) {
  if (windows_.size() == 0) return tokens;
  while (std::ssize(table.window) < pages_for(tokens) && windows_.available() > 0) {
    table.window.push_back(windows_.take());
  }
  return std::min(tokens, static_cast<int32_t>(table.window.size()) * layout_.page_size);
}

int32_t PagedCache::next_stop(const PageTable& table, int32_t position) const {
  int32_t stop = INT32_MAX;
  if (states_.size() == 0) return stop;
  for (const int32_t border : table.landmarks.all()) {
    if (border * layout_.page_size > position) stop = std::min(stop, border * layout_.page_size);
  }
  return stop;
}

void PagedCache::advance(PageTable& table, std::string_view space, std::span<const int32_t> tokens,
                         int32_t position) {
  publish(table, space, tokens);
  slide_window(table, position);
  if (states_.size() == 0) return;
  attach_snapshot(table);
  StateUse& state = table.state;
  if (state.source != state.target) states_.let_go(std::exchange(state.source, state.target));
  state.kept = state.waiting_border = 0;
  set_state_aside(table, position);
}

void PagedCache::accept(PageTable& table, std::string_view space, std::span<const int32_t> tokens,
                        int32_t drafts) {
  const auto position = static_cast<int32_t>(tokens.size());
  publish(table, space, tokens);
  slide_window(table, position);
  if (states_.size() == 0) return;
  table.state.kept = drafts;
  set_state_aside(table, position);
}

void PagedCache::publish(PageTable& table, std::string_view space, std::span<const int32_t> tokens) {
  if (!layout_.share_prefixes) return;
  const int32_t page_size = layout_.page_size;
  for (; table.shared < std::ssize(tokens) / page_size; ++table.shared) {
    const PrefixKey key{space, table.shared == 0 ? kNoPage : table.pages[table.shared - 1],
                        tokens.subspan(static_cast<size_t>(table.shared) * page_size, page_size)};
    int32_t& page = table.pages[table.shared];
    if (const int32_t twin = tree_.find(key); twin != kNoPage) {
      tree_.hold(twin);
      free_pages_.push_back(std::exchange(page, twin));
    } else {
      tree_.insert(key, page);
    }
    if (windows_.size() > 0 && table.shared >= table.window_start)
      windows_.attach(table.window[table.shared], page);
  }
}

// Pages from the middle of a long prompt would otherwise push out those that end conversations.
void PagedCache::slide_window(PageTable& table, int32_t position) {
  if (windows_.size() == 0) return;
  for (int32_t& index = table.window_start; index < layout_.first_visible(position); ++index) {
    const int32_t piece = std::exchange(table.window[index], kNoPage);
    const bool wanted = std::ranges::any_of(table.landmarks.all(), [&](int32_t border) {
      return index < border && index >= layout_.first_visible(border * layout_.page_size);
    });
    windows_.let_go(piece);
    if (!wanted && windows_.attached(piece)) windows_.demote(table.pages[index]);
  }
}

// The state can stand for any position among its tentative tokens, so a border need only be among those kept.
void PagedCache::set_state_aside(PageTable& table, int32_t position) {
  StateUse& state = table.state;
  const int32_t beyond = position % layout_.page_size;
  const int32_t border = position / layout_.page_size;
  if (!layout_.share_prefixes || state.source != state.target || beyond > state.kept) return;
  if (states_.available() == 0 || (border <= table.shared && states_.at(table.pages[border - 1]) != kNone))
    return;
  snapshot_kept_[state.source] = state.kept - beyond;
  state.waiting_border = border;
  state.target = states_.take();
  attach_snapshot(table);
}

// A reply may end anywhere, so it leaves a snapshot at every border, each of which outdates the last.
void PagedCache::attach_snapshot(PageTable& table) {
  StateUse& state = table.state;
  if (state.waiting_border == 0 || state.waiting_border > table.shared) return;
  const int32_t border = std::exchange(state.waiting_border, 0);
  if (!states_.attach(state.source, table.pages[border - 1])) return;
  const int32_t last = std::exchange(state.last_border, border);
  if (last > 0 && !table.landmarks.has(last)) states_.demote(table.pages[last - 1]);
}

void PagedCache::release(PageTable& table, std::string_view space, std::span<const int32_t> tokens) {
  publish(table, space, tokens);
  for (const int32_t piece : std::span(table.window).subspan(table.window_start)) windows_.let_go(piece);
  if (states_.size() > 0) {
    attach_snapshot(table);
    if (table.state.source != table.state.target) states_.let_go(table.state.source);
    states_.let_go(table.state.target);
  }
  for (; !table.pages.empty(); table.pages.pop_back()) {
    if (std::ssize(table.pages) > table.shared) {
      free_pages_.push_back(table.pages.back());
    } else {
      tree_.let_go(table.pages.back());
    }
  }
  table = {};
}

void PagedCache::evict_idle_pages() {
  while (idle_pages() > 0) evict_page();
}

void PagedCache::check(std::span<const PageTable* const> tables) const {
  tree_.check();
  std::vector<int32_t> owners(layout_.pages);
  std::vector<int32_t> holders(layout_.pages);
  std::vector<int32_t> window_holders(windows_.size());
  std::vector<int32_t> state_holders(states_.size());
  for (const int32_t page : free_pages_) ++owners[page];
  for (const PageTable* table : tables) {
    for (int32_t index = 0; index < std::ssize(table->pages); ++index) {
      const int32_t page = table->pages[index];
      if (index >= table->shared) {
        ++owners[page];
        continue;
      }
      ++holders[page];
      KATYDID_CHECK(tree_.parent(page) == (index == 0 ? kNoPage : table->pages[index - 1]));
    }
    for (const int32_t piece : std::span(table->window).subspan(table->window_start)) ++window_holders[piece];
    if (states_.size() == 0) continue;
    KATYDID_CHECK(!states_.attached(table->state.target));
    ++state_holders[table->state.target];
    if (table->state.source != table->state.target) ++state_holders[table->state.source];
  }
  for (int32_t page = 0; page < layout_.pages; ++page) {
    KATYDID_CHECK(owners[page] == (tree_.contains(page) ? 0 : 1));
    KATYDID_CHECK(holders[page] == tree_.holders(page));
    KATYDID_CHECK(tree_.contains(page) || (windows_.at(page) == kNone && states_.at(page) == kNone));
  }
  windows_.check(window_holders);
  states_.check(state_holders);
}

}  // namespace katydid
