#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "katydid/error.h"

namespace katydid {

template <typename Object>
using Pcre2Owned = std::unique_ptr<Object, void (*)(Object*)>;

inline std::string pcre2_error_text(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The caller frees the result. Throws an Error with PCRE2's complaint.
inline pcre2_code* compile_pcre2(const std::string& expression, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                                   options, &error, &offset, nullptr);
  if (code == nullptr) throw Error(pcre2_error_text(error));
  return code;
}

}  // namespace katydid
