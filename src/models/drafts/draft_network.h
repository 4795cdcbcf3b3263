#pragma once

#include <memory>

#include "models/drafts/draft_source.h"
#include "models/layers.h"

namespace katydid {

// The rows that HiddenRows numbers.
struct HiddenStore {
  Tensor all;
  Tensor kept;
};

// Guesses a model's tokens at a small part of its cost. Its layers' states are among the model's.
class DraftNetwork {
 public:
  virtual ~DraftNetwork() = default;

  // The model's forward pass, along with as much of the network's as fills its cache for the same tokens.
  virtual Tensor follow(Step& step, const Decoder& model, const HiddenStore& store) const = 0;
  // The network's own logits.
  virtual Tensor draft(Step& step, const Decoder& model, const HiddenStore& store) const = 0;

  // Its weights, unless they are among the model's.
  Parameters& parameters() { return parameters_; }
  // Takes from its checkpoint, if there is one, what is not a weight.
  virtual void read_tokens(Safetensors* /*tensors*/, ModelFacts& /*facts*/) const {}

 private:
  Parameters parameters_;
};

// Each adds to the facts of a model, and refuses a network that cannot go with it.

std::unique_ptr<DraftNetwork> make_prediction_draft(const Parameters& parameters, const Decoder& model,
                                                    ModelFacts& facts);
std::unique_ptr<DraftNetwork> make_eagle3_draft(const DraftSource& source, const Decoder& model,
                                                ModelFacts& facts);
std::unique_ptr<DraftNetwork> make_standalone_draft(const DraftSource& source,
                                                    Decoder (*build)(const Config&, const Loader&),
                                                    const Decoder& model, ModelFacts& facts);

// DraftFacts::relative_cost, for a network with this many weights in its layers and tokens in its head.
double relative_cost(int64_t layer_weights, const Matrix& head, const Decoder& model,
                     const ModelFacts& facts);

}  // namespace katydid
