#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace katydid {
namespace {

size_t advance(std::string_view text, const std::vector<size_t>& fallback, size_t progress, char byte) {
  while (progress > 0 && (progress == text.size() || text[progress] != byte))
    progress = fallback[progress - 1];
  return text[progress] == byte ? progress + 1 : 0;
}

}  // namespace

StopMatcher::StopMatcher(std::vector<std::string> stops, bool keep_stop) : keep_stop_(keep_stop) {
  for (std::string& text : stops) {
    if (text.empty()) continue;
    std::vector<size_t> fallback(text.size());
    for (size_t index = 1; index < text.size(); ++index) {
      fallback[index] = advance(text, fallback, fallback[index - 1], text[index]);
    }
    stops_.push_back({std::move(text), std::move(fallback)});
  }
}

std::string StopMatcher::push(std::string_view piece, bool may_stop) {
  if (stopped()) return {};
  for (const char byte : piece) {
    held_ += byte;
    for (size_t index = 0; index < stops_.size(); ++index) {
      Stop& stop = stops_[index];
      stop.progress = advance(stop.text, stop.fallback, stop.progress, byte);
      if (stop.progress < stop.text.size()) continue;
      if (!may_stop) {
        stop.progress = stop.fallback.back();
      } else if (!stopped() || stop.text.size() > matched_stop().size()) {
        matched_ = index;
      }
    }
    if (stopped()) {
      if (!keep_stop_) held_.resize(held_.size() - matched_stop().size());
      return finish();
    }
  }
  if (keep_stop_) return std::exchange(held_, {});
  size_t tail = 0;
  for (const Stop& stop : stops_) tail = std::max(tail, stop.progress);
  std::string released = held_.substr(0, held_.size() - tail);
  held_.erase(0, released.size());
  return released;
}

std::string StopMatcher::finish() {
  for (Stop& stop : stops_) stop.progress = 0;
  return std::exchange(held_, {});
}

}  // namespace katydid
