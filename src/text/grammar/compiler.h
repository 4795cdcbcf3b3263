#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "katydid/request.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {

// Compiles constraints for one model, and remembers those that were used last. Safe on any thread.
class GrammarCompiler {
 public:
  // `vocabulary_size` is the number of the model's logits. No grammar allows `end_tokens` as text.
  GrammarCompiler(Tokenizer tokenizer, int32_t vocabulary_size, std::vector<int32_t> end_tokens);
  ~GrammarCompiler();

  // Can take seconds. Throws InvalidRequest for a constraint that is malformed, cannot be enforced in full,
  // or is beyond a limit.
  std::shared_ptr<const Grammar> compile(const Constraint& constraint);
  // Whether `compile` would return or throw at once.
  bool knows(const Constraint& constraint) const;

 private:
  struct Implementation;
  std::unique_ptr<Implementation> implementation_;
};

}  // namespace katydid
