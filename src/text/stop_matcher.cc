#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace katydid {
namespace {

// In steps of matching, which take some tens of nanoseconds. Each piece earns credit and little can be saved,
// so that no reply holds up the thread that it shares with the others.
constexpr int64_t kCreditPerPiece = 1 << 13;
constexpr int64_t kMostCredit = 1 << 20;

size_t advance(std::string_view text, const std::vector<size_t>& fallback, size_t progress, char byte) {
  while (progress > 0 && (progress == text.size() || text[progress] != byte))
    progress = fallback[progress - 1];
  return text[progress] == byte ? progress + 1 : 0;
}

}  // namespace

StopMatcher::StopMatcher(std::vector<std::string> stops, bool keep_stop, std::vector<StopPattern> patterns)
    : patterns_(std::move(patterns)), keep_stop_(keep_stop), credit_(kMostCredit) {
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
  if (stopped() || piece.empty()) return {};
  match_strings(piece, may_stop);
  match_patterns(may_stop);
  if (match_) {
    text_.resize(std::max(sent_, keep_stop_ ? match_->end : match_->begin));
    return finish();
  }
  size_t end = text_.size();
  if (!keep_stop_) {
    for (const Stop& stop : stops_) end = std::min(end, text_.size() - stop.progress);
    for (const StopPattern& pattern : patterns_) end = std::min(end, pattern.earliest_start());
  }
  return release_up_to(end);
}

std::string StopMatcher::finish() {
  for (Stop& stop : stops_) stop.progress = 0;
  return release_up_to(text_.size());
}

void StopMatcher::match_strings(std::string_view piece, bool may_stop) {
  for (const char byte : piece) {
    text_ += byte;
    const std::string* longest = nullptr;
    for (Stop& stop : stops_) {
      stop.progress = advance(stop.text, stop.fallback, stop.progress, byte);
      if (stop.progress < stop.text.size()) continue;
      if (!may_stop) {
        stop.progress = stop.fallback.back();
      } else if (longest == nullptr || stop.text.size() > longest->size()) {
        longest = &stop.text;
      }
    }
    if (longest == nullptr) continue;
    // With `keep_stop`, its start may have been sent and forgotten.
    return consider({text_.size() - std::min(text_.size(), longest->size()), text_.size()}, *longest);
  }
}

void StopMatcher::match_patterns(bool may_stop) {
  credit_ = std::min(credit_ + kCreditPerPiece, kMostCredit);
  for (StopPattern& pattern : patterns_) {
    std::optional<StopPattern::Match> match = pattern.search(text_, credit_);
    while (match && !may_stop) match = pattern.search(text_, credit_);
    if (match) consider(*match, pattern.source());
  }
}

void StopMatcher::consider(StopPattern::Match match, const std::string& stop) {
  if (match_ && match_->begin <= match.begin) return;
  match_ = match;
  matched_stop_ = stop;
}

std::string StopMatcher::release_up_to(size_t end) {
  end = std::max(end, sent_);
  std::string released = text_.substr(sent_, end - sent_);
  if (patterns_.empty()) {
    text_.erase(0, end);
  } else {
    sent_ = end;
  }
  return released;
}

}  // namespace katydid
