#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "base/format.h"

namespace katydid {

// "1, 2 or 4"
inline std::string alternatives(const std::set<int32_t>& numbers) {
  std::string text;
  for (const int32_t number : numbers)
    text += formatted("{}{}", text.empty() ? "" : number == *numbers.rbegin() ? " or " : ", ", number);
  return text;
}

}  // namespace katydid
