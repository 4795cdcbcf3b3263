#include "cache/paged_cache.h"

#include <numeric>
#include <utility>

#include "base/error.h"

namespace katydid {

PagedCache::PagedCache(int32_t pages, int32_t page_size, bool share_prefixes)
    : total_pages_(pages),
      page_size_(page_size),
      share_prefixes_(share_prefixes),
      free_pages_(pages),
      tree_(pages, page_size) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

PrefixMatch PagedCache::match(std::string_view space, std::span<const int32_t> tokens) const {
  PrefixMatch found;
  for (int32_t page = kNoPage; std::ssize(tokens) >= page_size_; tokens = tokens.subspan(page_size_)) {
    page = tree_.find({space, page, tokens.first(page_size_)});
    if (page == kNoPage) break;
    found.pages.push_back(page);
    if (tree_.holders(page) == 0) ++found.idle;
  }
  return found;
}

int32_t PagedCache::follow(PrefixCursor& cursor, std::string_view space, std::span<const int32_t> tokens,
                           int32_t limit) const {
  if (cursor.pages > 0 && tree_.serial(cursor.last_page) != cursor.serial) cursor = {};
  int32_t passed = 0;
  for (; passed < limit && cursor.pages < std::ssize(tokens) / page_size_; ++passed) {
    const int32_t page =
        tree_.find({space, cursor.last_page,
                    tokens.subspan(static_cast<size_t>(cursor.pages) * page_size_, page_size_)});
    if (page == kNoPage) break;
    cursor = {cursor.pages + 1, page, tree_.serial(page)};
  }
  return passed;
}

PageTable PagedCache::take(PrefixMatch match) {
  for (const int32_t page : match.pages) tree_.hold(page);
  const auto shared = static_cast<int32_t>(match.pages.size());
  return {std::move(match.pages), shared};
}

bool PagedCache::grow(PageTable& table, int32_t tokens) {
  int64_t missing = pages_for(tokens) - std::ssize(table.pages);
  if (missing > available_pages()) return false;
  for (; missing > 0; --missing) {
    if (free_pages_.empty()) free_pages_.push_back(tree_.evict());
    table.pages.push_back(free_pages_.back());
    free_pages_.pop_back();
  }
  return true;
}

void PagedCache::publish(PageTable& table, std::string_view space, std::span<const int32_t> tokens) {
  if (!share_prefixes_) return;
  for (; table.shared < std::ssize(tokens) / page_size_; ++table.shared) {
    const PrefixKey key{space, table.shared == 0 ? kNoPage : table.pages[table.shared - 1],
                        tokens.subspan(static_cast<size_t>(table.shared) * page_size_, page_size_)};
    int32_t& page = table.pages[table.shared];
    if (const int32_t twin = tree_.find(key); twin != kNoPage) {
      tree_.hold(twin);
      free_pages_.push_back(std::exchange(page, twin));
    } else {
      tree_.insert(key, page);
    }
  }
}

void PagedCache::release(PageTable& table) {
  for (; !table.pages.empty(); table.pages.pop_back()) {
    if (std::ssize(table.pages) > table.shared) {
      free_pages_.push_back(table.pages.back());
    } else {
      tree_.let_go(table.pages.back());
    }
  }
  table.shared = 0;
}

void PagedCache::evict_idle_pages() {
  while (idle_pages() > 0) free_pages_.push_back(tree_.evict());
}

void PagedCache::check(std::span<const PageTable* const> tables) const {
  tree_.check();
  std::vector<int32_t> owners(total_pages_);
  std::vector<int32_t> holders(total_pages_);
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
  }
  for (int32_t page = 0; page < total_pages_; ++page) {
    KATYDID_CHECK(owners[page] == (tree_.contains(page) ? 0 : 1));
    KATYDID_CHECK(holders[page] == tree_.holders(page));
  }
}

}  // namespace katydid
