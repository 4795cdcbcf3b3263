#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "backends/cpu/cpu_backend.h"
#include "backends/cuda/cuda_backend.h"
#include "base/error.h"
#include "base/machine.h"
#include "checkpoint/hub/http_client.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands.h"

namespace katydid::cli {
namespace {

// What cannot be found out is itself worth reporting, and must not hide the rest.
void show(const std::string& name, const std::function<std::string()>& find) {
  std::string value;
  try {
    value = find();
  } catch (const std::exception& error) {
    value = error.what();
  }
  std::fputs(formatted("{:<22}{}\n", name + ":", value).c_str(), stdout);
}

std::string operating_system() {
  utsname names{};
  uname(&names);
  return formatted("{} {} {}", &names.sysname[0], &names.release[0], &names.machine[0]);
}

std::string processor() {
  return formatted("{}, usable cores: {}", name_of(default_instruction_set()), usable_cores());
}

std::string free_share(size_t free_bytes, size_t total_bytes) {
  return formatted("{} free of {}", formatted_bytes(free_bytes), formatted_bytes(total_bytes));
}

std::string memory() {
  const HostMemory host = host_memory();
  return free_share(host.available_bytes, host.total_bytes);
}

void show_gpus() {
  if (const std::optional<std::string> obstacle = cuda_obstacle()) {
    show("GPU", [&] { return "none usable: " + *obstacle; });
  }
  for (int32_t index = 0; !cuda_obstacle(index); ++index) {
    show(formatted("GPU {}", index), [index] {
      const std::unique_ptr<Backend> backend = make_cuda_backend({.device_index = index});
      const MemoryInfo device = backend->memory();
      return formatted("{}, {}", backend->description(), free_share(device.free_bytes, device.total_bytes));
    });
  }
}

std::string model_cache() {
  const std::filesystem::path cache = std::filesystem::absolute(HubSettings::from_environment().cache);
  std::filesystem::path existing = cache;
  while (access(existing.c_str(), F_OK) != 0 && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  return formatted("{}, {}, {} free", cache.string(),
                   access(existing.c_str(), W_OK) == 0 ? "writable" : "not writable",
                   formatted_bytes(std::filesystem::space(existing).available));
}

// The report ends up in public, so it has neither the token nor a password from the endpoint.
std::string downloads() {
  const HubSettings settings = HubSettings::from_environment();
  if (settings.offline) return "off (offline mode)";
  const HttpClient loads_libcurl;
  std::string endpoint = settings.endpoint;
  if (const size_t at = endpoint.rfind('@'); at != std::string::npos) endpoint.erase(0, at + 1);
  return formatted("from {}, {} a token", endpoint, settings.token.empty() ? "without" : "with");
}

std::string open_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return "unknown";
  return formatted("{} at most, and each connection takes one", limit.rlim_max);
}

void check_environment() {
  show("Katydid", [] { return KATYDID_VERSION; });
  show("System", operating_system);
  show("CPU", processor);
  show("Memory", memory);
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    show("CUDA_VISIBLE_DEVICES", [visible] { return formatted("\"{}\"", visible); });
  }
  show_gpus();
  show("Model cache", model_cache);
  show("Downloads", downloads);
  show("Open files", open_files);
}

}  // namespace

void add_check_env(Command parent) {
  parent.add_command("check-env", "Show what this machine offers").set_action(check_environment);
}

}  // namespace katydid::cli
