#include "text/tokenizer/tokenizer_file.h"

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"

namespace katydid {
namespace {

// Builds the JSON tree, but diverts the vocabulary and the merges into flat lists: an ordered object takes
// time quadratic in its size to fill.
class Reader final : public Json::json_sax_t {
 public:
  explicit Reader(std::string file) : file_(std::move(file)) {}

  TokenizerFile finish() {
    if (!root_->is_object()) fail("{} must hold a JSON object", file_);
    return {Setting(root_, file_), Vocabulary(std::move(spellings_), std::move(ids_)), std::move(merges_)};
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(number_unsigned_t value) override {
    if (place_ != Place::kVocabulary || value > Vocabulary::kMaxId) return add(value);
    spellings_.push_back(key_);
    ids_.push_back(static_cast<int32_t>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (place_ == Place::kMergePair) {
      merges_.push_back(value);
      return true;
    }
    if (place_ != Place::kMerges) return add(value);
    const std::string_view line = value;
    if (line.starts_with("#version")) return true;
    const size_t space = line.find(' ');
    if (space == std::string_view::npos || space != line.rfind(' ')) refuse_entry();
    merges_.push_back(line.substr(0, space));
    merges_.push_back(line.substr(space + 1));
    ++merge_count_;
    return true;
  }

  bool key(string_t& value) override {
    key_ = value;
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (open_.size() == 1) in_model_ = key_ == "model";
    const bool vocabulary = at_model_field("vocab");
    open(Json::object());
    if (vocabulary) place_ = Place::kVocabulary;
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (place_ == Place::kMerges) {
      place_ = Place::kMergePair;
      return true;
    }
    if (open_.size() == 1) in_model_ = false;
    const bool merges = at_model_field("merges");
    open(Json::array());
    if (merges) place_ = Place::kMerges;
    return true;
  }

  bool end_object() override { return close(); }

  bool end_array() override {
    if (place_ != Place::kMergePair) return close();
    if (merges_.size() != 2 * (merge_count_ + 1)) refuse_entry();
    ++merge_count_;
    place_ = Place::kMerges;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    const std::string_view message = error.what();
    fail("{} is not valid JSON: {}", file_, message.substr(message.find("] ") + 2, 200));
  }

 private:
  enum class Place : uint8_t { kTree, kVocabulary, kMerges, kMergePair };
  static constexpr size_t kMaxDepth = 128;

  bool at_model_field(std::string_view name) const { return in_model_ && open_.size() == 2 && key_ == name; }

  [[noreturn]] void refuse_entry() const {
    if (place_ == Place::kVocabulary) {
      fail("{}: model.vocab must give \"{}\" an id from 0 to {}", file_, key_, Vocabulary::kMaxId);
    }
    fail("{}: model.merges[{}] must be a pair of tokens", file_, merge_count_);
  }

  Json& next_value() {
    if (place_ != Place::kTree) refuse_entry();
    if (open_.empty()) return *root_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool add(Json value) {
    next_value() = std::move(value);
    return true;
  }

  void open(Json container) {
    if (open_.size() == kMaxDepth) fail("{} nests deeper than {} levels", file_, kMaxDepth);
    open_.push_back(&(next_value() = std::move(container)));
  }

  bool close() {
    open_.pop_back();
    place_ = Place::kTree;
    return true;
  }

  std::string file_;
  std::shared_ptr<Json> root_ = std::make_shared<Json>();
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Place place_ = Place::kTree;
  StringList spellings_;
  std::vector<int32_t> ids_;
  StringList merges_;
  size_t merge_count_ = 0;
};

}  // namespace

TokenizerFile read_tokenizer_file(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  if (!std::filesystem::exists(path)) {
    for (const char* other :
         {"tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model", "vocab.txt"}) {
      if (!std::filesystem::exists(folder / other)) continue;
      fail(
          "{} has {} but no tokenizer.json, which Katydid needs; transformers writes it with "
          "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
          folder.string(), other);
    }
  }
  const std::string text = read_text_file(path);
  if (text.starts_with("version https://git-lfs")) {
    fail("{} is only a Git LFS pointer; fetch its contents with `git lfs pull`", path.string());
  }
  Reader reader(path.string());
  Json::sax_parse(text, &reader);
  return reader.finish();
}

}  // namespace katydid
