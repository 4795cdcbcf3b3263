#pragma once

#include <string_view>

#include "base/format.h"

namespace katydid {

enum class LogLevel { kDebug, kInfo, kWarning, kError };

// Takes debug, info, warning or error, in either case.
void set_log_level(std::string_view name);

// Writes one line to standard error. Safe on any thread.
void log_line(LogLevel level, std::string_view message);

template <typename... Arguments>
void log_message(LogLevel level, fmt::format_string<const Arguments&...> pattern,
                 const Arguments&... arguments) {
  log_line(level, formatted(pattern, arguments...));
}

}  // namespace katydid
