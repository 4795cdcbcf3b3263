#include "base/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

namespace katydid {
namespace {

// The index-th word of a file, if it is a number and not negative: "max" and -1 both mean no limit.
std::optional<int64_t> read_number(const std::string& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = -1;
  for (int word = 0; word <= index; ++word) file >> number;
  return file && number >= 0 ? std::optional(number) : std::nullopt;
}

// The number on the line that starts with `name`.
std::optional<int64_t> read_field(const std::string& path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string word;
    int64_t number = 0;
    if (words >> word >> number && word == name) return number;
  }
  return std::nullopt;
}

// The folders of this process's group and of its ancestors, whose limits all apply. Inside a container only
// the topmost may exist. `controller` is a version 1 controller, or empty for version 2.
std::vector<std::string> group_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  const std::string mount = root + "/sys/fs/cgroup/" + controller;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string hierarchy;
    std::string controllers;
    std::string path;
    std::getline(std::getline(std::getline(fields, hierarchy, ':'), controllers, ':'), path);
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (; path.starts_with('/'); path.erase(path.rfind('/'))) folders.push_back(mount + path + "/");
    folders.push_back(mount + "/");
  }
  return folders;
}

int64_t cores_in_affinity_mask() {
  std::array<cpu_set_t, 8> mask{};  // one set holds only 1024 cores
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return sysconf(_SC_NPROCESSORS_ONLN);
  return CPU_COUNT_S(sizeof mask, mask.data());
}

struct MemoryFiles {
  const char* controller;
  const char* limit;
  const char* usage;
  const char* field_prefix;
};

constexpr std::array kMemoryFiles = {
    MemoryFiles{"", "memory.max", "memory.current", ""},
    MemoryFiles{"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}};

}  // namespace

int32_t usable_cores(const std::string& root) {
  int64_t cores = cores_in_affinity_mask();
  // Rounds down: a thread that is throttled in the middle of its task holds up all the others.
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *period > 0) cores = std::min(cores, *quota / *period);
  };
  for (const std::string& folder : group_folders(root, "")) {
    limit(read_number(folder + "cpu.max"), read_number(folder + "cpu.max", 1));
  }
  for (const std::string& folder : group_folders(root, "cpu")) {
    limit(read_number(folder + "cpu.cfs_quota_us"), read_number(folder + "cpu.cfs_period_us"));
  }
  return static_cast<int32_t>(std::max<int64_t>(cores, 1));
}

HostMemory host_memory(const std::string& root) {
  const auto machine_bytes = [&](const char* field, int fallback) {
    const std::optional<int64_t> kibibytes = read_field(root + "/proc/meminfo", field);
    return kibibytes ? *kibibytes * 1024 : int64_t{sysconf(fallback)} * sysconf(_SC_PAGESIZE);
  };
  int64_t total = machine_bytes("MemTotal:", _SC_PHYS_PAGES);
  int64_t available = machine_bytes("MemAvailable:", _SC_AVPHYS_PAGES);
  for (const MemoryFiles& files : kMemoryFiles) {
    for (const std::string& folder : group_folders(root, files.controller)) {
      const std::optional<int64_t> limit = read_number(folder + files.limit);
      if (!limit) continue;
      int64_t used = read_number(folder + files.usage).value_or(0);
      for (const char* field : {"active_file", "inactive_file"}) {
        used -= read_field(folder + "memory.stat", std::string(files.field_prefix) + field).value_or(0);
      }
      total = std::min(total, *limit);
      available = std::min(available, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
  return {.total_bytes = static_cast<size_t>(total), .available_bytes = static_cast<size_t>(available)};
}

}  // namespace katydid
