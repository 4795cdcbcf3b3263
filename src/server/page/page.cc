#include "server/page/page.h"

#include <random>

#include "base/format.h"

namespace katydid::server {
namespace {

constexpr const char* kMarkup =
#include "server/page/chat.html.inc"
    ;
constexpr const char* kStyle =
#include "server/page/chat.css.inc"
    ;
constexpr const char* kScript =
#include "server/page/chat.js.inc"
    ;

}  // namespace

HttpResponse chat_page() {
  std::random_device random;
  const std::string nonce = formatted("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
  // Trusted Types make the browser itself refuse any string that is assigned as markup.
  const std::string policy = formatted(
      "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; img-src data:; "
      "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
      "trusted-types 'none'",
      nonce);
  return {
      .body = formatted(R"({1}<style nonce="{0}">{2}</style><script nonce="{0}" type="module">{3}</script>)",
                        nonce, kMarkup, kStyle, kScript),
      .content_type = "text/html; charset=utf-8",
      .headers = {{"Content-Security-Policy", policy},
                  {"X-Content-Type-Options", "nosniff"},
                  {"Referrer-Policy", "no-referrer"},
                  {"Cache-Control", "no-store"}}};
}

}  // namespace katydid::server
