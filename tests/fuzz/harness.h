#pragma once

#include <ctime>
#include <string_view>
#include <vector>

#include "katydid/error.h"

namespace katydid::fuzz {

// Each target defines this. An exception that leaves it is a finding, unless it is a refusal: see `accepts`.
void test_input(std::string_view input);

// An input holds several texts, with this between them.
constexpr char kSeparator = '\x1E';

// Exactly `count` texts. Those that the input lacks are empty, and the last takes all that is left.
std::vector<std::string_view> sections(std::string_view input, size_t count);

// Reports a finding unless `holds`.
void require(bool holds, std::string_view property);

// Reports a finding if the error has no message, or blames Katydid instead of the input.
void check_refusal(const Error& error);

// Whether `work` ends without an Error.
template <typename Work>
bool accepts(const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    check_refusal(error);
    return false;
  }
}

// Reports a finding if the process takes more processor time than this while it lives.
class TimeLimit {
 public:
  explicit TimeLimit(int seconds) : end_(std::clock() + seconds * CLOCKS_PER_SEC) {}
  ~TimeLimit() { require(std::clock() < end_, "the work ends in time"); }
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;

 private:
  std::clock_t end_;
};

}  // namespace katydid::fuzz
