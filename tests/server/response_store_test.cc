#include <gtest/gtest.h>

#include "server/responses/store.h"

namespace katydid::server::responses {
namespace {

TEST(ResponseStore, ForgetsTheLeastRecentlyUsedBeyondItsCount) {
  Store store(2, 100);
  store.add({"a", "first", "[]"});
  store.add({"b", "second", "[]"});
  EXPECT_EQ(store.find("a")->response, "first");
  store.add({"c", "third", "[]"});
  EXPECT_TRUE(store.find("a"));
  EXPECT_FALSE(store.find("b"));
  EXPECT_TRUE(store.find("c"));
}

TEST(ResponseStore, KeepsWithinItsBytes) {
  Store store(100, 10);
  store.add({"a", "123", "45"});
  store.add({"b", "123", "45"});
  store.add({"too large", "123456", "78901"});
  EXPECT_FALSE(store.find("too large"));
  EXPECT_TRUE(store.remove("b"));
  EXPECT_FALSE(store.remove("b"));
  store.add({"c", "123", "45"});
  EXPECT_TRUE(store.find("a"));
  store.add({"d", "1", ""});
  EXPECT_FALSE(store.find("c"));
  EXPECT_TRUE(store.find("a"));
}

}  // namespace
}  // namespace katydid::server::responses
