#include "base/log.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cstdio>
#include <ctime>
#include <string>

#include "base/error.h"

namespace katydid {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames = {"debug", "info", "warning", "error"};
std::atomic<LogLevel> threshold = LogLevel::kInfo;

}  // namespace

void set_log_level(std::string_view name) {
  std::string lowered(name);
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const auto* found = std::find(kLevelNames.begin(), kLevelNames.end(), lowered);
  if (found == kLevelNames.end()) fail("--log-level must be debug, info, warning or error, not '{}'", name);
  threshold = static_cast<LogLevel>(found - kLevelNames.begin());
}

void log_line(LogLevel level, std::string_view message) {
  if (level < threshold) return;
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%F %T", &local);
  const std::string line =
      level == LogLevel::kInfo
          ? formatted("[{}] {}\n", stamp.data(), message)
          : formatted("[{}] {}: {}\n", stamp.data(), kLevelNames[static_cast<size_t>(level)], message);
  // A single write keeps lines from different threads whole.
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace katydid
