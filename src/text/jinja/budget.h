#pragma once

#include <cstddef>

namespace katydid::jinja {

struct Limits {
  // A step is about one evaluated expression, one list item made, or 64 bytes of text handled.
  size_t steps = 20'000'000;
  size_t text_bytes = size_t{64} << 20;
  // Of expressions and statements under evaluation; one macro call takes a handful.
  size_t depth = 1500;
};

// Bounds the work of the rendering that runs on this thread while it lives. It is found through the thread so
// that every operation on values can pay without being handed it. With no budget alive, work is free.
class Budget {
 public:
  explicit Budget(const Limits& limits);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  static void spend(size_t steps);
  static void spend_on_text(size_t bytes) { spend(bytes / 64); }
  // Call before building a text that could be much larger than its sources.
  static void check_text_size(size_t bytes);

  // One step, and one level of recursion for as long as it lives.
  class Level {
   public:
    Level();
    ~Level();
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
  };

 private:
  Limits limits_;
  size_t steps_ = 0;
  size_t depth_ = 0;
};

}  // namespace katydid::jinja
