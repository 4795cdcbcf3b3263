#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace katydid::jinja {

struct Program;

// A parsed template, in the dialect that transformers sets up for chat: Jinja's immutable sandbox with
// trim_blocks, lstrip_blocks and loop controls. Any number of threads may render it at once.
class Template {
 public:
  // Throws an Error that starts with `origin` and the line.
  Template(std::string_view source, std::string_view origin);

  // Throws Raised for raise_exception(), and otherwise an Error that starts with the line.
  std::string render(const Dict& variables, const Limits& limits = {}) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace katydid::jinja
