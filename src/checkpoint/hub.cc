#include "checkpoint/hub.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/hub/client.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/quantization.h"
#include "checkpoint/weight_files.h"

namespace katydid {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 12> kTextFiles = {
    "config.json",           "generation_config.json",    "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json",   "added_tokens.json",
    "chat_template.jinja",   "chat_template.json",        kModelOptFile,
    "modules.json",          "sentence_bert_config.json", "1_Pooling/config.json"};

// How long a start waits to hear of a newer commit when it has a whole copy, and when its copy may lack
// files.
constexpr std::chrono::milliseconds kWholeCopyTimeout{500};
constexpr std::chrono::milliseconds kDoubtfulCopyTimeout{5000};
constexpr int kListingTries = 3;

// "name" or "owner/name", by the hub's rules.
bool is_hub_name(std::string_view name) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.' || letter == '/';
  };
  const std::string enclosed = formatted("/{}/", name);
  for (const char* forbidden : {"--", "..", "//", "/.", "./", "/-", "-/"}) {
    if (enclosed.find(forbidden) != std::string::npos) return false;
  }
  return std::all_of(name.begin(), name.end(), allowed) && std::count(name.begin(), name.end(), '/') <= 1;
}

std::vector<std::string> shards_of(const fs::path& index) {
  std::vector<std::string> shards;
  for (const auto& [shard, tensors] : read_weights_index(index)) shards.push_back(shard);
  return shards;
}

class Resolver {
 public:
  Resolver(const CheckpointRequest& request, const HubSettings& settings)
      : model_(request.model),
        revision_(request.revision.empty() ? "main" : request.revision),
        weights_(request.weights),
        adapter_(request.adapter),
        check_before_weights_(request.check_before_weights),
        settings_(settings),
        cache_(settings.cache, model_) {
    if (!is_safe_relative_path(revision_)) fail("--revision '{}' is not a branch, tag or commit", revision_);
  }

  fs::path resolve() const {
    const std::string cached = cache_.commit_of(revision_);
    const std::string missing = cached.empty() ? "it" : first_missing_file(cache_.snapshot(cached));
    if (!missing.empty()) {
      if (!settings_.offline) return update(list(kListingTries, settings_.metadata_timeout));
      fail(
          "{} is not a folder, HF_HUB_OFFLINE forbids fetching its revision {}, and the cache in {} lacks {}",
          model_, revision_, settings_.cache.string(), missing);
    }
    const bool whole = adapter_ || has_every_text_file(cached);
    if (settings_.offline || (whole && is_commit(revision_))) return cache_.snapshot(cached);
    try {
      return update(list(1, whole ? kWholeCopyTimeout : kDoubtfulCopyTimeout));
    } catch (const Error& error) {
      log_message(LogLevel::kWarning, "using the cached commit {} of {}: {}", cached.substr(0, 8), model_,
                  error.what());
      return cache_.snapshot(cached);
    }
  }

 private:
  std::vector<std::string> adapter_files() const {
    std::vector<std::string> files{std::string(kAdapterConfigFile)};
    if (weights_) files.emplace_back(kAdapterWeightsFile);
    return files;
  }

  // Of those that no start can do without; empty when there is none.
  std::string first_missing_file(const fs::path& snapshot) const {
    if (adapter_) {
      for (const std::string& file : adapter_files()) {
        if (!is_file(snapshot / file)) return file;
      }
      return "";
    }
    // A repository may hold a tokenizer and nothing else.
    if (!is_file(snapshot / "config.json") && (weights_ || !is_file(snapshot / "tokenizer.json"))) {
      return "config.json";
    }
    if (!weights_ || is_file(snapshot / kWeightsFile)) return "";
    if (!is_file(snapshot / kWeightsIndexFile)) return std::string(kWeightsFile);
    for (const std::string& shard : shards_of(snapshot / kWeightsIndexFile)) {
      if (!is_file(snapshot / shard)) return shard;
    }
    return "";
  }

  // Another program may have filled the cache with only the files that it needed.
  bool has_every_text_file(const std::string& commit) const {
    return std::all_of(kTextFiles.begin(), kTextFiles.end(), [&](std::string_view file) {
      return is_file(cache_.snapshot(commit) / file) || cache_.known_absent(commit, file);
    });
  }

  Listing list(int tries, std::chrono::milliseconds timeout) const {
    HubClient client(settings_, model_);
    Listing listing;
    with_retries(tries, [&] { listing = client.list(revision_, timeout); });
    return listing;
  }

  fs::path update(const Listing& listing) const {
    const auto listed = [&](std::string_view file) {
      return std::binary_search(listing.files.begin(), listing.files.end(), file);
    };
    const auto download = [&](const std::vector<std::string>& files) {
      download_files(settings_, cache_, model_, listing.commit, files);
    };
    if (adapter_) {
      for (const std::string& file : adapter_files()) {
        if (!listed(file)) fail("{} has no {}", model_, file);
      }
      download(adapter_files());
      cache_.note_commit(revision_, listing.commit);
      return cache_.snapshot(listing.commit);
    }
    if (weights_ && !listed(kWeightsFile) && !listed(kWeightsIndexFile)) {
      refuse_missing_weights(model_, listing.files);
    }
    if (!listed("config.json") && (weights_ || !listed("tokenizer.json")))
      fail("{} has no config.json", model_);

    // The small files go first, so that a snapshot that has its weights has them too.
    const bool sharded = weights_ && !listed(kWeightsFile);
    std::vector<std::string> small_files;
    for (const std::string& file : listing.files) {
      if (std::find(kTextFiles.begin(), kTextFiles.end(), file) != kTextFiles.end() ||
          (file.starts_with("additional_chat_templates/") && file.ends_with(".jinja")) ||
          (sharded && file == kWeightsIndexFile)) {
        small_files.push_back(file);
      }
    }
    download(small_files);
    fs::path snapshot = cache_.snapshot(listing.commit);
    if (weights_ && check_before_weights_) check_before_weights_(snapshot);
    if (sharded) {
      download(shards_of(snapshot / kWeightsIndexFile));
    } else if (weights_) {
      download({std::string(kWeightsFile)});
    }

    for (const std::string_view file : kTextFiles) {
      if (!listed(file)) cache_.note_absent(listing.commit, file);
    }
    // Last, so that an interrupted update leaves the old commit in use.
    cache_.note_commit(revision_, listing.commit);
    return snapshot;
  }

  std::string model_;
  std::string revision_;
  bool weights_;
  bool adapter_;
  std::function<void(const fs::path&)> check_before_weights_;
  const HubSettings& settings_;
  ModelCache cache_;
};

}  // namespace

fs::path resolve_checkpoint(const CheckpointRequest& request) {
  std::error_code ignored;
  if (fs::is_directory(request.model, ignored)) {
    if (!request.revision.empty()) {
      log_message(LogLevel::kWarning, "--revision has no effect, since {} is a folder", request.model);
    }
    return request.model;
  }
  if (is_file(request.model)) {
    fail("{} is a file; name the folder that holds {}", request.model,
         request.adapter ? kAdapterConfigFile : "config.json");
  }
  if (!is_hub_name(request.model)) {
    fail("'{}' is neither a folder nor a hub name of the form owner/model", request.model);
  }
  HubSettings settings = HubSettings::from_environment();
  if (!request.download_dir.empty()) settings.cache = request.download_dir;
  return Resolver(request, settings).resolve();
}

}  // namespace katydid
