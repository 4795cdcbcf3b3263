#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace katydid {

// What huggingface_hub's environment variables say.
struct HubSettings {
  std::string endpoint;  // without a final slash
  std::filesystem::path cache;
  std::string token;  // may be empty
  bool offline = false;
  bool show_progress = true;
  std::chrono::seconds metadata_timeout{};
  std::chrono::seconds download_timeout{};  // for a stall, not for the whole

  static HubSettings from_environment();
};

}  // namespace katydid
