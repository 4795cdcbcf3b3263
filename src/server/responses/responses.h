#pragma once

#include <string_view>

#include "server/http.h"
#include "server/protocol.h"
#include "server/responses/store.h"

// OpenAI's Responses API.
namespace katydid::server::responses {

extern const Protocol kResponses;

inline constexpr std::string_view kStoredPrefix = "/v1/responses/";

// Answers a GET or DELETE of a path below kStoredPrefix, and a POST to cancel.
HttpResponse stored_response(Store& store, const HttpRequest& request);

}  // namespace katydid::server::responses
