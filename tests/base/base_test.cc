#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "base/dtype.h"
#include "base/file.h"
#include "base/json.h"
#include "base/random.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid {
namespace {

TEST(DType, EverySixteenBitValueSurvivesARoundTrip) {
  for (uint32_t pattern = 0; pattern <= 0xFFFF; ++pattern) {
    const auto bits = static_cast<uint16_t>(pattern);
    if (!std::isnan(widen_float16(bits))) {
      ASSERT_EQ(narrow_to_float16(widen_float16(bits)), bits);
    }
    if (!std::isnan(widen_bfloat16(bits))) {
      ASSERT_EQ(narrow_to_bfloat16(widen_bfloat16(bits)), bits);
    }
  }
}

TEST(DType, NarrowingRoundsTiesToEven) {
  EXPECT_EQ(narrow_to_bfloat16(1.0F + 0x1p-8F), 0x3F80);
  EXPECT_EQ(narrow_to_bfloat16(1.0F + 0x3p-8F), 0x3F82);
  EXPECT_EQ(narrow_to_float16(1.0F + 0x1p-11F), 0x3C00);
  EXPECT_EQ(narrow_to_float16(1.0F + 0x3p-11F), 0x3C02);
  EXPECT_EQ(narrow_to_float16(0x1p-25F), 0);
  EXPECT_EQ(narrow_to_float16(65519.0F), 0x7BFF);
  EXPECT_EQ(narrow_to_float16(65520.0F), 0x7C00);
}

TEST(Random, MatchesSplitMix64) {
  EXPECT_EQ(random_bits(1234567, 0), 6457827717110365317ULL);
  EXPECT_EQ(random_bits(1234567, 1), 3203168211198807973ULL);
}

TEST(File, DropsAByteOrderMarkAndNamesWhatItCannotRead) {
  const testing::TemporaryFolder folder;
  EXPECT_EQ(read_text_file(folder.write("marked", "\xEF\xBB\xBFtext\r\n")), "text\r\n");
  EXPECT_FAILS_WITH(read_text_file(folder.path() / "missing"), "missing");
  EXPECT_FAILS_WITH(read_text_file(folder.write("wide", "\xFF\xFE{")), "UTF-16");
}

TEST(Json, KeepsKeyOrderAndNamesItsSource) {
  EXPECT_EQ(json_text(parse_json(R"({"zeta": 1, "alpha": "[[\"["})", "x")), R"({"zeta":1,"alpha":"[[\"["})");
  EXPECT_FAILS_WITH(parse_json("{", "config.json"), "config.json is not valid JSON");
  EXPECT_FAILS_WITH(parse_json(std::string(200, '['), "the body"), "the body nests deeper");
}

TEST(Json, ReadsEveryKindOfValueAndRepeatedKeysAsPythonDoes) {
  const std::string text = R"([null,true,-1,18446744073709551615,0.5,"a",[],{},{"a":{"b":[[1]]}}])";
  EXPECT_EQ(json_text(parse_json(text, "x")), text);
  EXPECT_EQ(json_text(parse_json(R"({"a": 1, "b": 2, "a": [3]})", "x")), R"({"a":[3],"b":2})");
}

}  // namespace
}  // namespace katydid
