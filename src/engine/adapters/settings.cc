#include "engine/adapters/settings.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/hub.h"
#include "checkpoint/peft.h"
#include "ops/adapter_ops.h"

namespace katydid {
namespace {

constexpr int32_t kDefaultRank = 16;
constexpr int32_t kMaxSlots = 1024;

void require_up_to(const char* flag, int32_t value, int32_t most) {
  if (value < 1 || value > most) fail("{} must be from 1 to {}, but is {}", flag, most, value);
}

}  // namespace

const std::vector<AdapterSource>& adapter_sources(const EngineOptions& options) {
  static const std::vector<AdapterSource> none;
  return options.adapters ? options.adapters->sources : none;
}

std::filesystem::path find_adapter(const EngineOptions& options, const AdapterSource& source, bool weights) {
  return resolve_checkpoint(
      {.model = source.path, .weights = weights, .download_dir = options.download_dir, .adapter = true});
}

std::optional<AdapterRoom> plan_adapter_room(const EngineOptions& options) {
  if (!options.adapters) return std::nullopt;
  const AdapterOptions& wanted = *options.adapters;
  require_up_to("--max-loras-per-batch", wanted.slots, kMaxSlots);
  require_up_to("--max-lora-rank", wanted.max_rank.value_or(1), kMaxAdapterRank);
  require_up_to("--max-loaded-loras", wanted.max_loaded.value_or(1), INT32_MAX);
  int32_t highest = kDefaultRank;
  for (const AdapterSource& source : wanted.sources) {
    try {
      highest =
          std::max(highest, PeftConfig(find_adapter(options, source, /*weights=*/false)).highest_rank());
    } catch (const Error& error) {
      refuse_adapter(source, error);
    }
  }
  return AdapterRoom{wanted.slots, wanted.max_rank.value_or(std::min(highest, kMaxAdapterRank)),
                     wanted.target_modules};
}

void refuse_adapter(const AdapterSource& source, const Error& reason) {
  reject("lora_path", "cannot load the adapter {}: {}", source.name, reason.what());
}

}  // namespace katydid
