#pragma once

#include <cstdint>
#include <vector>

#include "engine/sequence.h"

namespace katydid {

// How many pages the running sequences will come to need beyond those that they have, which is the room that
// admission must leave.
class GrowthForecast {
 public:
  GrowthForecast(const CacheLayout& layout, int32_t prefill_tokens)
      : layout_(layout), page_size_(layout.page_size), prefill_tokens_(prefill_tokens) {}

  // The sequence has, or is about to have, pages for its whole length. Others hold `common_pages` of those
  // too, and `backlog` tokens are yet to be computed. It keeps `retained_pages` that were counted as
  // another's alone.
  void add(const Sequence& sequence, int32_t common_pages, int32_t backlog, int32_t retained_pages = 0);
  // Takes back the last `add`.
  void undo();
  bool fits(int64_t pages);
  // With room besides for the chunks of prompts that are under way.
  bool fits_window(int64_t window_pages) const;

 private:
  // Of a sequence that nothing but its limit can end.
  struct Course {
    int32_t steps = 0;   // until it ends
    int32_t filled = 0;  // how far into its last page it is
    int32_t freed_pages = 0;
  };

  struct Totals {
    int64_t open_ended_pages = 0;
    int64_t known_pages = 0;  // if none of them ended before the others
    int64_t retained_pages = 0;
    int64_t window_pages = 0;
    size_t courses = 0;
  };

  int64_t known_peak();

  CacheLayout layout_;
  int32_t page_size_;
  int32_t prefill_tokens_;
  Totals totals_;
  Totals before_last_;
  std::vector<Course> courses_;
  std::vector<Course> sorted_;  // the first so many of those, longest first
};

}  // namespace katydid
