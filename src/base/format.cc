#define FMT_HEADER_ONLY
#include "base/format.h"

#include <fmt/format.h>

#include <array>

namespace katydid {

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string formatted_bytes(size_t bytes) {
  if (bytes < 1024) return formatted("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return formatted("{:.2f} {}", amount, kUnits[unit]);
}

}  // namespace katydid
