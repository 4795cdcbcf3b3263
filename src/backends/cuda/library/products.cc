// Quantisation, GEMMs and the mixture of experts.

#include <algorithm>

#include "backends/cuda/library/product_lists.h"
#include "backends/cuda/library/visit.h"
#include "backends/cuda/mixture.h"
#include "base/error.h"

namespace katydid::cuda::library {
namespace {

// A matrix, or equal matrices one after another.
Tensor tensor_of(const Argument& values) {
  values.expect_dense();
  const int64_t rows = int64_t{values.size(-2)} * (values.rank == 3 ? values.size(0) : 1);
  values.expect(rows < 1 << 24 && rows * divide_up(int64_t{values.size(-1)}, kScaleBlock) < 1 << 30,
                "have fewer than 2^24 rows and 2^37 elements");
  const DType wide = values.type == Element::kFloat32 ? DType::kFloat32 : DType::kBFloat16;
  return {values.data, values.type == Element::kFloat8 ? DType::kFloat8 : wide, static_cast<int32_t>(rows),
          values.size(-1)};
}

void expect_matrices(const Argument& tensor, const Argument& like, int64_t rows, int64_t columns) {
  if (like.rank == 3) return tensor.expect_shape({like.size(0), rows, columns});
  tensor.expect_shape({rows, columns});
}

// Returns whether it is FP8.
bool check_form(const Operand& operand) {
  if (operand.scales.given) {
    operand.values.expect_type({Element::kFloat8});
    operand.scales.expect_type({Element::kFloat32});
  } else {
    operand.values.expect(operand.values.type == Element::kBFloat16,
                          "be a bfloat16 tensor, or a pair of float8_e4m3fn values and their scales");
  }
  return operand.scales.given;
}

portable::ScaleGrid token_scales(const Operand& operand) {
  const Argument& scales = operand.scales;
  expect_matrices(scales, operand.values, operand.values.size(-2), operand.values.size(-1) / kScaleBlock);
  return {scales.as<float>(), scales.size(-2), scales.rank == 3 ? scales.stride(0) : 0, scales.stride(-2),
          scales.stride(-1)};
}

// Where the copy engine can read them as they lie.
std::optional<SeparateScales> in_place(const portable::ScaleGrid& scales, const Tensor& input) {
  const int64_t slab_stride = input.columns > kScaleBlock ? scales.block_stride : 0;
  const int64_t skip = input.rows > scales.group_rows ? scales.group_stride - scales.group_rows : 0;
  const bool fits = (scales.row_stride == 1 || scales.group_rows == 1) && slab_stride % 4 == 0 &&
                    skip % 4 == 0 && reinterpret_cast<uintptr_t>(scales.values) % 16 == 0 &&
                    std::abs(skip) < 1 << 30 &&
                    std::abs(slab_stride) * (input.columns / kScaleBlock) < 1 << 30;
  if (!fits) return std::nullopt;
  return SeparateScales{scales.values, static_cast<int32_t>(slab_stride), static_cast<int32_t>(skip)};
}

// Their rank has been checked.
PackedMatrices matrices_of(const Operand& weights, bool gated = false) {
  const Argument& values = weights.values;
  const bool float8 = check_form(weights);
  values.expect_dense();
  values.expect(values.elements() > 0, "not be empty");
  PackedMatrices matrices{.data = values.data,
                          .type = float8 ? DType::kFloat8 : DType::kBFloat16,
                          .gated = gated,
                          .row_major = true,
                          .matrices = values.rank == 3 ? values.size(0) : 1,
                          .rows = values.size(-2) / (gated ? 2 : 1),
                          .equal_scale_rows = kScaleBlock,
                          .block_scales = weights.scales.as<float>()};
  values.expect(matrices.matrices <= kMaxExperts, "have at most 1,024 experts");
  if (gated) matrices.matrices *= 2;
  if (values.size(-1) % matrices.slab_columns() != 0)
    values.refuse(formatted("have a multiple of {} columns", matrices.slab_columns()));
  matrices.slabs = values.size(-1) / matrices.slab_columns();
  values.expect(int64_t{matrices.slabs} * matrices.rows < 1 << 30, "have matrices of under 128 GiB");
  if (float8) {
    expect_matrices(weights.scales, values, divide_up(values.size(-2), kScaleBlock), matrices.slabs);
    weights.scales.expect_contiguous();
  }
  return matrices;
}

Gemm checked_gemm(const Product& op) {
  const Argument& input = op.input.values;
  const Argument& weights = op.weights.values;
  const bool masked = op.masked_m.given;
  if (masked || op.m_indices.given) {
    weights.expect_shape({kAny, kAny, kAny});
  } else {
    weights.expect_shape({kAny, kAny});
  }
  Gemm gemm{.weights = matrices_of(op.weights)};
  check_form(op.input);
  input.expect_type({weights.type});
  if (masked) {
    input.expect_shape({weights.size(0), kAny, weights.size(-1)});
    input.expect(input.size(1) % kGroupAlignment == 0, "have a multiple of 16 rows in each group");
    op.masked_m.expect_numbers(weights.size(0));
    const int64_t expected = op.expected_m.value_or(std::max(1, input.size(1)));
    if (expected < 1) reject("expected_m", "`expected_m` must be positive; it is {}", expected);
    gemm.rarity = static_cast<int32_t>(std::max<int64_t>(1, input.size(1) / expected));
    gemm.mostly_empty = true;
  } else {
    input.expect_shape({kAny, weights.size(-1)});
    if (op.m_indices.given) op.m_indices.expect_numbers(input.size(0));
  }
  op.out.expect_type({Element::kBFloat16, Element::kFloat32});
  expect_matrices(op.out, input, input.size(-2), weights.size(-2));
  gemm.input = tensor_of(input);
  gemm.out = tensor_of(op.out);
  // Many rows take tall tiles, unless they are not expected to be there.
  const int64_t tile_rows = masked ? kGroupAlignment : 128;
  op.out.expect(divide_up(int64_t{input.size(-2)}, tile_rows) * divide_up(weights.size(-2), 64) < kMostTiles,
                "be smaller, which takes several calls");
  return gemm;
}

void describe(PackedWeight& weight, const PackedMatrices& matrices) {
  weight.matrices = matrices;
  weight.gated = matrices.gated;
  weight.rows = matrices.rows * (matrices.gated ? 2 : 1);
  weight.columns = matrices.slabs * matrices.slab_columns();
  weight.experts = matrices.matrices / (matrices.gated ? 2 : 1);
  weight.float8_input = matrices.type == DType::kFloat8;
}

}  // namespace

void quantize(Caller& caller, const Argument& input, const Operand& out, bool power_of_two_scales) {
  input.expect_type({Element::kBFloat16});
  input.expect(input.rank == 2 || input.rank == 3, "have two or three dimensions");
  input.expect(input.size(-1) % kScaleBlock == 0, "have a multiple of 128 columns");
  out.values.expect(out.scales.given, "be a pair of float8_e4m3fn values and their scales");
  check_form(out);
  expect_matrices(out.values, input, input.size(-2), input.size(-1));
  const Tensor source = tensor_of(input);
  const Tensor destination = tensor_of(out.values);
  const portable::ScaleGrid scales = token_scales(out);
  for (int32_t dimension = 0; dimension < out.scales.rank; ++dimension)
    out.scales.expect(out.scales.stride(dimension) != 0 || input.elements() == 0, "not be broadcast");
  if (input.elements() == 0) return;
  const Visit visit(caller);
  portable::run_quantize(visit.device(), source, destination, scales, power_of_two_scales);
  visit.submit();
}

void multiply(Caller& caller, const Product& op) {
  Gemm gemm = checked_gemm(op);
  const bool grouped = op.m_indices.given || op.masked_m.given;
  ProductLists lists{.rows = gemm.input.rows,
                     .experts = gemm.weights.matrices,
                     .m_indices = op.m_indices.as<int32_t>(),
                     .masked_m = op.masked_m.as<int32_t>(),
                     .slabs = gemm.weights.slabs};
  bool arranging = false;
  if (op.input.scales.given) {
    lists.scales = token_scales(op.input);
    const auto scales = in_place(lists.scales, gemm.input);
    arranging = !scales;
    if (scales) gemm.separate_scales = *scales;
  }
  if (lists.rows == 0) return;

  const Visit visit(caller);
  const int32_t scale_stride = gemm.input.scale_stride();
  visit.carve([&](Carver& carver) {
    if (grouped) lists.groups = carver.take<RowGroup>(lists.experts);
    if (arranging) lists.arranged_scales = carver.take<float>(size_t{1} * scale_stride * lists.slabs);
  });
  if (grouped) gemm.grouping = {lists.groups, lists.experts, lists.rows};
  if (arranging) gemm.separate_scales = {lists.arranged_scales, scale_stride};
  if (grouped || arranging) make_lists(visit.device(), lists);
  visit.gemm().run(gemm);
  visit.submit();
}

void mix_experts(Caller& caller, const Mixture& op) {
  op.input.expect_type({Element::kBFloat16});
  op.input.expect_shape({kAny, kAny});
  const int32_t tokens = op.input.size(0);
  const int32_t hidden = op.input.size(1);
  const Argument& gate_up_values = op.gate_up.values;
  gate_up_values.expect_shape({kAny, kAny, hidden});
  gate_up_values.expect(gate_up_values.size(1) % 2 == 0, "have as many rows of up as of gate");
  op.down.values.expect_shape({gate_up_values.size(0), hidden, gate_up_values.size(1) / 2});
  PackedWeight gate_up;
  PackedWeight down;
  describe(gate_up, matrices_of(op.gate_up, /*gated=*/true));
  describe(down, matrices_of(op.down));
  op.down.values.expect_type({gate_up_values.type});

  op.topk_ids.expect_type({Element::kInt32, Element::kInt64});
  op.topk_ids.expect_shape({tokens, kAny});
  const int32_t choices = op.topk_ids.size(1);
  op.topk_ids.expect(choices >= 1 && choices <= kMaxExpertsPerToken, "have from 1 to 32 columns");
  op.topk_ids.expect(op.topk_ids.elements() < 1 << 22, "have fewer than 2^22 entries");
  op.topk_ids.expect_contiguous();
  op.topk_weights.expect_type({Element::kFloat32});
  op.topk_weights.expect_shape({tokens, choices});
  op.topk_weights.expect_contiguous();
  op.out.expect_type({Element::kBFloat16});
  op.out.expect_shape({tokens, hidden});
  MixtureOfExperts mixture{.input = tensor_of(op.input),
                           .router_logits = {.rows = tokens, .columns = gate_up.experts},
                           .routing = {.experts_per_token = choices},
                           .gate_up = &gate_up,
                           .down = &down,
                           .out = tensor_of(op.out)};
  if (tokens == 0) return;

  const Visit visit(caller);
  const size_t scratch_bytes = MixtureRunner::scratch_bytes(mixture);
  int32_t* counts = visit.carve([&](Carver& carver) {
    mixture.scratch = carver.take<std::byte>(scratch_bytes);
    return carver.take<int32_t>(kMaxExperts);
  });
  run_mixture(visit.device(), visit.gemm(), mixture, counts, nullptr,
              {op.topk_ids.as<int32_t>(), op.topk_ids.element_bytes() / 4, op.topk_weights.as<float>()});
  visit.submit();
}

}  // namespace katydid::cuda::library
