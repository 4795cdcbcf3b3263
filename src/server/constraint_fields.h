#pragma once

#include <memory>

#include "katydid/request.h"
#include "server/fields.h"
#include "text/grammar/reply_constraint.h"

// The fields that constrain a reply. Everything here throws InvalidRequest for bad input.
namespace katydid::server {

// From response_format or one of SGLang's fields. Null if there is none.
std::shared_ptr<const Constraint> read_constraint(const Field& fields);
// For a place where those fields do not belong.
void refuse_constraints(const Field& fields);

// What a chat request's tool_choice and strict tools demand, with no functions if calls are left free. The
// result points into `body`, whose tools must be well formed.
ReplyDemands read_demands(const Field& body, const Constraint* content);

}  // namespace katydid::server
