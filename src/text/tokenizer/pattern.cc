#include "text/tokenizer/pattern.h"

#include <algorithm>
#include <new>

#include "base/error.h"
#include "text/pcre2_support.h"
#include "text/tokenizer/regex_dialect.h"
#include "text/unicode.h"

namespace katydid {
namespace {

// Enough to go over a long run many times, and a quick end to backtracking that grows exponentially.
uint32_t step_limit(std::string_view text) {
  return static_cast<uint32_t>(std::min<size_t>(10'000'000 + 256 * text.size(), UINT32_MAX));
}

// What one thread needs for matching.
class Matcher {
 public:
  Matcher() {
    if (!data_ || !context_) throw std::bad_alloc();
    pcre2_jit_stack_assign(context_.get(), nullptr, stack_.get());
  }

  bool find(const pcre2_code* code, std::string_view text, size_t from, size_t& begin, size_t& end) {
    pcre2_set_match_limit(context_.get(), step_limit(text));
    // Checking the encoding again at every match would take quadratic time.
    const int status = pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                   PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    if (status == PCRE2_ERROR_NOMATCH) return false;
    if (status < 0)
      fail("a regular expression in tokenizer.json fails on this text: {}", pcre2_error_text(status));
    const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data_.get());
    begin = offsets[0];
    end = offsets[1];
    return true;
  }

 private:
  Pcre2Owned<pcre2_match_data> data_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Pcre2Owned<pcre2_match_context> context_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  // Address space only, until a repeated group needs it.
  Pcre2Owned<pcre2_jit_stack> stack_{pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr),
                                     pcre2_jit_stack_free};
};

}  // namespace

Pattern::Pattern(const Setting& setting) {
  if (setting.has("String")) {
    *this = literal(setting["String"].text());
    return;
  }
  const std::string& expression = setting["Regex"].text();
  try {
    *this = regex(expression);
  } catch (const Error& error) {
    setting["Regex"].refuse(formatted("is not supported: {}", error.what()));
  }
}

Pattern Pattern::literal(std::string text) {
  if (text.empty()) return regex("");
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view expression) {
  // \C matches one byte, and everything after this takes a match to be whole characters.
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  pcre2_code* code = compile_pcre2(oniguruma_to_pcre2(expression), kOptions);
  // Where this fails, as it does without executable memory, matching is interpreted.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Pattern pattern;
  pattern.code_ = Pcre2Owned<pcre2_code>(code, pcre2_code_free);
  return pattern;
}

void Pattern::for_each_match(std::string_view text, const std::function<void(size_t, size_t)>& visit) const {
  if (text.empty()) return;
  if (!code_) {
    for (size_t begin = 0; (begin = text.find(literal_, begin)) != std::string_view::npos;) {
      visit(begin, begin + literal_.size());
      begin += literal_.size();
    }
    return;
  }
  thread_local Matcher matcher;
  size_t last_end = std::string_view::npos;
  size_t begin = 0;
  size_t end = 0;
  for (size_t from = 0; matcher.find(code_.get(), text, from, begin, end);) {
    // An empty match that touches the one before does not count.
    if (end != last_end) visit(begin, end);
    if (end == text.size()) break;
    from = begin == end ? end + unicode::character_at(text, end).size : end;
    last_end = end;
  }
}

bool Pattern::occurs_in(std::string_view text) const {
  bool found = false;
  for_each_match(text, [&](size_t, size_t) { found = true; });
  return found;
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string result;
  size_t done = 0;
  for_each_match(text, [&](size_t begin, size_t end) {
    result.append(text.substr(done, begin - done)).append(replacement);
    done = end;
  });
  result.append(text.substr(done));
  return result;
}

}  // namespace katydid
