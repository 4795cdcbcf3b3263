#include "bench/gpu/gemm_case.h"

#include <algorithm>
#include <set>

#include "backends/cuda/code_packing.h"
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
  const std::set<std::string> known = {"gemm_bf16",
                                       "gemm_heads",
                                       "gemm_fp8_block",
                                       "grouped_bf16_contiguous",
                                       "grouped_bf16_masked",
                                       "grouped_fp8_masked",
                                       "grouped_fp8_contiguous",
                                       "gemm_int4",
                                       "gemm_int8",
                                       "grouped_int4_contiguous",
                                       "gemm_mxfp4",
                                       "grouped_mxfp4_contiguous"};
  if (!known.contains(op)) return std::nullopt;
  const auto size = [&](const std::string& name) { return size_in(baseline, row, name); };
  const auto has = [&](const std::string& name) { return baseline.sizes(row, "shape").contains(name); };
  const bool float8 = op.find("fp8") != std::string::npos;
  CodeForm codes;
  if (op.find("_int") != std::string::npos) {
    codes = {op.find("int4") != std::string::npos ? CodeType::kInt4 : CodeType::kInt8,
             has("group") ? size("group") : 128};
    if (codes.group % block_of(codes.type) != 0) baseline.refuse(row, "the group must be a multiple of 32");
  }
  return GemmCase{.float8 = float8,
                  .float4 = op.find("mxfp4") != std::string::npos,
                  .codes = codes,
                  .gated = has("gated"),
                  .float8_out = op == "gemm_heads" ? has("fp8_out") : float8 && has("gated"),
                  .heads = op == "gemm_heads" ? size("heads") : 0,
                  .groups = op.starts_with("grouped") ? size("groups") : 0,
                  .group_stride = round_up(op.ends_with("masked") ? std::max(size("m"), 128) : size("m"),
                                           kGroupAlignment),
                  .tokens = size("m"),
                  .rows = size("n"),
                  .columns = size("k")};
}

cuda::Gemm outline(const GemmCase& shape) {
  const DType type = shape.float8 ? DType::kFloat8 : DType::kBFloat16;
  const int32_t tokens = shape.groups > 0 ? shape.groups * shape.group_stride : shape.tokens;
  const int32_t outputs = shape.gated ? shape.rows / 2 : shape.rows;
  const int32_t heads = std::max(shape.heads, 1);
  cuda::Gemm gemm{
      .input = {nullptr, type, tokens, heads * shape.columns},
      .weights = {.type = type,
                  .pieces = cuda::piece_format({.parts = {{.columns = shape.columns, .float4 = shape.float4}},
                                                .round_to = shape.codes}),
                  .gated = shape.gated,
                  .matrices = heads,
                  .rows = outputs,
                  .equal_scale_rows = kScaleBlock},
      .activation = shape.gated ? Activation::kSilu : Activation::kNone,
      .out = {nullptr, shape.float8_out ? DType::kFloat8 : DType::kBFloat16, tokens, heads * outputs},
      .input_stride = shape.heads > 0 ? shape.columns : 0};
  gemm.weights.slabs = divide_up(shape.columns, gemm.weights.slab_columns());
  static constexpr RowGroup kNoGroup;
  if (shape.groups > 0) gemm.grouping = {&kNoGroup, shape.groups, shape.groups * shape.tokens};
  return gemm;
}

}  // namespace katydid::bench
