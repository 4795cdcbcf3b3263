#pragma once

#include "models/drafts/draft_network.h"

namespace katydid {

// One layer that guesses the token after the next, from the next token and the hidden state before it.
//
// Its cache has that pair at the token's position, and not at the hidden state's, so that a page depends on
// no token beyond its end and can be shared. Rotary positions are relative, so all that this adds is an entry
// for the first token, whose hidden state is zero.
class DraftHead : public DraftNetwork {
 public:
  Tensor follow(Step& step, const Decoder& model, const HiddenStore& store) const final;
  Tensor draft(Step& step, const Decoder& model, const HiddenStore& store) const final;

 protected:
  const PredictionLayer* layer_ = nullptr;
  Projection head_;
  int32_t selected_tokens_ = 0;
  // With these, it takes the residual stream at several blocks, through `fusion_`, and passes its own on as
  // it is. Without, it takes the model's last norm and passes on its own.
  std::vector<int32_t> tapped_blocks_;
  Projection fusion_;

 private:
  // As far as the output of its attention.
  Hidden attend(Step& step, const Decoder& model, const HiddenStore& store) const;
};

}  // namespace katydid
