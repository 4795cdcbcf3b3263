#include "engine/routing.h"

#include <gtest/gtest.h>

#include "tests/engine/tiny_engine.h"

namespace katydid::testing {
namespace {

int32_t best_of(const std::vector<Destination>& destinations) {
  return order_of_preference(destinations).front();
}

TEST(RoutingTest, APrefixIsWorthSomeImbalanceButNotAWait) {
  EXPECT_EQ(best_of({{.sequences = 1}, {.cached_tokens = 2000, .sequences = 8}}), 1);
  EXPECT_EQ(best_of({{.sequences = 1}, {.cached_tokens = 200, .sequences = 8}}), 0);
  EXPECT_EQ(best_of({{}, {.cached_tokens = 2000, .sequences = 1, .prompt_tokens = 9000}}), 0);
  EXPECT_EQ(best_of({{.sequences = 3}, {.cached_tokens = 2000, .sequences = 4, .full = true}}), 0);
  EXPECT_EQ(best_of({{.kept_tokens = 9}, {.kept_tokens = 5}}), 1);
}

TEST(RoutingTest, AGuessForgetsAsItsCacheWould) {
  PrefixGuess guess(/*cache_tokens=*/256, /*page_size=*/16);
  const auto keys = [&](uint64_t theme, int32_t tokens, std::string_view space = "") {
    return guess.keys_of(space, seeded_request(theme, tokens, 1).prompt);
  };
  guess.note(keys(1, 100));
  EXPECT_EQ(guess.cached_tokens(keys(1, 200)), 96);
  EXPECT_EQ(guess.cached_tokens(keys(1, 200, "salt")), 0);
  EXPECT_EQ(guess.cached_tokens(keys(2, 200)), 0);

  // A prompt that comes again takes no more room.
  for (int32_t turn = 0; turn < 10; ++turn) guess.note(keys(2, 100));
  EXPECT_GT(guess.cached_tokens(keys(1, 200)), 0);
  guess.note(keys(3, 256));
  EXPECT_EQ(guess.cached_tokens(keys(1, 200)), 0);
  guess.clear();
  EXPECT_EQ(guess.cached_tokens(keys(3, 256)), 0);
}

}  // namespace
}  // namespace katydid::testing
