#include "checkpoint/hub/content_check.h"

#include <array>
#include <utility>

#include "base/log.h"
#include "base/shared_library.h"

namespace katydid {
namespace {

// OpenSSL's digests use the processor's SHA instructions, and the library comes with libcurl.
struct Crypto {
  SharedLibrary library{"libcrypto.so.3", "libcrypto.so.1.1"};
  void* (*create)() = nullptr;
  void (*destroy)(void*) = nullptr;
  const void* (*sha1)() = nullptr;
  const void* (*sha256)() = nullptr;
  int (*start)(void*, const void*) = nullptr;
  int (*update)(void*, const void*, size_t) = nullptr;
  int (*finish)(void*, unsigned char*, unsigned*) = nullptr;

  Crypto() {
    if (!library.loaded()) {
      log_line(LogLevel::kWarning, "OpenSSL is not installed, so downloads are checked by their size alone");
      return;
    }
    library.bind(create, "EVP_MD_CTX_new");
    library.bind(destroy, "EVP_MD_CTX_free");
    library.bind(sha1, "EVP_sha1");
    library.bind(sha256, "EVP_sha256");
    library.bind(start, "EVP_DigestInit");
    library.bind(update, "EVP_DigestUpdate");
    library.bind(finish, "EVP_DigestFinal");
  }
};

const Crypto& crypto() {
  static const Crypto instance;
  return instance;
}

}  // namespace

bool is_hexadecimal(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

ContentCheck::ContentCheck(std::string etag, std::optional<uint64_t> size) : etag_(std::move(etag)) {
  const bool git_object = size && is_hexadecimal(etag_, 40);
  if ((!git_object && !is_hexadecimal(etag_, 64)) || !crypto().library.loaded()) return;
  context_ = crypto().create();
  if (context_ != nullptr &&
      crypto().start(context_, git_object ? crypto().sha1() : crypto().sha256()) != 1) {
    crypto().destroy(std::exchange(context_, nullptr));  // the system's policy forbids this digest
  }
  if (git_object) add(formatted("blob {}{}", *size, '\0'));
}

ContentCheck::~ContentCheck() {
  if (context_ != nullptr) crypto().destroy(context_);
}

void ContentCheck::add(std::string_view bytes) {
  if (context_ != nullptr) crypto().update(context_, bytes.data(), bytes.size());
}

bool ContentCheck::matches() {
  if (context_ == nullptr) return true;
  std::array<unsigned char, 64> digest{};
  unsigned length = 0;
  crypto().finish(context_, digest.data(), &length);
  std::string text;
  for (unsigned index = 0; index < length; ++index) text += formatted("{:02x}", digest[index]);
  return text == etag_;
}

}  // namespace katydid
