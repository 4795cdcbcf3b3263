#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/ops.h"
#include "ops/weight.h"

// The ops on weights that hold several experts. The conventions of ops/ops.h apply.

namespace katydid {

inline constexpr int32_t kMaxExperts = 1024;
inline constexpr int32_t kMaxExpertsPerToken = 32;
inline constexpr int32_t kMaxExpertGroups = 32;

// Groups start on multiples of this, and a group's output may spill up to the next one.
inline constexpr int32_t kGroupAlignment = 16;

// A run of rows that one expert multiplies.
struct alignas(16) RowGroup {
  int32_t expert = 0;
  int32_t first_row = 0;
  int32_t rows = 0;  // may be 0
};

// Groups laid end to end are the contiguous form, and groups at a fixed stride the masked one. Either is read
// when the op runs, so a recorded step follows whatever they then hold.
struct Grouping {
  const RowGroup* groups = nullptr;  // in the backend's memory; they do not overlap
  int32_t count = 1;
  int32_t total_rows = 0;  // no less than the groups' sum; with `count`, it also guides the choice of kernel
};

// Linear with each group's own expert. Input rows outside the groups hold arbitrary values; output rows
// outside them are left alone, but for the spill.
struct GroupedLinear {
  Linear linear;  // a bias is [experts, weight.rows]
  Grouping grouping;
};

enum class RouterScore : uint8_t { kSoftmax, kSigmoid };

// How a token's router logits choose its experts. Every tie goes to the lower index.
// 1. An expert's score is the softmax or sigmoid of the logits, and its merit that plus its selection bias.
// 2. With groups, which are equal runs of experts, only those of the best `kept_groups` stay in the running.
//    A group's merit is that of its best expert under softmax, and the sum of its best two under sigmoid.
// 3. The `experts_per_token` of most merit are chosen, best first.
// 4. Each is weighted by its score, divided by the sum of the chosen scores if `normalize`, times `scale`.
struct Routing {
  int32_t experts_per_token = 0;
  RouterScore score = RouterScore::kSoftmax;
  const float* selection_bias = nullptr;  // [experts], optional
  int32_t groups = 1;
  int32_t kept_groups = 1;
  bool normalize = false;
  float scale = 1;
};

// out = the sum, best expert first, of weight * down(activation(gate(input)) * up(input)), and then the
// shared experts' output. Where the weights take FP8 input, both inputs are quantised as Quantize does.
struct MixtureOfExperts {
  Tensor input;          // [token_rows, hidden]
  Tensor router_logits;  // [token_rows, experts], FP32
  Routing routing;
  const Weight* gate_up = nullptr;  // gated: [2 * intermediate, hidden] for each expert
  const Weight* down = nullptr;     // [hidden, intermediate] for each expert; FP8 if and only if gate_up is
  Activation activation = Activation::kSilu;
  Tensor shared_output;  // [token_rows, hidden], optional
  Tensor shared_gate;    // [token_rows, 1], FP32, optional: its sigmoid multiplies shared_output
  void* scratch =
      nullptr;  // Backend::scratch_bytes(op) bytes with arbitrary contents, aligned as tensors are
  Tensor out;   // [token_rows, hidden]
  const float* gate_up_bias = nullptr;  // [experts, 2 * intermediate], optional: gate's then up's
  const float* down_bias = nullptr;     // [experts, hidden], optional
  // The weights and their biases may hold just a run of the router's experts, from this one on. A choice of
  // any other, being another rank's, adds nothing.
  int32_t first_expert = 0;
};

}  // namespace katydid
