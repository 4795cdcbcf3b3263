#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "models/loader.h"
#include "models/settings.h"
#include "models/step.h"

namespace katydid {

// One branch off the residual stream: attention of some kind, or a feed-forward network.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  // What the norm before it had best write. `forward` takes the activation type too.
  virtual DType input_type(const Step& step) const = 0;
  // Both are [token_rows, hidden], and among several ranks `out` is this one's part of a sum. What it takes
  // from `step` is scratch, which the next sublayer reuses.
  virtual void forward(Step& step, const Tensor& input, const Tensor& out) const = 0;
  // Whether `forward` can be given any of the step's rows without the others.
  virtual bool takes_any_rows() const { return false; }
  // The matrices that it uses only through `project`, and that LoRA adapters may change. Some may be null.
  virtual std::vector<const Matrix*> adaptable() const = 0;
};

// A sublayer that keeps a cache or a state, and so sees only the rows of this rank's attention group.
class StatefulSublayer : public Sublayer {
 public:
  DType input_type(const Step& step) const final;
  void forward(Step& step, const Tensor& input, const Tensor& out) const final;

 private:
  // The same two, for Step::attended_rows.
  virtual DType own_input_type(const Step& step) const = 0;
  virtual void forward_own(Step& step, const Tensor& input, const Tensor& out) const = 0;
};

// The residual stream. A sublayer's output waits in `pending` for the next norm, which sums it over
// the ranks and adds it, in the same op.
struct Hidden {
  Tensor residual;
  Tensor pending;
  const Vector* pending_gain = nullptr;
};

// Returns `out`.
Tensor add_norm(Step& step, const Hidden& hidden, const Norm& norm, const Tensor& out);

// A Linear, after a Quantize if the weight wants FP8 and the input's producer could not write that, and
// before an AddLowRank if it has room for adapters.
void project(Step& step, const Projection& projection, Tensor input, const Tensor& out,
             Activation activation = Activation::kNone);

// Looks up the step's tokens. Of the op, it sets `table` and `first_token`.
void embed(Step& step, const Matrix& table, Embed op);

// The head's FP32 outputs, whole on every rank.
Tensor project_to_logits(Step& step, const Projection& head, const Tensor& input);

struct SelfAttentionParts {
  Heads heads;
  Projection qkv;
  Projection out;
  Norm query_norm;  // optional, with key_norm
  Norm key_norm;
  const RotaryTable* rotary_table = nullptr;
  std::optional<float> scale;  // by default one over the square root of the head size
  int32_t window = 0;          // 0 is none
  bool bidirectional = false;
  const Vector* sinks = nullptr;  // optional
  Projection gates;               // optional: takes the same type of input as qkv
};

// Grouped-query attention.
std::unique_ptr<Sublayer> self_attention(const Loader& loader, const SelfAttentionParts& parts);

// down(activation(up(x))), where `up` may be gated.
std::unique_ptr<Sublayer> mlp(const Projection& up, Activation activation, const Projection& down);

// residual += sublayer(norm(residual)), or in an encoder residual = norm(residual) + sublayer(norm(residual))
struct Block {
  Norm norm;
  std::unique_ptr<Sublayer> sublayer;
  const Vector* output_gain = nullptr;  // optional: of an RMS norm of the sublayer's output
};

// Guesses the token after the next; see DraftHead.
struct PredictionLayer {
  Norm embedding_norm;
  Norm hidden_norm;
  // Takes those two side by side. Without it the attention does, and the hidden state is the residual.
  Projection join;
  std::vector<Block> blocks;  // attention, and then a feed-forward network
  Norm final_norm;
};

// What a forward pass is to give.
struct PassOutputs {
  bool logits = true;
  // `tapped`, with a row for every token, gets the residual stream as each of these blocks finds it, side by
  // side; the last norm counts as a further block. Or else it gets that norm's output.
  std::span<const int32_t> tapped_blocks;
  bool taps_output = false;
  Tensor tapped;
};

// A whole language model, or an encoder.
struct Decoder {
  int32_t vocabulary = 0;
  int32_t hidden = 0;
  int32_t context_limit = 0;
  int32_t selected_tokens = 0;  // for each query, where attention is sparse
  const Matrix* embedding = nullptr;
  float embedding_scale = 1;
  const Matrix* position_embedding = nullptr;  // optional
  std::vector<Block> blocks;
  Norm final_norm;
  Projection head;                            // absent where embeddings are wanted
  std::optional<PredictionLayer> prediction;  // see Loader::for_prediction

  bool bidirectional = false;
  bool post_norm = false;                  // each norm's output replaces the residual
  const Matrix* type_embedding = nullptr;  // optional
  Pooling pooling = Pooling::kLast;
  Projection pooler;  // optional: goes through tanh, and then to a head that scores
  bool sigmoid_scores = false;

  // The FP32 logits, the pooled rows if there is no head, or no tensor when the step has no logit rows.
  Tensor forward(Step& step, const PassOutputs& outputs = {}) const;
};

// A decoder with only its two ends: the table `embedding` within `body`, and lm_head, which may be tied to
// it.
Decoder start_decoder(const Loader& root, const Loader& body, std::string_view embedding,
                      const Extent& vocabulary, const Extent& hidden, bool tied);

}  // namespace katydid
