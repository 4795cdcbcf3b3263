#include "bench/gpu/gemm_case.h"

#include <algorithm>
#include <set>

#include "base/arithmetic.h"
#include "ops/expert_ops.h"

namespace katydid::bench {

int32_t size_in(const Baseline& baseline, const Baseline::Row& row, const std::string& name) {
  const std::map<std::string, int32_t> sizes = baseline.sizes(row, "shape");
  if (!sizes.contains(name)) baseline.refuse(row, "the shape lacks " + name);
  return sizes.at(name);
}

std::optional<GemmCase> read_case(const Baseline& baseline, const Baseline::Row& row) {
  const std::string& op = baseline.text(row, "op");
  const std::set<std::string> known = {"gemm_bf16",           "gemm_fp8_block",     "grouped_bf16_contiguous",
                                       "grouped_bf16_masked", "grouped_fp8_masked", "grouped_fp8_contiguous"};
  if (!known.contains(op)) return std::nullopt;
  const auto size = [&](const std::string& name) { return size_in(baseline, row, name); };
  return GemmCase{.float8 = op.find("fp8") != std::string::npos,
                  .gated = baseline.sizes(row, "shape").contains("gated"),
                  .groups = op.starts_with("grouped") ? size("groups") : 0,
                  .group_stride = round_up(op.ends_with("masked") ? std::max(size("m"), 128) : size("m"),
                                           kGroupAlignment),
                  .tokens = size("m"),
                  .rows = size("n"),
                  .columns = size("k")};
}

}  // namespace katydid::bench
