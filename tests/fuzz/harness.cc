#include "tests/fuzz/harness.h"

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

namespace katydid::fuzz {
namespace {

// Hides its comparisons from libFuzzer, which would put the words into an input for a message to quote.
__attribute__((no_sanitize("coverage"))) bool is_internal(std::string_view message) {
  constexpr std::string_view kWords = "internal error at ";
  size_t matched = 0;
  for (const char letter : message) {
    matched = letter == kWords[matched] ? matched + 1 : 0;
    if (matched == kWords.size()) return true;
  }
  return false;
}

}  // namespace

std::vector<std::string_view> sections(std::string_view input, size_t count) {
  std::vector<std::string_view> texts;
  while (texts.size() + 1 < count) {
    texts.push_back(input.substr(0, input.find(kSeparator)));
    input.remove_prefix(std::min(texts.back().size() + 1, input.size()));
  }
  texts.push_back(input);
  return texts;
}

void require(bool holds, std::string_view property) {
  if (holds) return;
  std::fprintf(stderr, "This does not hold: %.*s\n", static_cast<int>(property.size()), property.data());
  std::abort();
}

void check_refusal(const Error& error) {
  const std::string_view message = error.what();
  require(!message.empty(), "an error has a message");
  require(!is_internal(message), message);
}

}  // namespace katydid::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks these up by name.
extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  // libFuzzer's own limit is on the wall clock, which says little on a busy machine. This turns the shell's
  // limit on processor time into its signal to finish.
  std::signal(SIGXCPU, [](int) { std::raise(SIGUSR1); });
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  katydid::fuzz::test_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
