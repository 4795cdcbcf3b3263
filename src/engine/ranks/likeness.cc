#include "engine/ranks/likeness.h"

#include <dlfcn.h>

#include <functional>

#include "backends/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/file.h"
#include "engine/speculation/settings.h"
#include "parallel/processes.h"

namespace katydid {
namespace {

// Things that must be alike, as text.
struct Traits {
  std::vector<std::string> names;
  std::vector<std::string> values;

  template <typename Value>
  void add(const char* name, const Value& value) {
    names.emplace_back(name);
    values.push_back(formatted("{}", value));
    if (values.back().empty()) values.back() = "none";
  }

  template <typename Value>
  void add(const char* name, const std::optional<Value>& value) {
    add(name, value ? formatted("{}", *value) : "its default");
  }
};

void compare(const Traits& own, Processes& processes) {
  std::vector<std::vector<std::string>> all;
  for (Message& message : processes.gather(make_message(own.values)))
    all.push_back(MessageReader(std::move(message)).next<std::vector<std::string>>());
  for (size_t trait = 0; trait < own.names.size(); ++trait) {
    for (int32_t process = 1; process < processes.count(); ++process) {
      if (all[process].at(trait) == all[0].at(trait)) continue;
      fail("all processes need the same {}, but {} has {} and {} has {}", own.names[trait], processes.name(0),
           all[0][trait], processes.name(process), all[process][trait]);
    }
  }
}

std::string digest_of(const std::filesystem::path& file) {
  return formatted("checksum {:016x}", std::hash<std::string>()(read_text_file(file)));
}

// The program, or the module that another program has loaded.
std::filesystem::path own_binary() {
  Dl_info place{};
  const bool found = dladdr(reinterpret_cast<void*>(&own_binary), &place) != 0;
  return found && std::string_view(place.dli_fname).ends_with(".so") ? place.dli_fname : "/proc/self/exe";
}

// The number of threads changes no result.
std::string kind_of(const Backend& backend) {
  return backend.is_gpu() ? backend.description()
                          : formatted("a CPU with {}", name_of(default_instruction_set()));
}

}  // namespace

void check_same_start(const EngineOptions& options, Processes& processes) {
  Traits traits;
  traits.add("build of Katydid", formatted("{} with {}", KATYDID_VERSION, digest_of(own_binary())));
  traits.add("--tp-size", options.tp_size);
  traits.add("--ep-size", options.ep_size);
  traits.add("--dp-size", options.dp_size);
  traits.add("--enable-dp-attention", options.dp_attention);
  traits.add("--revision", options.revision);
  traits.add("--load-format", options.load_format == LoadFormat::kDummy ? "dummy" : "auto");
  traits.add("--quantization", options.quantization);
  traits.add("--json-model-override-args", options.json_model_override_args);
  traits.add("--is-embedding", options.is_embedding);
  traits.add("--context-length", options.context_length);
  traits.add("--mem-fraction-static", options.mem_fraction);
  traits.add("--kv-cache-dtype", options.kv_cache_type == CacheType::kFloat8 ? "fp8_e4m3" : "auto");
  traits.add("--max-total-tokens", options.max_total_tokens);
  traits.add("--max-running-requests", options.max_running_requests);
  traits.add("--chunked-prefill-size", options.chunked_prefill_size);
  traits.add("--page-size", options.page_size);
  traits.add("--cuda-graph-max-bs", options.max_graph_batch);
  traits.add("--disable-radix-cache", !options.prefix_cache);
  traits.add("--max-mamba-cache-size", options.recurrent_states);
  traits.add("--swa-full-tokens-ratio", options.window_cache_ratio);
  traits.add("--speculative-algorithm", name_of(options.speculation));
  traits.add("--speculative-draft-model-revision", options.draft_revision);
  traits.add("--speculative-num-steps", options.draft_tokens);
  traits.add("--enable-deterministic-inference", options.deterministic);
  traits.add("--watchdog-timeout", options.stall_seconds);
  compare(traits, processes);
}

void check_same_ranks(const std::vector<std::unique_ptr<LoadedModel>>& ranks, const ModelFiles& files,
                      Processes* processes) {
  const std::string kind = kind_of(*ranks.front()->backend);
  for (const auto& rank : ranks) {
    if (const std::string other = kind_of(*rank->backend); other != kind) {
      fail("all ranks need the same kind of device, but GPU {} is {} and GPU {} is {}",
           ranks.front()->seat.gpu_index, kind, rank->seat.gpu_index, other);
    }
  }
  if (processes == nullptr) return;
  Traits traits;
  traits.add("kind of device", kind);
  traits.add("config.json", digest_of(files.folder / "config.json"));
  traits.add("config.json of the draft model",
             files.draft_folder.empty() ? "none" : digest_of(files.draft_folder / "config.json"));
  const AdapterRoom room = files.adapter_room.value_or(AdapterRoom());
  std::string targets;
  for (const std::string& target : room.target_modules) targets += (targets.empty() ? "" : ",") + target;
  traits.add("--enable-lora", files.adapter_room.has_value());
  traits.add("--max-loras-per-batch", room.slots);
  traits.add("--max-lora-rank", room.max_rank);
  traits.add("--lora-target-modules", targets);
  compare(traits, *processes);
}

}  // namespace katydid
