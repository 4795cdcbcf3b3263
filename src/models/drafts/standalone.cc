#include <algorithm>
#include <utility>

#include "base/error.h"
#include "models/cuts.h"
#include "models/drafts/draft_network.h"

namespace katydid {
namespace {

// A whole smaller model.
class StandaloneDraft final : public DraftNetwork {
 public:
  StandaloneDraft(const DraftSource& source, Decoder (*build)(const Config&, const Loader&),
                  const Decoder& model, ModelFacts& facts) {
    const Config& config = *source.config;
    parameters().config_source = config.source();
    parameters().quantization = source.quantization;
    ModelFacts both{
        .placement = facts.placement, .attention_shapes = facts.attention_shapes, .states = facts.states};
    decoder_ = build(config, Loader(parameters(), both));

    const auto refuse = [&](const std::string& reason) {
      fail("{} describes no draft for this model: {}", config.source(), reason);
    };
    if (decoder_.bidirectional) refuse("it is an encoder");
    if (decoder_.vocabulary != model.vocabulary)
      refuse(formatted("its vocab_size is {}, and the model's is {}", decoder_.vocabulary, model.vocabulary));
    if (both.delta_shape) refuse("recurrent layers are not supported in a draft; try NEXTN");
    if (both.latent_shape && both.latent_shape != facts.latent_shape)
      refuse("its latent attention has other sizes than the model's");
    if (decoder_.position_embedding != nullptr && decoder_.context_limit < model.context_limit)
      refuse(formatted("it has learned {} positions, and the model {}", decoder_.context_limit,
                       model.context_limit));

    facts.attention_shapes = std::move(both.attention_shapes);
    facts.states = std::move(both.states);
    facts.hidden = std::max(facts.hidden, decoder_.hidden);
    if (facts.placement.layout.ranks > 1) check_summed_width(decoder_.hidden);
    const int64_t weights = parameters().active_weights(both.experts_per_token);
    facts.draft = {.relative_cost = relative_cost(weights, *decoder_.head.weight, model, facts)};
  }

  Tensor follow(Step& step, const Decoder& model, const HiddenStore& /*store*/) const override {
    {
      const Step::Scratch scratch(step);
      decoder_.forward(step, {.logits = false});
    }
    return model.forward(step);
  }

  Tensor draft(Step& step, const Decoder& /*model*/, const HiddenStore& /*store*/) const override {
    return decoder_.forward(step);
  }

 private:
  Decoder decoder_;
};

}  // namespace

std::unique_ptr<DraftNetwork> make_standalone_draft(const DraftSource& source,
                                                    Decoder (*build)(const Config&, const Loader&),
                                                    const Decoder& model, ModelFacts& facts) {
  return std::make_unique<StandaloneDraft>(source, build, model, facts);
}

}  // namespace katydid
