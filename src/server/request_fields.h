#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/fields.h"
#include "server/protocol.h"

// What the protocols read in the same way. Everything here throws InvalidRequest for bad input.
namespace katydid::server {

// Prompts times n.
inline constexpr int64_t kMaxJobChoices = 4096;
// Every choice repeats its prompt when asked to, so a small request could otherwise fill the memory.
inline constexpr int64_t kMaxRepeatedTokens = int64_t{1} << 24;

Json parse_body(const std::string& body);

// Refuses the members that would change the answer, and so cannot be ignored like unknown ones. `supported`
// is one of those that this route does take.
void refuse_unsupported_fields(const Field& fields, std::string_view supported = {});

// A string that is short enough to copy to every prompt or chunk.
std::optional<std::string> read_label(const Field& field);
// 32 hexadecimal digits, for a request that brings no name.
std::string random_name();
std::string read_cache_salt(const Field& salt, const Field& extra_key);
int64_t read_priority(const Field& field, const ServingOptions& options);
// All but the limits on length, which each protocol names in its own way. Ranges are the engine's to check.
SamplingParameters read_sampling_fields(const Field& fields, SamplingParameters sampling);

// `name` is the field that the text came from.
std::vector<int32_t> tokenize_prompt(const Engine& engine, const std::string& text, const std::string& name,
                                     bool add_special_tokens);
// A limit that the client did not set is no reason to refuse its prompt, or its min_tokens.
void fit_default_limit(Request& request, const EngineInfo& info);

// From the engine's name for a field to the client's.
using ClientNames = std::map<std::string, std::string>;
// Tells of a fault under the name that the client used. A constraint is left for the dispatcher to compile.
void validate_as_named(const Engine& engine, const Request& request, const ClientNames& names);

}  // namespace katydid::server
