#pragma once

#include <cstddef>
#include <string>

namespace katydid {

class TokenDecoder {
 public:
  struct State {
    bool started = false;
    size_t stripped = 0;
    std::string unfinished;
  };
};

}  // namespace katydid
