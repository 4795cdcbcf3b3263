#include "base/json.h"

#include "base/error.h"
#include "base/file.h"

namespace katydid {
namespace {

constexpr int kMaxDepth = 128;

void check_depth(std::string_view text, std::string_view source) {
  int depth = 0;
  bool in_string = false;
  for (size_t index = 0; index < text.size(); ++index) {
    const char letter = text[index];
    if (in_string) {
      if (letter == '\\') ++index;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) {
      fail("{} nests deeper than {} levels", source, kMaxDepth);
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  check_depth(text, source);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    // The library's messages open with an identifier in brackets that tells a user nothing.
    const std::string_view message = error.what();
    fail("{} is not valid JSON: {}", source, message.substr(message.find("] ") + 2, 200));
  }
}

Json read_json_file(const std::filesystem::path& path) {
  return parse_json(read_text_file(path), path.string());
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace katydid
