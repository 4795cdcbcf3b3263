#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "katydid/engine.h"
#include "text/output/output_parser.h"

namespace katydid::server {

// Counts the tokens of one choice's reasoning, markers included. An event's text does not say which token
// wrote what, so this reads token by token until the reasoning is over.
class ReasoningCounter {
 public:
  explicit ReasoningCounter(const std::shared_ptr<const OutputSyntax>& syntax);

  void add(std::span<const int32_t> tokens, const Engine& engine);
  int64_t count() const { return reasoning_tokens_; }

 private:
  std::optional<OutputParser> parser_;
  int64_t read_tokens_ = 0;
  int64_t reasoning_tokens_ = 0;
};

}  // namespace katydid::server
