#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace katydid {

// Whether `text` is exactly `digits` lower-case hexadecimal digits.
bool is_hexadecimal(std::string_view text, size_t digits);

// Checks a file against its ETag, which on the hub is the SHA-256 of a large file and the Git object id of a
// small one. Where the ETag is neither, or OpenSSL is not installed, any content matches.
class ContentCheck {
 public:
  ContentCheck(std::string etag, std::optional<uint64_t> size);
  ~ContentCheck();
  ContentCheck(const ContentCheck&) = delete;
  ContentCheck& operator=(const ContentCheck&) = delete;

  void add(std::string_view bytes);
  // To be called once, after the last byte.
  bool matches();

 private:
  std::string etag_;
  void* context_ = nullptr;
};

}  // namespace katydid
