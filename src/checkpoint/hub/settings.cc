#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/hub/cache.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

// The first of these that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool flag(std::initializer_list<const char*> names) {
  std::string value = variable(names);
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  const std::string text = variable({name}, "10");
  const long seconds = std::strtol(text.c_str(), nullptr, 10);
  if (seconds < 1) fail("{} must be a whole number of seconds, not '{}'", name, text);
  return std::chrono::seconds(std::min(seconds, 86'400L));  // libcurl refuses what overflows its milliseconds
}

// A container's settings reach us without a shell to expand their tildes.
fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  std::string value = variable(names, fallback);
  if (value != "~" && !value.starts_with("~/")) return value;
  std::string home = variable({"HOME"});
  if (const passwd* user = home.empty() ? getpwuid(getuid()) : nullptr) home = user->pw_dir;
  return home + value.substr(1);
}

std::string find_token(const fs::path& home) {
  if (flag({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  const fs::path file = path_variable({"HF_TOKEN_PATH"}, home / "token");
  if (token.empty() && is_file(file) && access(file.c_str(), R_OK) == 0) token = read_text_file(file);
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const fs::path home =
      path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT must start with https:// or http://, but is '{}'", endpoint);
  }
  return {.endpoint = endpoint,
          .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .token = find_token(home),
          .offline = flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .show_progress = !flag({"HF_HUB_DISABLE_PROGRESS_BARS"}),
          .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace katydid
