#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/batch.h"
#include "ops/weight.h"

// The vocabulary that models are written in. A record and its comment are an op's whole contract, and
// ops/reference defines the answer.
//
// Tensors have the backend's activation type unless stated, and arithmetic accumulates in FP32. Vectors
// (gains, biases, tables) are FP32 in the backend's memory, aligned as tensors are. "The batch" is the one
// being launched. Padding rows hold arbitrary values, NaN included, which reach no real row.
//
// With several Capacity::attention_groups, the ops that keep a cache or a state see only the sequences of the
// backend's own group: their tensors have StepShape::group_rows rows in place of token_rows.

namespace katydid {

// out[row] = scale * table[the batch's token - first_token] + position_table[its position] +
// type_table[its type]. A token that the table lacks, being another rank's, counts as zeros.
struct Embed {
  const Weight* table = nullptr;           // [vocabulary, hidden]
  const Weight* position_table = nullptr;  // [context, hidden], optional
  Tensor out;                              // [token_rows, hidden]
  const Weight* type_table = nullptr;      // [types, hidden], optional
  float scale = 1;
  int32_t first_token = 0;
};

enum class NormKind : uint8_t {
  kRootMeanSquare,  // x / sqrt(mean(x^2) + epsilon)
  kLayer,           // (x - mean(x)) / sqrt(variance(x) + epsilon)
};

// residual += pending; out = norm(residual) * gain + bias. The norm sees the residual as stored.
struct AddNorm {
  Tensor pending;   // [rows, hidden], optional: a sublayer's output
  Tensor residual;  // [rows, hidden], updated in place
  NormKind kind = NormKind::kRootMeanSquare;
  const float* gain = nullptr;  // [hidden]
  const float* bias = nullptr;  // [hidden], optional
  float epsilon = 0;
  Tensor out;  // [rows, hidden]
  // [hidden], optional: `pending` is first RMS-normalised, with the same epsilon, and multiplied by this.
  const float* pending_gain = nullptr;
  // Before all else, `pending` is summed over the ranks as AllReduce does. It may then be overwritten.
  bool partial = false;
};

// Brings each run of kScaleBlock columns of a row to FP8 with its own BlockScale (ops/quantization_math.h).
//
// A weight with float8_input takes its input in this form. To save this op, AddNorm, Attention and a gated
// Linear on such a weight can each write it themselves: give them an FP8 `out`.
struct Quantize {
  Tensor input;  // [rows, columns]
  Tensor out;    // [rows, columns], FP8
};

enum class Activation : uint8_t {
  kNone,
  kSilu,
  kGeluTanh,
  kGeluErf,
  kRelu,
  kTanh,
  // For gated weights alone. With g = min(gate, kSwishLimit) and u = up clamped to that limit on both sides,
  // out = g * sigmoid(kSwishSlope * g) * (u + 1).
  kClampedSwish,
};

inline constexpr float kSwishLimit = 7;
inline constexpr float kSwishSlope = 1.702F;

// y = input * weight^T + bias. Then out = activation(y), or for a gated weight
// out = activation(y's first half) * y's second half.
struct Linear {
  Tensor input;  // [rows, weight.columns], FP8 if the weight has float8_input
  const Weight* weight = nullptr;
  const float* bias = nullptr;  // [weight.rows], optional
  Activation activation = Activation::kNone;
  Tensor out;  // [rows, weight.outputs()], of the activation type or FP32
};

struct AttentionShape {
  int32_t query_heads = 0;  // a multiple of key_value_heads
  int32_t key_value_heads = 0;
  int32_t head_size = 0;  // a multiple of 8, at most 256; of 16 with an FP8 cache
  bool float8_cache = false;

