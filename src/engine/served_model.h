#pragma once

#include <optional>

#include "engine/adapters/adapter_registry.h"
#include "engine/ranks/ranks.h"
#include "text/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {

// Everything that start-up makes: the ranks, and the text files that only the first process reads.
struct ServedModel {
  // `wrap` may be empty, and `processes` null.
  ServedModel(const EngineOptions& options, const EngineSeam::WrapBackend& wrap, Processes* processes);

  const EngineOptions& options() const { return ranks.first().options; }
  const ModelFacts& facts() const { return ranks.first().model->facts(); }

  Ranks ranks;
  AdapterRegistry adapters;  // before the weights, so that one that does not fit is refused at once
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;
  EngineInfo info;
};

}  // namespace katydid
