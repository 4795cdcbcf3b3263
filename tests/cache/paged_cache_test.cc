#include "cache/paged_cache.h"

#include <gtest/gtest.h>

#include <numeric>

#include "tests/support/errors.h"

namespace katydid {
namespace {

using Tokens = std::vector<int32_t>;

class PagedCacheTest : public ::testing::Test {
 protected:
  // In steps of a page.
  PageTable compute(const Tokens& tokens, std::string_view space = "") {
    const auto length = static_cast<int32_t>(tokens.size());
    PageTable table = cache_.take(cache_.match(space, tokens), length);
    EXPECT_TRUE(cache_.grow(table, length));
    for (int32_t position = 2 * table.shared; position < length;) {
      position = std::min(position + 2, length);
      EXPECT_EQ(cache_.grow_window(table, position), position);
      cache_.advance(table, space, std::span(tokens).first(position), position);
    }
    return table;
  }

  void visit(const Tokens& tokens, std::string_view space = "") {
    PageTable table = compute(tokens, space);
    cache_.release(table, space, tokens);
  }

  static Tokens counting(int32_t first, int32_t count) {
    Tokens tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return tokens;
  }

  size_t cached_pages(const Tokens& tokens, std::string_view space = "") const {
    return cache_.match(space, tokens).pages.size();
  }

