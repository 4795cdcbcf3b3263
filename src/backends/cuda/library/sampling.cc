#include <cmath>
#include <type_traits>

#include "backends/cuda/library/visit.h"
#include "backends/cuda/portable/sample.h"
#include "base/error.h"

namespace katydid::cuda::library {
namespace {

// Of an int64 tensor, the low halves are read.
template <typename Value>
portable::RowSetting<Value> checked_setting(const Setting& setting, int32_t rows, double most) {
  constexpr bool kWhole = std::is_integral_v<Value>;
  const Argument& values = setting.values;
  if (!values.given) {
    if (!(setting.number >= 0 && setting.number <= most) ||
        (kWhole && std::floor(setting.number) != setting.number)) {
      reject(values.name, "`{}` must be a {} from 0 to {}; it is {}", values.name,
             kWhole ? "whole number" : "number", most, setting.number);
    }
    return {static_cast<Value>(setting.number)};
  }
  if constexpr (kWhole) {
    values.expect_type({Element::kInt32, Element::kInt64});
  } else {
    values.expect_type({Element::kFloat32});
  }
  values.expect_shape({rows});
  return {.values = values.as<Value>(), .stride = values.stride(0) * values.element_bytes() / 4};
}

}  // namespace

void sample(Caller& caller, const Sampling& op) {
  op.logits.expect_type({Element::kFloat32});
  op.logits.expect_shape({kAny, kAny});
  const int32_t vocabulary = op.logits.size(1);
  op.logits.expect(vocabulary > 0 && vocabulary <= 1 << 30, "have from 1 to 2^30 columns");
  const TokenRows rows =
      vocabulary % 4 == 0 ? op.logits.expect_aligned_rows(kAny, {kAny}) : op.logits.expect_rows(kAny, {kAny});
  op.seeds.expect_type({Element::kInt64});
  op.seeds.expect_shape({rows.count});
  op.out.expect_type({Element::kInt32, Element::kInt64});
  op.out.expect_shape({rows.count});
  op.out.expect_contiguous();
  // A top_k of -1 is how SGLang says none.
  const bool unlimited = !op.top_k.values.given && op.top_k.number == -1;
  const portable::Draws draws{.logits = op.logits.as<float>(),
                              .row_stride = rows.stride,
                              .rows = rows.count,
                              .vocabulary = vocabulary,
                              .seed = {.values = op.seeds.as<uint64_t>(), .stride = op.seeds.stride(0)},
                              .position = checked_setting<int32_t>(op.positions, rows.count, INT32_MAX),
                              .temperature = checked_setting<float>(op.temperature, rows.count, 1e30),
                              .top_k = unlimited ? portable::RowSetting<int32_t>{}
                                                 : checked_setting<int32_t>(op.top_k, rows.count, INT32_MAX),
                              .top_p = checked_setting<float>(op.top_p, rows.count, 1),
                              .min_p = checked_setting<float>(op.min_p, rows.count, 1),
                              .tokens = op.out.data,
                              .wide_tokens = op.out.type == Element::kInt64};
  if (rows.count == 0) return;
  const Visit visit(caller);
  portable::run_draws(visit.device(), draws);
  visit.submit();
}

}  // namespace katydid::cuda::library
