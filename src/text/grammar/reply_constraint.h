#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "katydid/request.h"
#include "text/output/formats.h"

namespace katydid {

// What a chat request demands of its reply.
struct ReplyDemands {
  struct Function {
    std::string name;
    const Json* parameters = nullptr;  // a schema, or null for no arguments
    bool enforced = true;              // when false, any arguments will do
  };

  // Of a reply without calls. Null allows any text.
  const Constraint* content = nullptr;

  // Those that may be called, in `call_format`.
  std::vector<Function> functions;
  const CallFormat* call_format = nullptr;
  bool must_call = false;
  bool parallel_calls = true;

  // Set if the reply may begin with reasoning, which is left free.
  const ReasoningFormat* reasoning = nullptr;
  bool starts_in_reasoning = false;
};

// One constraint for the whole reply, such that OutputParser reads from it what was demanded. Throws
// InvalidRequest.
Constraint reply_constraint(const ReplyDemands& demands);

}  // namespace katydid
