#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

#include "engine/adapters/loaded_adapter.h"

namespace katydid {

struct LoadedModel;

// The adapters that an engine has in host memory, by name. It never touches a device, and is safe on any
// thread. See Engine for the calls.
class AdapterRegistry {
 public:
  // Loads those that the options name. The model need only be declared.
  explicit AdapterRegistry(const LoadedModel& loaded);

  std::shared_ptr<const Adapter> load(const AdapterSource& source);
  void unload(std::string_view name);
  std::shared_ptr<const Adapter> find(std::string_view name) const;
  std::vector<std::shared_ptr<const Adapter>> list() const;

  // Throws InvalidRequest if the request's adapter is another engine's.
  void validate(const Request& request) const;
  // Changes a valid request's salt, so that it shares cached prefixes only with the same load of its adapter.
  void salt(Request& request) const;

 private:
  void require_enabled() const;
  void require_room_for(const AdapterSource& source) const;  // under the mutex

  const LoadedModel& loaded_;
  uint64_t number_;
  mutable std::mutex mutex_;
  uint64_t loads_ = 0;
  std::vector<std::shared_ptr<LoadedAdapter>> adapters_;
};

}  // namespace katydid
