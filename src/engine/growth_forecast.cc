#include "engine/growth_forecast.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace katydid {
namespace {

// A reply that may stop early is given room for half of what it may yet add, counting no more than this many
// tokens. Room for all of it would idle the cache, as most replies do stop early and they do not peak
// together; none would preempt at once.
constexpr int32_t kGrowthHorizon = 1024;
// Where fewer sequences than this fit, room for a whole reply would keep the others from their first token
// for too long, and they take turns instead.
constexpr int32_t kFewestToPlanFor = 16;

bool runs_to_its_limit(const Job& job) {
  const SamplingParameters& sampling = job.request.sampling;
  if (!sampling.max_tokens || job.grammar) return false;
  return sampling.min_tokens == *sampling.max_tokens ||
         (job.stop_tokens.empty() && sampling.stop.empty() && job.stop_patterns.empty());
}

}  // namespace

void GrowthForecast::add(const Sequence& sequence, int32_t common_pages, int32_t backlog,
                         int32_t retained_pages) {
  before_last_ = totals_;
  totals_.retained_pages += retained_pages;
  const Job& job = sequence.job();
  const int32_t length = sequence.length();
  const int32_t pages = divide_up(length, page_size_);
  const int32_t remaining = job.final_length - length;
  const bool known =
      runs_to_its_limit(job) && job.final_length <= int64_t{layout_.pages} * page_size_ / kFewestToPlanFor;
  const int32_t final_pages =
      divide_up(known ? job.final_length : length + std::min(remaining, kGrowthHorizon) / 2, page_size_);
  if (layout_.window_pages > 0) {
    // Those that it shares with others may stay held as it moves on to pages of its own.
    const PageTable& table = sequence.table();
    const int32_t reached = divide_up(length - backlog, page_size_);
    totals_.window_pages +=
        std::max(std::min(final_pages - reached, layout_.pages_in_window() - table.own_window_pages()), 0);
  }
  if (!known) {
    totals_.open_ended_pages += final_pages - pages;
    return;
  }
  // A token that is still being drawn may have no page yet.
  const int32_t held =
      sequence.running() ? std::min(static_cast<int32_t>(sequence.table().pages.size()), pages) : pages;
  totals_.known_pages += final_pages - held;
  courses_.push_back({.steps = remaining + backlog / prefill_tokens_ + 1,
                      .filled = length - 1 - (held - 1) * page_size_,
                      .freed_pages = held - common_pages});
  totals_.courses = courses_.size();
}

void GrowthForecast::undo() {
  totals_ = before_last_;
  courses_.resize(totals_.courses);
  if (sorted_.size() > courses_.size()) sorted_.clear();
}

bool GrowthForecast::fits(int64_t pages) {
  const int64_t left = pages - totals_.open_ended_pages;
  return left >= totals_.known_pages || (left >= 0 && left >= known_peak() + totals_.retained_pages);
}

bool GrowthForecast::fits_window(int64_t window_pages) const {
  return window_pages >=
         totals_.window_pages + std::min(divide_up(prefill_tokens_, page_size_), layout_.window_pages / 4);
}

// Demand rises by a token a step for each sequence and falls as one ends, so it peaks just before an end.
int64_t GrowthForecast::known_peak() {
  const auto longer = [](const Course& left, const Course& right) { return left.steps > right.steps; };
  const auto fresh = sorted_.insert(sorted_.end(), courses_.begin() + std::ssize(sorted_), courses_.end());
  std::sort(fresh, sorted_.end(), longer);
  std::inplace_merge(sorted_.begin(), fresh, sorted_.end(), longer);

  int64_t freed = 0;
  for (const Course& course : sorted_) freed += course.freed_pages;
  int64_t alive = 0;
  int64_t filled = 0;
  int64_t peak_tokens = 0;
  for (const Course& course : sorted_) {
    ++alive;
    filled += course.filled;
    freed -= course.freed_pages;
    peak_tokens = std::max(peak_tokens, alive * course.steps + filled - freed * page_size_);
  }
  return peak_tokens / page_size_;
}

}  // namespace katydid
