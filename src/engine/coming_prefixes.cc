#include "engine/coming_prefixes.h"

#include <algorithm>

namespace katydid {

bool next_page_is_coming(const Sequence& sequence, std::span<Sequence* const> prompts, size_t page_size) {
  const PrefixCursor cached = sequence.cached_prefix();
  const size_t begin = cached.pages * page_size;
  if (sequence.reusable_tokens().size() < begin + page_size) return false;
  const std::span<const int32_t> wanted = sequence.tokens().subspan(begin, page_size);
  return std::ranges::any_of(prompts, [&](const Sequence* other) {
    const PageTable& table = other->table();
    return other->group() == sequence.group() && table.shared == cached.pages &&
           other->tokens().size() >= begin + page_size &&
           (begin == 0 ? other->space() == sequence.space()
                       : table.pages[table.shared - 1] == cached.last_page) &&
           std::ranges::equal(wanted, other->tokens().subspan(begin, page_size));
  });
}

bool branch_is_coming(const Sequence& sequence, const PrefixMatch& match, std::span<Sequence* const> prompts,
                      size_t page_size) {
  if (std::ssize(match.pages) == match.branch) return false;
  const size_t length = match.branch * page_size;
  return std::ranges::any_of(prompts, [&](const Sequence* other) {
    const PageTable& table = other->table();
    return other->group() == sequence.group() && table.landmarks.branch == match.branch &&
           table.shared < match.branch && other->space() == sequence.space() &&
           std::ranges::equal(other->tokens().first(length), sequence.tokens().first(length));
  });
}

}  // namespace katydid
