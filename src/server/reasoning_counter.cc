#include "server/reasoning_counter.h"

#include "text/output/formats.h"

namespace katydid::server {

ReasoningCounter::ReasoningCounter(const std::shared_ptr<const OutputSyntax>& syntax) {
  if (syntax && syntax->reasoning != nullptr) parser_.emplace(syntax);
}

void ReasoningCounter::add(std::span<const int32_t> tokens, const Engine& engine) {
  for (const int32_t token : tokens) {
    if (!parser_) return;
    const bool was_reasoning = parser_->in_reasoning();
    const bool said_something = !parser_->push(engine.token_bytes(token)).empty();
    ++read_tokens_;
    if (was_reasoning || parser_->in_reasoning()) reasoning_tokens_ = read_tokens_;
    if (!parser_->in_reasoning() && (was_reasoning || said_something)) parser_.reset();
  }
}

}  // namespace katydid::server
