#pragma once

#include "server/http.h"

namespace katydid::server {

// The chat page. It holds no secret, and reaches the model through the same API as any other client.
HttpResponse chat_page();

}  // namespace katydid::server
