#pragma once

#include <memory>

#include "models/drafts/draft_network.h"

namespace katydid {

// One rank's share of a model as its config describes it, with no weight loaded.
struct Declaration {
  ModelFacts facts;
  std::unique_ptr<Parameters> parameters;
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<DraftNetwork> draft;  // optional
};

// Takes what Model's constructor does. Throws a LayoutError, with the reason alone, if the layout is at
// fault.
Declaration declare_model(const Config& config, const Quantization& quantization,
                          const PoolingSettings& pooling, const DraftSource* draft,
                          const Placement& placement);

}  // namespace katydid
