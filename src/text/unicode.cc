#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"

namespace katydid::unicode {
namespace {

using Codes = std::vector<utf8proc_int32_t>;

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == ' ' || code == 0x85 || code == 0xA0 || code == 0x1680 ||
         (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F ||
         code == 0x205F || code == 0x3000;
}

// The `tokenizers` library normalizes by Unicode 9, and so leaves alone the marks and variant forms added
// since. These ranges hold all of those, and nothing older that normalization touches.
constexpr std::pair<char32_t, char32_t> kAfterUnicode9[] = {
    {0x558, 0x558},     {0x58B, 0x58C},     {0x5C8, 0x5C9},     {0x7FD, 0x7FD},     {0x897, 0x8D3},
    {0x9FE, 0x9FE},     {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},
    {0x1ABF, 0x1AF0},   {0x1DF6, 0x1DFA},   {0x209D, 0x209F},   {0x32FF, 0x32FF},   {0xA7F1, 0xA7F4},
    {0xA82C, 0xA82C},   {0xAB69, 0xAB69},   {0x105C9, 0x107BF}, {0x10D24, 0x10F85}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11382, 0x113D0}, {0x1145E, 0x1145E}, {0x11839, 0x11A99}, {0x11D42, 0x11F42},
    {0x1611E, 0x1612F}, {0x16D63, 0x16FF1}, {0x1B123, 0x1B126}, {0x1CCD6, 0x1D128}, {0x1D250, 0x1D281},
    {0x1D6A6, 0x1D6A6}, {0x1DF95, 0x1DFFF}, {0x1E030, 0x1E6F5}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9}};

bool is_after_unicode_9(char32_t code) {
  const auto* range = std::partition_point(std::begin(kAfterUnicode9), std::end(kAfterUnicode9),
                                           [code](const auto& other) { return other.second < code; });
  return range != std::end(kAfterUnicode9) && range->first <= code;
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void decompose(std::string_view text, bool compatible, Codes& codes) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::array<utf8proc_int32_t, 18> parts{};  // U+FDFA has this many
  codes.clear();
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = character_at(text, offset);
    offset += size;
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                               parts.size(), options, nullptr);
    KATYDID_CHECK(count >= 0 && static_cast<size_t>(count) <= parts.size());
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  // utf8proc would order the marks too, but in time quadratic in the length of a run.
  const auto is_mark = [](auto code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin < 2) continue;
    std::stable_sort(begin, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
  }
}

void compose(Codes& codes) {
  // Some releases of utf8proc swallow this vowel after a Hangul syllable, so no call sees the two together.
  constexpr utf8proc_int32_t kJungseongOYae = 0x11A7;
  constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  size_t kept = 0;
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kJungseongOYae);
    const auto count = utf8proc_normalize_utf32(&*begin, end - begin, kOptions);
    for (auto code = begin; code != begin + count; ++code) codes[kept++] = *code;
    begin = end;
  }
  codes.resize(kept);
}

}  // namespace

Prefix scan_prefix(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Prefix::Kind::kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Prefix::Kind::kInvalid, 1};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes above U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t index = 1; index < size; ++index, low = 0x80, high = 0xBF) {
    if (index == bytes.size()) return {Prefix::Kind::kUnfinished, index};
    const auto byte = static_cast<unsigned char>(bytes[index]);
    if (byte < low || byte > high) return {Prefix::Kind::kInvalid, index};
  }
  return {Prefix::Kind::kCharacter, size};
}

size_t find_invalid(std::string_view bytes) {
  for (size_t offset = 0; offset < bytes.size();) {
    const Prefix prefix = scan_prefix(bytes.substr(offset));
    if (prefix.kind != Prefix::Kind::kCharacter) return offset;
    offset += prefix.size;
  }
  return std::string_view::npos;
}

void append(std::string& text, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t leading_space(std::string_view text) {
  size_t end = 0;
  while (end < text.size()) {
    const auto [code, size] = character_at(text, end);
    if (!is_space(code)) break;
    end += size;
  }
  return end;
}

size_t trailing_space(std::string_view text) {
  size_t begin = text.size();
  while (begin > 0) {
    const auto [code, size] = character_before(text, begin);
    if (!is_space(code)) break;
    begin -= size;
  }
  return text.size() - begin;
}

std::string normalized(std::string_view text, Form form) {
  std::string result;
  result.reserve(text.size());
  Codes codes;
  size_t done = 0;
  const auto normalize_up_to = [&](size_t end) {
    const std::string_view run = text.substr(done, end - done);
    done = end;
    if (run.size() <= 1) {
      result += run;
      return;
    }
    decompose(run, form == Form::kNfkc || form == Form::kNfkd, codes);
    if (form == Form::kNfc || form == Form::kNfkc) compose(codes);
    for (const auto code : codes) append(result, code);
  };
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = character_at(text, offset);
    // ASCII never combines with what is before it.
    if (code < 0x80) {
      normalize_up_to(offset);
    } else if (is_after_unicode_9(code)) {
      normalize_up_to(offset);
      result += text.substr(offset, size);
      done += size;
    }
    offset += size;
  }
  normalize_up_to(text.size());
  return result;
}

std::string lowercase(std::string_view text) {
  std::string result;
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = character_at(text, offset);
    offset += size;
    append(result, utf8proc_tolower(static_cast<utf8proc_int32_t>(code)));
    if (code == U'İ') append(result, 0x307);  // the one letter whose lower case is two characters
  }
  return result;
}

}  // namespace katydid::unicode
