#include "text/stop_matcher.h"

#include <gtest/gtest.h>

#include <random>

namespace katydid {
namespace {

struct StopCase {
  std::string text;
  std::vector<std::string> stops;
  std::string sent;
  std::string matched;
};

// Bit i of `cuts` ends a piece after byte i.
void expect_stream(const StopCase& expected, bool keep_stop, unsigned cuts) {
  StopMatcher matcher(expected.stops, keep_stop);
  std::string sent;
  size_t start = 0;
  for (size_t end = 1; end <= expected.text.size(); ++end) {
    if (end < expected.text.size() && (cuts >> (end - 1) & 1) == 0) continue;
    sent += matcher.push(std::string_view(expected.text).substr(start, end - start));
    start = end;
  }
  sent += matcher.finish();
  ASSERT_EQ(sent, expected.sent + (keep_stop ? expected.matched : "")) << expected.text << " cut by " << cuts;
  ASSERT_EQ(matcher.stopped() ? matcher.matched_stop() : "", expected.matched);
}

TEST(StopMatcher, GivesTheSameTextForEveryCut) {
  const std::vector<StopCase> cases = {
      {"red green blue", {"een blu"}, "red gr", "een blu"},
      {"blue black", {"black!"}, "blue black", ""},
      {"aaabaab", {"aab"}, "a", "aab"},
      {"xabcd", {"abcd", "bc"}, "xa", "bc"},
      {"xabcd", {"bc", "abc"}, "x", "abc"},
      {"a鱻鱼b", {"鱼"}, "a鱻", "鱼"},
      {"stop", {"", "stop"}, "", "stop"},
      {"text", {}, "text", ""},
  };
  for (const StopCase& expected : cases) {
    for (unsigned cuts = 0; cuts < 1U << (expected.text.size() - 1); ++cuts) {
      ASSERT_NO_FATAL_FAILURE(expect_stream(expected, false, cuts));
      ASSERT_NO_FATAL_FAILURE(expect_stream(expected, true, cuts));
    }
  }
}

TEST(StopMatcher, AgreesWithPlainSearch) {
  std::mt19937 random(1);
  const auto word = [&](size_t size) {
    std::string text;
    while (text.size() < size) text += "ab"[random() % 2];
    return text;
  };
  for (int round = 0; round < 2000; ++round) {
    StopCase expected = {word(30), {word(6), word(4)}};
    expected.sent = expected.text;
    for (size_t end = 0; end <= expected.text.size() && expected.matched.empty(); ++end) {
      for (const std::string& stop : expected.stops) {
        if (!expected.matched.empty() || !expected.text.substr(0, end).ends_with(stop)) continue;
        expected.sent.resize(end - stop.size());
        expected.matched = stop;
      }
    }
    ASSERT_NO_FATAL_FAILURE(expect_stream(expected, false, random()));
  }
}

TEST(StopMatcher, HoldsBackOnlyWhatMayBeginAStop) {
  StopMatcher matcher({"black!"});
  EXPECT_EQ(matcher.push("red green bl"), "red green ");
  EXPECT_EQ(matcher.push("ue black"), "blue ");
  EXPECT_EQ(matcher.finish(), "black");
  EXPECT_EQ(StopMatcher({"black!"}, true).push("blue bla"), "blue bla");
}

TEST(StopMatcher, PassesStopsUntilItMayStop) {
  StopMatcher matcher({"END"});
  EXPECT_EQ(matcher.push("END E", false), "END ");
  EXPECT_FALSE(matcher.stopped());
  EXPECT_EQ(matcher.push("ND more"), "");
  EXPECT_TRUE(matcher.stopped());
}

}  // namespace
}  // namespace katydid
