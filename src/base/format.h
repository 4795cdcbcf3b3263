#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <string>

namespace katydid {

// The one place that compiles fmt's implementation, which would cost seconds in every file that held it.
std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

// Formats numbers, strings and string views as fmt::format does. Pass a path as path.string().
template <typename... Arguments>
std::string formatted(fmt::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  return format_arguments(pattern, fmt::make_format_args(arguments...));
}

// "1.50 GiB"
std::string formatted_bytes(size_t bytes);

}  // namespace katydid
