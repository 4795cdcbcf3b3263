#include "text/stop_pattern.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/error.h"
#include "text/pcre2_support.h"

namespace katydid {
namespace {

// Passing over this many bytes of text, or of a character class, counts as one step.
constexpr size_t kBytesPerStep = 16;
constexpr uint32_t kHeapKibibytes = 4096;

// PCRE2's own limit starts afresh at each position and misses the runs that a repeat passes over, so a
// callout before each item of the pattern counts the work instead.
struct Meter {
  std::string_view source;
  bool has_back_references = false;
  int64_t credit = 0;
  size_t position = 0;
  size_t item_weight = 1;

  static int charge(pcre2_callout_block* block, void* context) {
    Meter& meter = *static_cast<Meter*>(context);
    const size_t position = block->current_position;
    size_t bytes = position > meter.position ? position - meter.position : 0;
    // These can read far and then fail, which leaves no trace in the position.
    const std::string_view item = meter.source.substr(block->pattern_position, block->next_item_length);
    if (meter.has_back_references || item.find('{') != std::string_view::npos) {
      bytes += block->subject_length - position;
    }
    const size_t item_weight = 1 + item.size() / kBytesPerStep;
    meter.credit -=
        static_cast<int64_t>((1 + bytes / kBytesPerStep) * std::max(meter.item_weight, item_weight));
    meter.position = position;
    meter.item_weight = item_weight;
    return meter.credit < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
  }
};

}  // namespace

StopPattern::StopPattern(std::string source) : source_(std::move(source)) {
  // \C matches one byte, and would cut a character in two.
  pcre2_code* code = compile_pcre2(
      source_, PCRE2_UTF | PCRE2_UCP | PCRE2_ALT_CIRCUMFLEX | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT);
  code_ = Pcre2Owned<pcre2_code>(code, pcre2_code_free);
  uint32_t highest_reference = 0;
  pcre2_pattern_info(code, PCRE2_INFO_BACKREFMAX, &highest_reference);
  has_back_references_ = highest_reference > 0;
}

size_t StopPattern::compiled_bytes() const {
  size_t bytes = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_SIZE, &bytes);
  return bytes;
}

std::optional<StopPattern::Match> StopPattern::search(std::string_view text, int64_t& credit) {
  thread_local const Pcre2Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr),
                                                       pcre2_match_data_free);
  thread_local const Pcre2Owned<pcre2_match_context> context(pcre2_match_context_create(nullptr),
                                                             pcre2_match_context_free);
  if (!data || !context) throw std::bad_alloc();
  Meter meter{source_, has_back_references_, credit - 1, from_};
  pcre2_set_callout(context.get(), Meter::charge, &meter);
  pcre2_set_heap_limit(context.get(), kHeapKibibytes);
  // A soft partial match is reported only where there is no whole one, and tells what must be held back.
  const uint32_t options =
      PCRE2_PARTIAL_SOFT | PCRE2_NO_UTF_CHECK | (from_ == last_match_end_ ? PCRE2_NOTEMPTY_ATSTART : 0);
  const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from_,
                                 options, data.get(), context.get());
  credit = meter.credit;

  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data.get());
  if (status >= 0) {
    from_ = last_match_end_ = offsets[1];
    return Match{std::min(offsets[0], offsets[1]), offsets[1]};
  }
  if (status != PCRE2_ERROR_NOMATCH && status != PCRE2_ERROR_PARTIAL) {
    fail("stop_regex {} is too costly to match against this reply: {}", source_, pcre2_error_text(status));
  }
  from_ = status == PCRE2_ERROR_PARTIAL ? offsets[0] : text.size();
  return std::nullopt;
}

}  // namespace katydid
