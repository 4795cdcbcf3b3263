#include "text/stop_matcher.h"

#include <gtest/gtest.h>

#include <random>
#include <regex>

#include "tests/support/errors.h"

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

StopMatcher with_pattern(const std::string& source) { return StopMatcher({}, false, {StopPattern(source)}); }

TEST(StopMatcher, APatternAgreesWithASearchOfTheWholeTextAfterEachPiece) {
  std::mt19937 random(2);
  int matches = 0;
  for (const char* source : {"ab+c", "(a|bc){3}", "a.*cc", "^ab", "c c$", R"(\bab\b)", "ab(?=ca)", "(?=abc)",
                             "aa(?!b)", R"((ab|c)\1a)", R"(cb\B)", "ca{2,3}?b|bbb"}) {
    const std::regex oracle(source);
    for (int round = 0; round < 100; ++round) {
      StopMatcher matcher = with_pattern(source);
      std::string text;
      std::string sent;
      std::smatch match;
      bool found = false;
      while (text.size() < 30 && !found) {
        std::string piece(1 + random() % 3, ' ');
        for (char& letter : piece) letter = "abc abc"[random() % 7];
        sent += matcher.push(piece);
        found = std::regex_search(text += piece, match, oracle);
        ASSERT_EQ(matcher.stopped(), found) << source << " in " << text;
      }
      ASSERT_EQ(sent + matcher.finish(), found ? match.prefix().str() : text) << source << " in " << text;
      matches += found ? 1 : 0;
    }
  }
  EXPECT_GT(matches, 300);
}

TEST(StopMatcher, HoldsBackOnlyWhatMayBeginAPatternAndLooksBehindThat) {
  StopMatcher matcher = with_pattern(R"((?<=red )\d+!)");
  EXPECT_EQ(matcher.push("blue 1! red "), "blue 1! red ");
  EXPECT_EQ(matcher.push("12"), "");
  EXPECT_EQ(matcher.push(" red 3"), "12 red ");
  EXPECT_EQ(matcher.push("4! more"), "");
  EXPECT_TRUE(matcher.stopped());
}

TEST(StopMatcher, OfStringsAndPatternsInOnePieceTheFirstWins) {
  for (const auto& [text, winner] : {std::pair{"x 1 END", "[0-9]"}, {"x END 1", "END"}}) {
    StopMatcher matcher({"END"}, false, {StopPattern("[0-9]")});
    EXPECT_EQ(matcher.push(text), "x ");
    EXPECT_EQ(matcher.matched_stop(), winner);
  }
}

TEST(StopMatcher, PassesEmptyMatchesUntilItMayStop) {
  StopMatcher matcher = with_pattern("(?<=[.])");
  EXPECT_EQ(matcher.push("One. Two.", false), "One. Two.");
  EXPECT_EQ(matcher.push(" Three. Four"), " Three.");
}

TEST(StopMatcher, APatternMayHoldALongTextButNotWorkWithoutBound) {
  const auto push_many = [](StopMatcher& matcher, int count) {
    for (int index = 0; index < count; ++index) matcher.push("word");
  };
  StopMatcher block = with_pattern(R"(<a>[\s\S]*</a>)");
  block.push("<a>");
  push_many(block, 1000);
  EXPECT_EQ(block.push("</a>"), "");
  EXPECT_TRUE(block.stopped());
  for (const char* source : {R"((\w+)+[!?])", R"(\w*\w*\w*[!?])", R"(\w{60000})"}) {
    StopMatcher matcher = with_pattern(source);
    EXPECT_FAILS_WITH(push_many(matcher, 10'000), "is too costly");
  }
}

}  // namespace
}  // namespace katydid
