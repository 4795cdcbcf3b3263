#pragma once

#include <string>
#include <utility>

#include "base/format.h"
#include "katydid/error.h"

namespace katydid {

template <typename... Arguments>
[[noreturn]] void fail(fmt::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  throw Error(formatted(pattern, arguments...));
}

// Refuses a request. The message should name the field too, since many clients show nothing else.
template <typename... Arguments>
[[noreturn]] void reject(std::string field, fmt::format_string<const Arguments&...> pattern,
                         const Arguments&... arguments) {
  throw InvalidRequest(std::move(field), formatted(pattern, arguments...));
}

}  // namespace katydid

// For conditions that only a fault of ours can break. Checked in every build.
#define KATYDID_CHECK(condition) \
  ((condition) ? void() : ::katydid::fail("internal error at {}:{}: {}", __FILE__, __LINE__, #condition))
