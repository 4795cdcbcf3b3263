#include "base/json.h"

#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "base/file.h"

namespace katydid {
namespace {

constexpr size_t kMaxDepth = 128;

// Builds a value from the parser's events. The library's own builder searches an ordered object for each new
// key, which takes minutes for one with a few hundred thousand.
class Builder final : public Json::json_sax_t {
 public:
  explicit Builder(std::string_view source) : source_(source), open_(1) {}

  Json result() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*count*/) override { return open(); }
  bool start_object(size_t /*count*/) override { return open(); }
  bool end_array() override { return add(close().values); }

  bool key(string_t& name) override {
    open_.back().keys.push_back(name);
    return true;
  }

  // A repeated key keeps its first place and its last value, as in Python.
  bool end_object() override {
    Container members = close();
    Json::object_t object;
    object.reserve(members.keys.size());
    std::unordered_map<std::string_view, Json*> places;
    for (size_t index = 0; index < members.keys.size(); ++index) {
      Json*& place = places[members.keys[index]];
      if (place == nullptr) place = &object.emplace_back(members.keys[index], nullptr).second;
      *place = std::move(members.values[index]);
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    // The library's messages open with an identifier in brackets that tells a user nothing.
    const std::string_view message = error.what();
    fail("{} is not valid JSON: {}", source_, message.substr(message.find("] ") + 2, 200));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool add(Json value) {
    open_.back().values.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > kMaxDepth) fail("{} nests deeper than {} levels", source_, kMaxDepth);
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  std::string_view source_;
  std::vector<Container> open_;  // the first holds the result
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  Builder builder(source);
  KATYDID_CHECK(Json::sax_parse(text, &builder));
  return builder.result();
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.string());
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace katydid
