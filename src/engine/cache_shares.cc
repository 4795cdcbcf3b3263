#include "engine/cache_shares.h"

#include <algorithm>
#include <cmath>

namespace katydid {
namespace {

// Window pages are planned for sequences of this length: a window for each, and another for what it leaves
// cached.
constexpr int32_t kUsualLength = 4096;
constexpr double kLeastWindowRatio = 0.1;

constexpr int64_t kLeastStates = 2;  // a snapshot, and the state that goes on from it
constexpr int64_t kMostStates = 1 << 20;
constexpr int32_t kMostStatesPerSlot = 4;
constexpr int32_t kStatesWorthHaving = 16;  // however few the slots
constexpr size_t kMostCpuStateBytes = size_t{1} << 30;

}  // namespace

CacheShares::CacheShares(const EngineOptions& options, const ModelFacts& facts, const Capacity& capacity,
                         bool on_gpu)
    : options_(options),
      on_gpu_(on_gpu),
      form_{.page_size = capacity.page_size, .share_prefixes = options.prefix_cache && !facts.bidirectional},
      page_bytes_(facts.state_bytes_per_token() * capacity.page_size),
      state_bytes_(facts.recurrent_state_bytes(capacity.draft_tokens)) {
  if (facts.draft) {
    page_bytes_ += size_of(on_gpu ? DType::kBFloat16 : DType::kFloat32) * facts.draft->carried_size *
                   capacity.attention_groups;
  }
  for (const LayerState& state : facts.states) form_.window = std::max(form_.window, state.window);
  if (form_.window == 0 || form_.window >= capacity.context) return;

  // Where every layer has a window the other pages take no memory, and so should not be what runs out.
  const bool all_slide = facts.window_bytes_per_token() == facts.state_bytes_per_token();
  const double length = std::max(kUsualLength, all_slide ? capacity.context : 0);
  ratio_ = options.window_cache_ratio.value_or(
      std::max(2.0 * form_.pages_in_window() * form_.page_size / length, kLeastWindowRatio));
  if (!has_window_pages()) return;
  window_page_bytes_ = facts.window_bytes_per_token() * capacity.page_size;
  page_bytes_ -= window_page_bytes_;
}

void CacheShares::favour_context(size_t bytes, int32_t context) {
  if (options_.window_cache_ratio || !has_window_pages()) return;
  const double per_page = static_cast<double>(bytes) / divide_up(context, form_.page_size);
  const double fitting =
      (per_page - static_cast<double>(page_bytes_)) / static_cast<double>(window_page_bytes_);
  ratio_ = std::min(ratio_, std::max(fitting, kLeastWindowRatio));
}

size_t CacheShares::token_bytes() const {
  const double bytes = static_cast<double>(page_bytes_) + ratio_ * static_cast<double>(window_page_bytes_);
  return std::max<size_t>(static_cast<size_t>(std::ceil(bytes / form_.page_size)), 1);
}

int32_t CacheShares::usual_states(size_t bytes) const {
  const size_t share = on_gpu_ ? bytes / 2 : std::min(bytes / 4, kMostCpuStateBytes);
  return static_cast<int32_t>(
      std::clamp(static_cast<int64_t>(share / state_bytes_), kLeastStates, kMostStates));
}

int32_t CacheShares::most_slots(size_t bytes) const {
  if (state_bytes_ == 0) return INT32_MAX;
  const int32_t states = options_.recurrent_states.value_or(usual_states(bytes));
  return form_.share_prefixes ? states * 2 / 3 : states;
}

int32_t CacheShares::states(size_t bytes, int32_t slots) const {
  if (state_bytes_ == 0) return 0;
  if (options_.recurrent_states) return *options_.recurrent_states;
  // Slots that were asked for may take more than the usual share.
  const int64_t for_slots = std::min<int64_t>(slots + 1 + (form_.share_prefixes ? slots / 2 : 0),
                                              static_cast<int64_t>(bytes / 4 * 3 / state_bytes_));
  const int64_t of_use =
      form_.share_prefixes ? std::max(kMostStatesPerSlot * slots, kStatesWorthHaving) : slots + 1;
  return static_cast<int32_t>(std::min(std::max<int64_t>(usual_states(bytes), for_slots), of_use));
}

// One prompt must be able to go at full pace.
int32_t CacheShares::least_window_pages(int32_t prefill_tokens) const {
  return has_window_pages() ? form_.pages_in_window() + divide_up(prefill_tokens, form_.page_size) : 0;
}

int64_t CacheShares::fitting_pages(size_t bytes, int32_t prefill_tokens) const {
  // The most for which `layout` fits, by bisection.
  int64_t low = 0;
  int64_t high = INT32_MAX / 2;
  while (low < high) {
    const int64_t middle = (low + high + 1) / 2;
    if (this->bytes(layout(static_cast<int32_t>(middle), 0, prefill_tokens)) <= bytes) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

CacheLayout CacheShares::layout(int32_t pages, int32_t states, int32_t prefill_tokens) const {
  CacheLayout layout = form_;
  layout.pages = pages;
  layout.states = states;
  if (has_window_pages()) {
    const auto share = static_cast<int32_t>(ratio_ * pages);
    layout.window_pages = std::min(pages, std::max(share, least_window_pages(prefill_tokens)));
  }
  return layout;
}

size_t CacheShares::bytes(const CacheLayout& layout) const {
  return page_bytes_ * layout.pages + window_page_bytes_ * layout.window_pages;
}

}  // namespace katydid