  // Keys and values are cached in FP8, or else in 16 bits at least as precise as BF16, in a layout that is
  // the backend's secret. A format of less range saturates.
  size_t cache_bytes_per_token() const {
    return size_t{2} * key_value_heads * head_size * (float8_cache ? 1 : 2);
  }
  bool operator==(const AttentionShape&) const = default;
};

// Grouped-query attention over a paged cache, for every sequence of the batch:
// 1. Each query and key head is RMS-normalised and multiplied by its gain, if there are gains.
// 2. Channels i and i + rotary_size / 2 of each are rotated, for i below rotary_size / 2.
// 3. The new keys and values are rounded and stored in the cache. An FP8 cache holds each one times the
//    reciprocal of its scale, and stands for what it holds times that scale.
// 4. out = softmax(scale * q . k) * v over the cached positions that the query can see. A head's sink is one
//    more score in that softmax, whose value is zero.
// 5. Each channel of out is multiplied by the sigmoid of its gate, if there are gates.
// Cache places beyond a sequence's length hold arbitrary bits. With a window, the op follows each sequence's
// window_pages if it has them.
struct Attention {
  Tensor qkv;  // [token_rows, (query_heads + 2 * key_value_heads) * head_size]; may be overwritten
  AttentionShape shape;
  const float* query_gain = nullptr;  // [head_size], optional, with key_gain
  const float* key_gain = nullptr;
  float norm_epsilon = 0;
  const float* rotary_table = nullptr;  // [context, rotary_size / 2, 2]: cosine then sine
  int32_t rotary_size = 0;              // 0, or even and at most head_size
  float scale = 0;
  int32_t window = 0;     // a query sees this many positions, its own included; 0 is all
  void* cache = nullptr;  // pages * page_size * shape.cache_bytes_per_token() bytes
  Tensor out;             // [token_rows, query_heads * head_size]
  // A query sees its whole sequence, and not just the positions up to its own. There is then no window.
  bool bidirectional = false;
  const float* sinks = nullptr;  // [query_heads], optional
  float key_scale = 1;           // positive; only an FP8 cache has scales
  float value_scale = 1;
  Tensor gates;  // optional, of out's size; out is then not FP8
};

enum class Pooling : uint8_t { kLast, kFirst, kMean };

// out[i] = input[token_row of the batch's i-th SamplingRow]
//
// With another pooling it is the first, or the mean, of the `position` rows that end with that one.
struct GatherLogitRows {
  Tensor input;  // [token_rows, hidden]
  Tensor out;    // [logit_rows, hidden]
  Pooling pooling = Pooling::kLast;
};

enum class RowOrder : uint8_t {
  kSame,     // from input row i to out row i, for every row of the input
  kGather,   // from input row Batch::gathered_rows[i], or zeros where that is negative, to out row i
  kScatter,  // from input row i to out row Batch::scattered_rows[i], unless that is negative
  // Only with several attention groups, between tensors of token_rows and of group_rows rows.
  kToGroup,
  kFromGroup,  // other groups' rows get zeros, so that a sum over the ranks joins the groups
};

// Copies whole rows of `input` into a run of out's columns, and leaves the rest of `out` alone. This is how
// a draft model joins its inputs, and how hidden states pass from one step to another. Widths and
// first_column are multiples of 8, and the tensors do not overlap.
struct CopyRows {
  Tensor input;
  Tensor out;
  int32_t first_column = 0;
  RowOrder order = RowOrder::kSame;
  // [input.columns], optional: the copy of a row has in column j the input's column columns[j].
  const int32_t* columns = nullptr;
};

// Chooses a token for each SamplingRow of the batch; Backend::collect returns them. For each row:
// 1. Log-probabilities are those of the logits as given, before any of the changes below.
// 2. A token seen in the prompt or output has a positive logit divided by repetition_penalty and any other
//    multiplied by it. One output c > 0 times then loses c * frequency_penalty + presence_penalty.
// 3. The slot's edits add their biases, and set the logit of a banned token to minus infinity. So does the
//    row's mask, for every token that it leaves out.
// 4. At temperature 0 the largest logit wins. Otherwise, with x = (logit - largest) / temperature: top-k
//    keeps a token when fewer than k have a larger logit; top-p keeps one when those with a larger logit hold
//    less than top_p of the mass, exp(x), that top-k kept; min-p keeps one when exp(x) >= min_p. Among those
//    kept the largest x + gumbel_noise wins (ops/sampling_math.h). Ties go to the lower id.
//    The best token is always kept, and one that a penalty has made infinite wins.
// 5. Unless the row is tentative, the slot remembers the token, and counts it as output if the row is
//    penalised.
// A row that fails (see StepResult), scored or drawing, lists no top tokens and counts nothing.
struct Sample {
  // [logit_rows, vocabulary], FP32; may be overwritten. It may have fewer columns if no row changes its
  // logits or lists tokens.
  Tensor logits;
};

// Ends a step in place of Sample, and has Backend::collect return the rows as they are. A Forward that has
// this op is never given to Backend::warm_up.
struct Deliver {
  Tensor rows;  // [logit_rows, Capacity::delivered_size], of the activation type or FP32
};

}  // namespace katydid
