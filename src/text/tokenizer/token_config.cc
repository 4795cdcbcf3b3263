#include "text/tokenizer/token_config.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "text/default_tokens.h"

namespace katydid {
namespace {

using Settings = std::map<std::string, Setting>;

// In the order in which transformers gives them ids, where they have none.
constexpr std::string_view kRoles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

std::string read_family(const std::filesystem::path& folder, const Setting& config) {
  Setting name = config["tokenizer_class"];
  if (!name) name = Setting::read_optional(folder / "config.json")["model_type"];
  return name.is_text() ? std::string(name.text()) : "";
}

std::map<int32_t, AddedToken> read_numbered(const Setting& tokens) {
  std::map<int32_t, AddedToken> result;
  for (const auto& [key, token] : tokens.members()) {
    int32_t id = 0;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, id).ptr != end) token.refuse("must have a token id as its key");
    result.emplace(id, AddedToken(token, false));
  }
  return result;
}

// Every special token that the settings name, with a standard role or not.
std::vector<Setting> named_special_tokens(const Settings& settings) {
  std::vector<Setting> tokens;
  for (const auto& [key, value] : settings) {
    if (key.ends_with("_token") && (value.is_text() || value.has("content"))) tokens.push_back(value);
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    const auto found = settings.find(key);
    if (found == settings.end()) continue;
    if (found->second.is_list()) {
      for (const Setting& token : found->second.items()) tokens.push_back(token);
    } else {
      for (const auto& [role, token] : found->second.members()) tokens.push_back(token);
    }
  }
  return tokens;
}

// The oldest list of added tokens, which has ids but no flags.
std::map<int32_t, AddedToken> read_bare_tokens(const Setting& ids, const Settings& settings) {
  std::set<std::string> special;
  for (const Setting& token : named_special_tokens(settings)) {
    if (token) special.insert(AddedToken(token, true).content);
  }
  std::map<int32_t, AddedToken> result;
  for (const auto& [content, id] : ids.members())
    result.emplace(id.count(), AddedToken(content, special.contains(content)));
  return result;
}

}  // namespace

TokenConfig::TokenConfig(const std::filesystem::path& folder, const TokenizerFile& file)
    : vocabulary_(file.vocabulary), next_id_(file.vocabulary.count()) {
  const Setting config = Setting::read_optional(folder / "tokenizer_config.json");
  const Setting clean_up = config["clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"];
  if (clean_up.flag(false) && config["clean_up_tokenization_spaces"].flag(false))
    clean_up.refuse_as_unsupported();
  splits_special_tokens_ = config["split_special_tokens"].flag(false);

  for (const Setting& token : file.root["added_tokens"].items()) add(AddedToken(token, false));

  Settings settings;
  for (const auto& [key, value] : config.members()) settings.insert_or_assign(key, value);
  if (config.has("added_tokens_decoder")) {
    for (auto& [id, token] : read_numbered(config["added_tokens_decoder"])) add(std::move(token));
  } else {
    for (const auto& [key, value] : Setting::read_optional(folder / "special_tokens_map.json").members()) {
      settings.insert_or_assign(key, value);
    }
    for (auto& [id, token] :
         read_bare_tokens(Setting::read_optional(folder / "added_tokens.json"), settings)) {
      if (!index_of_.contains(token.content)) add(std::move(token));
    }
  }

  for (const std::string_view role : kRoles) {
    std::optional<int32_t> id;
    if (const auto found = settings.find(std::string(role)); found != settings.end()) {
      id = add_special(found->second);
    } else if (role == "bos_token" || role == "eos_token") {
      for (const DefaultToken& token : default_tokens(read_family(folder, config))) {
        if (token.role == role) id = find(token.content);
      }
    }
    if (role == "bos_token") bos_id_ = id;
    if (role == "eos_token") eos_id_ = id;
  }
  for (const Setting& token : named_special_tokens(settings)) add_special(token);
}

std::optional<int32_t> TokenConfig::find(std::string_view content) const {
  const auto found = index_of_.find(content);
  return found == index_of_.end() ? vocabulary_.find(content) : added_[found->second].id;
}

// The ids written beside added tokens are disregarded, as the `tokenizers` library disregards them: a token
// keeps the id that it has, or takes the next.
void TokenConfig::add(AddedToken token) {
  if (token.content.empty()) return;
  token.id = find(token.content).value_or(next_id_);
  next_id_ = std::max(next_id_, token.id + 1);
  const auto [found, is_new] = index_of_.try_emplace(token.content, added_.size());
  if (is_new) {
    added_.push_back(std::move(token));
  } else {
    token.special = token.special || added_[found->second].special;
    added_[found->second] = std::move(token);
  }
}

std::optional<int32_t> TokenConfig::add_special(const Setting& token) {
  if (!token) return std::nullopt;
  const AddedToken special(token, true);
  if (!index_of_.contains(special.content)) add(special);
  return find(special.content);
}

}  // namespace katydid
