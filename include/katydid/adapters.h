#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "katydid/engine.h"

namespace katydid {

// A LoRA adapter, as PEFT saves it.
struct AdapterSource {
  std::string name;  // by which requests choose it
  std::string path;  // a folder, or a Hugging Face repository
  // Once it has a slot it keeps it, however long it is idle. One slot must be left to the others.
  bool pinned = false;
};

struct AdapterOptions {
  std::vector<AdapterSource> sources;  // to load at start
  // How many adapters the device holds, and so a step can use. Others wait in host memory for a slot.
  int32_t slots = 8;
  // By default 16, or the highest among `sources` if that is more.
  std::optional<int32_t> max_rank;
  // The last names of the modules that adapters may change, such as "q_proj". By default, all that can be.
  std::vector<std::string> target_modules;
  // How many may be loaded at once. By default there is no limit.
  std::optional<int32_t> max_loaded;
};

// One that an engine has loaded. Its host memory lasts until it is unloaded and nothing holds it.
class Adapter {
 public:
  virtual ~Adapter() = default;

  const AdapterSource& source() const { return source_; }

 protected:
  explicit Adapter(AdapterSource source) : source_(std::move(source)) {}

 private:
  AdapterSource source_;
};

}  // namespace katydid
