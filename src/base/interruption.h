#pragma once

#include <stop_token>

#include "base/error.h"

namespace katydid {

// Lets another thread call off the download or the loading that this one is doing. A thread that helps with
// such work copies the token from the one that started it.
inline thread_local std::stop_token interruption;

inline void check_interruption() {
  if (interruption.stop_requested()) fail("interrupted");
}

}  // namespace katydid
