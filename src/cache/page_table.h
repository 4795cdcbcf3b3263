#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "cache/prefix_tree.h"
#include "cache/side_pool.h"

namespace katydid {

// Borders between pages at which a later sequence is likely to want to start, each as the pages before it.
struct Landmarks {
  int32_t start = 0;       // where this one did
  int32_t branch = 0;      // where it parts from what was cached
  int32_t prompt_end = 0;  // or a little before

  std::array<int32_t, 3> all() const { return {start, branch, prompt_end}; }
  bool has(int32_t border) const { return border == start || border == branch || border == prompt_end; }
};

// The recurrent states of one sequence. Its next step reads `source` and writes `target`, which is private.
// They differ while the source is a snapshot, or is waiting for its page to enter the tree and so become one.
struct StateUse {
  int32_t source = SidePool::kNone;
  int32_t target = SidePool::kNone;
  int32_t kept = 0;            // of the source's tentative tokens
  int32_t waiting_border = 0;  // of a source that waits, and otherwise 0
  int32_t last_border = 0;     // of the last snapshot that it left, or 0
};

// What one sequence holds of the cache.
struct PageTable {
  std::vector<int32_t> pages;
  // This many at the start are in the prefix tree, and must not be written. The rest are private.
  int32_t shared = 0;

  // For layers with a window, as far as they have been needed. Those before `window_start` are kNoPage.
  std::vector<int32_t> window;
  int32_t window_start = 0;
  StateUse state;
  Landmarks landmarks;

  // The window pages that it holds and did not find in the cache.
  int32_t own_window_pages() const {
    return static_cast<int32_t>(window.size()) - std::max(window_start, landmarks.start);
  }
};

}  // namespace katydid
