#include "engine/adapters/adapter_registry.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/log.h"
#include "engine/adapters/settings.h"
#include "engine/loaded_model.h"
#include "models/adapters/adapter_reader.h"
#include "text/unicode.h"

namespace katydid {
namespace {

constexpr size_t kMaxNameBytes = 1024;

uint64_t next_registry_number() {
  static std::atomic<uint64_t> made = 0;
  return ++made;
}

auto is_named(std::string_view name) {
  return [name](const std::shared_ptr<LoadedAdapter>& adapter) { return adapter->source().name == name; };
}

}  // namespace

AdapterRegistry::AdapterRegistry(const LoadedModel& loaded)
    : loaded_(loaded), number_(next_registry_number()) {
  for (const AdapterSource& source : adapter_sources(loaded.options)) load(source);
}

void AdapterRegistry::require_enabled() const {
  if (!loaded_.options.adapters) reject("lora_name", "LoRA adapters need a start with --enable-lora");
}

void AdapterRegistry::require_room_for(const AdapterSource& source) const {
  const AdapterOptions& options = *loaded_.options.adapters;
  if (std::ranges::any_of(adapters_, is_named(source.name)))
    reject("lora_name", "an adapter named {} is already loaded", source.name);
  if (std::ssize(adapters_) >= options.max_loaded.value_or(INT32_MAX)) {
    reject("lora_name", "cannot load the adapter {}: --max-loaded-loras is {}, so unload another first",
           source.name, adapters_.size());
  }
  const auto is_pinned = [](const auto& adapter) { return adapter->source().pinned; };
  if (source.pinned && std::ranges::count_if(adapters_, is_pinned) + 1 >= options.slots) {
    reject("pinned",
           "cannot pin the adapter {}: one of the {} slots (--max-loras-per-batch) must stay unpinned",
           source.name, options.slots);
  }
}

std::shared_ptr<const Adapter> AdapterRegistry::load(const AdapterSource& source) {
  require_enabled();
  if (source.name.empty() || source.name.size() > kMaxNameBytes ||
      unicode::find_invalid(source.name) != std::string_view::npos)
    reject("lora_name", "an adapter's name must be from 1 to {} bytes of UTF-8", kMaxNameBytes);
  std::unique_lock lock(mutex_);
  require_room_for(source);
  lock.unlock();

  const auto adapter = std::make_shared<LoadedAdapter>(source);
  const bool dummy = loaded_.options.load_format == LoadFormat::kDummy;
  try {
    adapter->weights =
        read_adapter(find_adapter(loaded_.options, source, /*weights=*/!dummy),
                     *loaded_.model->adapter_slots(), loaded_.backend->activation_type(), dummy);
  } catch (const Error& error) {
    refuse_adapter(source, error);
  }

  lock.lock();
  require_room_for(source);
  adapter->engine = number_;
  adapter->number = ++loads_;
  adapters_.push_back(adapter);
  lock.unlock();
  log_message(LogLevel::kInfo, "loaded the adapter {} ({}) from {}", source.name,
              formatted_bytes(adapter->weights.values.size()), source.path);
  return adapter;
}

void AdapterRegistry::unload(std::string_view name) {
  require_enabled();
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(adapters_, is_named(name));
  if (found == adapters_.end()) reject("lora_name", "no adapter named {} is loaded", name);
  (*found)->pinned = false;
  log_message(LogLevel::kInfo, "unloaded the adapter {}", name);
  adapters_.erase(found);
}

std::shared_ptr<const Adapter> AdapterRegistry::find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(adapters_, is_named(name));
  return found != adapters_.end() ? *found : nullptr;
}

std::vector<std::shared_ptr<const Adapter>> AdapterRegistry::list() const {
  const std::lock_guard lock(mutex_);
  return {adapters_.begin(), adapters_.end()};
}

void AdapterRegistry::validate(const Request& request) const {
  if (!request.adapter) return;
  const auto* adapter = dynamic_cast<const LoadedAdapter*>(request.adapter.get());
  if (adapter == nullptr || adapter->engine != number_)
    reject("adapter", "the adapter {} was not loaded by this engine", request.adapter->source().name);
}

// A request without an adapter gets a number too, or its own salt could pass for one.
void AdapterRegistry::salt(Request& request) const {
  if (!loaded_.options.adapters) return;
  const uint64_t number = request.adapter ? static_cast<const LoadedAdapter&>(*request.adapter).number : 0;
  request.cache_salt = formatted("{}:{}", number, request.cache_salt);
}

}  // namespace katydid