  PagedCache cache_{{.pages = 6, .page_size = 2}};
};

TEST_F(PagedCacheTest, MatchesWholePagesFromTheStart) {
  visit({1, 2, 3, 4, 5});
  EXPECT_EQ(cached_pages({1, 2, 3, 4, 5, 6}), 2);
  EXPECT_EQ(cached_pages({1, 2, 3}), 1);
  EXPECT_EQ(cached_pages({1, 2, 3, 9}), 1);
  EXPECT_EQ(cached_pages({3, 4}), 0);
  EXPECT_EQ(cached_pages({9, 2, 3, 4}), 0);
  cache_.check({});
}

TEST_F(PagedCacheTest, ACursorGoesOnWhereItStoppedUnlessItsPageWasEvicted) {
  const Tokens tokens{1, 2, 3, 4, 5, 6, 7};
  visit(tokens);
  PrefixCursor cursor;
  EXPECT_EQ(cache_.follow(cursor, "", tokens, 2), 2);
  EXPECT_EQ(cache_.follow(cursor, "", tokens, 9), 1);
  EXPECT_EQ(cursor.last_page, cache_.match("", tokens).pages.back());
  visit({8, 8, 8, 8, 8, 8, 8, 8});  // its last page now holds other tokens
  EXPECT_EQ(cache_.follow(cursor, "", tokens, 9), 2);
  EXPECT_EQ(cursor.pages, 2);
}

TEST_F(PagedCacheTest, KeepsNamespacesApart) {
  visit({1, 2, 3, 4}, "a");
  visit({1, 2}, "b");
  EXPECT_EQ(cached_pages({1, 2, 3, 4}, "a"), 2);
  EXPECT_EQ(cached_pages({1, 2, 3, 4}, "b"), 1);
  EXPECT_EQ(cached_pages({1, 2, 3, 4}), 0);
}

TEST_F(PagedCacheTest, EvictsTheLeastRecentlyUsedFromItsEnd) {
  visit({1, 1, 1, 1});
  visit({2, 2, 2, 2});
  visit({1, 1, 1, 1});
  visit({3, 3, 3, 3, 3, 3});
  EXPECT_EQ(cached_pages({1, 1, 1, 1}), 2);
  EXPECT_EQ(cached_pages({2, 2, 2, 2}), 1);
  cache_.check({});
}

TEST_F(PagedCacheTest, NeverEvictsWhatIsHeld) {
  PageTable held = compute({1, 2, 3, 4, 5, 6, 7, 8});
  PageTable other;
  EXPECT_FALSE(cache_.grow(other, 5));
  EXPECT_TRUE(other.pages.empty());
  cache_.evict_idle_pages();
  EXPECT_EQ(cached_pages({1, 2, 3, 4, 5, 6, 7, 8}), 4);
  cache_.release(held, "", {});
  EXPECT_EQ(cache_.match("", Tokens{1, 2, 3, 4}).idle, 2);
  cache_.evict_idle_pages();
  EXPECT_EQ(cached_pages({1, 2}), 0);
  EXPECT_EQ(cache_.available_pages(), 6);
}

TEST_F(PagedCacheTest, KeepsOneCopyOfAPageComputedTwice) {
  PageTable late;
  ASSERT_TRUE(cache_.grow(late, 4));
  const PageTable early = compute({1, 2, 3, 4});
  cache_.advance(late, "", Tokens{1, 2, 3, 4}, 4);
  EXPECT_EQ(late.pages, early.pages);
  EXPECT_EQ(cache_.available_pages(), 4);
  cache_.check(std::vector<const PageTable*>{&early, &late});
}

TEST_F(PagedCacheTest, SharesNothingWhenToldNotTo) {
  cache_ = PagedCache({.pages = 6, .page_size = 2, .share_prefixes = false});
  visit({1, 2, 3, 4});
  EXPECT_EQ(cached_pages({1, 2, 3, 4}), 0);
  EXPECT_EQ(cache_.idle_pages(), 0);
}

TEST_F(PagedCacheTest, ALongPromptHoldsOneWindowAndSparesTheEndsOfOthers) {
  cache_ = PagedCache({.pages = 100, .page_size = 2, .window_pages = 12, .window = 4});
  visit(counting(1000, 20));
  const PageTable table = compute(counting(0, 100));
  EXPECT_EQ(table.window.size() - table.window_start, 2);
  EXPECT_EQ(cached_pages(counting(1000, 20)), 10);
  EXPECT_EQ(cached_pages(counting(0, 93)), 46) << "near where its prompt ends";
  const PrefixMatch middle = cache_.match("", counting(0, 50));
  EXPECT_EQ(middle.branch, 25);
  EXPECT_LT(middle.pages.size(), 25);
  cache_.check(std::vector{&table});
}

TEST_F(PagedCacheTest, SnapshotsOutlastOthersAtBranchesAndEnds) {
  cache_ = PagedCache({.pages = 100, .page_size = 2, .states = 8});
  visit(counting(0, 60));
  Tokens other = counting(0, 60);
  other[21] = -1;
  EXPECT_EQ(cache_.match("", other).branch, 10);
  EXPECT_LT(cached_pages(other), 10);
  visit(other);
  EXPECT_EQ(cached_pages(counting(0, 21)), 10);
  EXPECT_EQ(cached_pages(counting(0, 53)), 26);
  EXPECT_EQ(cached_pages(counting(0, 60)), 30);
  cache_.evict_idle_pages();
  EXPECT_EQ(cache_.available_states(), 8);
  cache_.check({});
}

TEST_F(PagedCacheTest, ASnapshotKeepsOnlyTheDraftsBeforeItsBorder) {
  cache_ = PagedCache({.pages = 8, .page_size = 4, .states = 4});
  PageTable table = cache_.take({}, 1);
  ASSERT_TRUE(cache_.grow(table, 8));
  cache_.advance(table, "", Tokens{1, 2}, 2);
  cache_.accept(table, "", Tokens{1, 2, 3, 4, 5}, 3);
  EXPECT_EQ(table.state.kept, 3);
  const PageTable later = cache_.take(cache_.match("", Tokens{1, 2, 3, 4, 9}), 5);
  EXPECT_EQ(later.state.source, table.state.source);
  EXPECT_EQ(later.state.kept, 2);
  cache_.check(std::vector<const PageTable*>{&table, &later});
}

TEST_F(PagedCacheTest, TheCheckFindsLeaksAndDoubleOwners) {
  const PageTable table = compute({1, 2, 3});
  cache_.check(std::vector<const PageTable*>{&table});
  EXPECT_FAILS_WITH(cache_.check({}), "internal error");
  EXPECT_FAILS_WITH(cache_.check(std::vector<const PageTable*>{&table, &table}), "internal error");
}

}  // namespace
}  // namespace katydid
