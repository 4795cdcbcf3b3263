#include "bench/baseline.h"

#include <utility>

#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::bench {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::Pair;

Baseline baseline_of(std::string_view text) {
  return Baseline(testing::TemporaryFolder().write("times.csv", text));
}

// Reads every row as the kernel benchmark does.
void read_all(std::string_view text) {
  const Baseline baseline = baseline_of(text);
  for (const Baseline::Row& row : baseline.rows("")) {
    baseline.sizes(row, "shape");
    baseline.number(row, "us");
  }
}

TEST(Baseline, ReadsAFileHoweverItWasSaved) {
  for (const char* text : {
           "op,shape,us\ngemm,m=1 n=64,16.5\n",
           "\xEF\xBB\xBFop,shape,us\r\ngemm,m=1 n=64,16.5",
           "op,shape,us\rgemm,m=1 n=64,16.5\r",
           "op;shape;us\ngemm;m=1 n=64;16.5\n",
           "op\tshape\tus\ngemm\tm=1 n=64\t16.5\n",
           "\nOp, Shape, US\n,,\n gemm , m=1  n=64 , 1.65e1,,\n\n",
           "us,note,op,shape\n\"16.5\",\"two,\nlines\", \"gemm\",m=1 n=64\n",
           "note,op,shape,us,absent\n5\" long,gemm,m=1 n=64,16.5\n",
       }) {
    SCOPED_TRACE(text);
    const Baseline baseline = baseline_of(text);
    const std::vector<Baseline::Row> rows = baseline.rows("");
    ASSERT_EQ(rows.size(), 1U);
    EXPECT_EQ(baseline.text(rows[0], "op"), "gemm");
    EXPECT_THAT(baseline.sizes(rows[0], "shape"), ElementsAre(Pair("m", 1), Pair("n", 64)));
    EXPECT_EQ(baseline.number(rows[0], "us"), 16.5);
  }
}

TEST(Baseline, NamesWhatIsWrong) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "times.csv has no rows"},
      {"shape,time\nm=1,2", "times.csv has no column 'us'"},
      {"shape,us,us\nm=1,2,3", "two columns 'us'"},
      {"shape,us\r\n\r\nm=1,2,5", "times.csv, line 3: 3 cells, but the first line"},
      {"shape,us\n\"m=1,2\nm=2,3", "line 2: a quote is never closed"},
      {"shape,us\n\"m=1\nn=2\",2\nm=1", "line 4: us must be a positive number, not ''"},
      {"shape;us\nm=1;2,5", "us must be a positive number, not '2,5'"},
      {"shape,us\nm=1,0", "not '0'"},
      {"shape,us\nm=1,nan", "not 'nan'"},
      {"shape,us\nm=1.5,2", "m must be a positive integer, not '1.5'"},
      {"shape,us\nm=4294967297,2", "m must be a positive integer"},
      {"shape,us\nm=1 gated,2", "shape must hold sizes such as m=16, not 'gated'"},
      {"shape,us\nm=1 m=2,2", "shape gives m twice"},
  };
  for (const auto& [text, message] : cases) {
    const std::string contents = text;
    EXPECT_FAILS_WITH(read_all(contents), message);
  }
}

TEST(Baseline, FiltersByEveryWordAndByWholeNumbers) {
  const Baseline baseline =
      baseline_of("id,op,shape\n7,dense,m=1 n=768\n8,dense,m=16 n=1768\n9,grouped,m=1 n=32");
  const auto ids = [&](std::string_view filter) {
    std::vector<int32_t> found;
    for (const Baseline::Row& row : baseline.rows(filter)) found.push_back(baseline.count(row, "id"));
    return found;
  };
  EXPECT_THAT(ids("m=1"), ElementsAre(7, 9));
  EXPECT_THAT(ids("768"), ElementsAre(7));
  EXPECT_THAT(ids("m=1  group"), ElementsAre(9));
  EXPECT_FAILS_WITH(ids("m=2"), "no row that matches --filter");
}

TEST(Baseline, WritesCellsThatReadBackTheSame) {
  const std::vector<std::string> cells = {"plain", "a,b", "\"quoted\"", "", "two\nlines"};
  EXPECT_EQ(csv_line(cells), "plain,\"a,b\",\"\"\"quoted\"\"\",,\"two\nlines\"");
  EXPECT_EQ(baseline_of("a,b,c,d,e\n" + csv_line(cells)).rows("").at(0).cells, cells);
}

TEST(RatioSummary, GivesEachGroupsGeometricMeanAndWorstRow) {
  RatioSummary summary;
  summary.add("dense", 8);
  summary.add("grouped", 1.25);
  summary.add("dense", 0.5);
  EXPECT_THAT(summary.table(), ContainsRegex("dense +2 +2.000 +0.500\ngrouped +1 +1.250 +1.250\n"));
}

}  // namespace
}  // namespace katydid::bench
