#include <set>

#include "base/file.h"
#include "bench/dsa/commands.h"
#include "bench/dsa/report.h"
#include "tests/support/errors.h"
#include "tests/support/files.h"

namespace katydid::bench {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

const std::string kColumns = "model,kv_cache_dtype,gemm_type,num_heads,batch_size,step,latency\n";

// The chart that `bench dsa-decode --times` draws of two tables.
std::string redraw(const std::string& baseline, const std::string& times) {
  const testing::TemporaryFolder folder;
  const std::filesystem::path chart = folder.path() / "chart.svg";
  benchmark_dsa_decode({.baseline = folder.write("a&b.csv", baseline),
                        .chart = chart,
                        .times = folder.write("ours.csv", times)});
  return read_text_file(chart);
}

TEST(DsaGrid, HasThePublishedTablesCounts) {
  const std::vector<DsaCase> grid = decode_grid();
  std::set<std::string> names;
  for (const DsaCase& each : grid) names.insert(each.name());
  EXPECT_EQ(grid.size(), 4752);
  EXPECT_EQ(names.size(), 4752);
  const std::map<std::string, size_t> counts = {{"GLM-5", 2112},     {"heads=128", 528}, {"batch=1", 504},
                                                {"batch=1024", 288}, {"step=4096", 252}, {"step=16384", 180}};
  for (const auto& [filter, count] : counts)
    EXPECT_EQ(choose_cases(grid, filter, {}).size(), count) << filter;
  EXPECT_FAILS_WITH(choose_cases(grid, "step=2", {}), "no row matches --filter");
}

TEST(DsaGrid, IsSampledEvenlyAndInOrder) {
  const std::vector<size_t> chosen = choose_cases(decode_grid(), "", 200);
  ASSERT_EQ(chosen.size(), 200);
  EXPECT_EQ(std::ranges::adjacent_find(chosen, std::greater_equal()), chosen.end());
  EXPECT_NEAR(static_cast<double>(chosen[100]), 4752 / 2.0, 500);
  EXPECT_EQ(choose_cases(decode_grid(), "batch=1024", 1000).size(), 288);
}

TEST(DsaGrid, ReadsBackAsItWasWritten) {
  const std::vector<DsaCase> grid = decode_grid();
  std::string text = csv_line(decode_header());
  for (const DsaCase& each : grid) text += "\n" + csv_line(decode_cells(each, "GPU", 0.0125));
  EXPECT_THAT(text,
              HasSubstr(",zai-org/GLM-5,GlmMoeDsaForCausalLM,float16,fp8,float16,8,2,1,1,64,0.01250\n"));
  const Baseline table(testing::TemporaryFolder().write("times.csv", text));
  const std::vector<Baseline::Row> rows = table.rows("");
  ASSERT_EQ(rows.size(), grid.size());
  for (size_t index = 0; index < rows.size(); ++index)
    ASSERT_EQ(read_dsa_case(table, rows[index]).name(), grid[index].name());
}

TEST(DsaSummary, GivesGeometricMeansByGroupAndTheWorstRowsFirst) {
  const DsaLayer layer = decode_grid().front().layer;
  EXPECT_THAT(
      dsa_summary({{{layer, 8, 1024}, 8, 1}, {{layer, 256, 2048}, 2, 1}, {{layer, 512, 4096}, 1, 2}}),
      AllOf(ContainsRegex("all +3 +2.000 +0.500"), ContainsRegex("step >= 2048 +2 +1.000 +0.500"),
            ContainsRegex("batch up to 256 +2 +4.000 +2.000"), ContainsRegex("batch 1 to 8 +1 +8.000"),
            ContainsRegex("128 heads +3 +2.000"), ContainsRegex("rows:\n[^\n]*batch=512 step=4096")));
}

TEST(DsaChart, ComparesTheCasesThatTwoTablesShareHoweverTheyNameThem) {
  const std::string chart =
      redraw(kColumns + "zai-org/GLM-5-FP8,bfloat16,fp8_block,8,1,1,0.08\n" +
                 "GLM-5,fp8,bfloat16,8,1,202751,0.2\nGLM-5,fp8,bfloat16,8,4,1,9\n",
             kColumns + "GLM-5,fp8,float16,8,1,202751,0.1\nGLM-5,float16,fp8_block,8,1,1,0.01");
  EXPECT_THAT(chart, AllOf(HasSubstr("4.00× as fast"), HasSubstr("over 2 cases"), HasSubstr(">8.0×<"),
                           HasSubstr(">2.0×<"), HasSubstr(">256K<"), HasSubstr("a&amp;b.csv")));
}

TEST(DsaTable, RefusesRowsThatItCannotRun) {
  const std::string good = kColumns + "GLM-5,fp8,bfloat16,8,1,1,0.1\n";
  const std::map<std::string, std::string> messages = {
      {"Llama,fp8,bfloat16,8,1,1,0.1", "line 3: model must be DeepSeek-V3.2 or GLM-5"},
      {"GLM-5,int8,bfloat16,8,1,1,0.1", "kv_cache_dtype must be"},
      {"GLM-5,fp8,fp8,8,1,1,0.1", "gemm_type must be bfloat16, float16 or fp8_block"},
      {"GLM-5,fp8,bfloat16,128,1,1,0.1", "num_heads must be at most 64"},
      {"GLM-5,fp8,bfloat16,8,1,202752,0.1", "beyond the model's 202752"},
      {"GLM-5,fp8,bfloat16,8,8192,200000,0.1", "no GPU has room"},
      {"GLM-5,fp8,bfloat16,8,2,1,", "latency must be a positive number"},
      {"GLM-5,fp8,float16,8,1,1,0.2", "repeats the case of line 2"}};
  for (const auto& message : messages) EXPECT_FAILS_WITH(redraw(good + message.first, good), message.second);
  EXPECT_FAILS_WITH(redraw(good, kColumns + "GLM-5,fp8,bfloat16,8,2,1,0.1"), "no case in common");
  EXPECT_FAILS_WITH(benchmark_dsa_decode({.chart = "chart.svg"}), "--chart needs --baseline");
}

}  // namespace
}  // namespace katydid::bench
