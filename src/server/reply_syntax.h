#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "katydid/engine.h"
#include "server/protocol.h"
#include "text/grammar/reply_constraint.h"
#include "text/output/output_parser.h"

namespace katydid::server {

// Settles, once for a model, the formats that `reply_syntax` uses. The parsers' names become those of the
// formats in use, or empty.
ServingOptions with_reply_formats(ServingOptions options, const Engine& engine);

// How to read the replies to `conversation`, which rendered as `prompt`: keep the result, and give it to one
// OutputParser for each choice. Calls are looked for only when the conversation has tools (in OpenAI's chat
// form), so leave them out for a tool_choice of none. Without `separate_reasoning`, reasoning stays in the
// content. Changes `sampling` so that the special tokens that the parser needs reach it, and so that its
// constraint meets `demands` in the model's formats. Throws InvalidRequest.
std::shared_ptr<const OutputSyntax> reply_syntax(const ServingOptions& options,
                                                 const Conversation& conversation, std::string_view prompt,
                                                 SamplingParameters& sampling, ReplyDemands demands,
                                                 bool separate_reasoning);

// Enough of a ready prompt's text to show whether it opens the reasoning.
std::string prompt_ending(std::span<const int32_t> tokens, const Engine& engine);

// How to find the reasoning, and nothing else, in the continuations of a ready prompt. Null if there is none.
std::shared_ptr<const OutputSyntax> reasoning_syntax(const ServingOptions& options,
                                                     std::span<const int32_t> prompt, const Engine& engine);

// Leaves the continuation of a ready prompt free until it has closed its reasoning, if the model has any.
// Throws InvalidRequest.
void constrain_after_reasoning(const ServingOptions& options, SamplingParameters& sampling);

// A fresh id for a call, in a form that the model's template takes back: mostly `prefix` and 24 hex digits.
std::string new_call_id(const OutputSyntax* syntax, std::string_view prefix = "call_");

}  // namespace katydid::server
