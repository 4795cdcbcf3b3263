#include "engine/reply_masks.h"

#include <algorithm>
#include <vector>

namespace katydid {

void ReplyMasks::write(std::span<const int32_t> reply, int32_t drafts, std::span<uint32_t> masks) {
  const size_t words = masks.size() / (drafts + 1);
  for (size_t length = reply.size() - drafts; !masks.empty(); ++length) {
    const std::span<uint32_t> mask = masks.first(words);
    masks = masks.subspan(words);
    write_one(reply.first(length), mask);
    if (length < reply.size() && !mask_allows(mask.data(), reply[length])) break;
  }
  std::ranges::fill(masks, 0);
}

void ReplyMasks::write_one(std::span<const int32_t> reply, std::span<uint32_t> mask) {
  const bool complete = state_->allow_next(reply, mask);
  const auto allow = [&](int32_t token) { mask[token / 32] |= 1U << (token % 32); };
  const auto leaves_nothing = [&] {
    return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
  };
  // A stop token that the grammar takes as text ends the reply there, as a stop string would.
  std::vector<int32_t> stops;
  for (const int32_t token : job_.stop_tokens) {
    if (token < 0 || token / 32 >= std::ssize(mask)) continue;
    if (complete || mask_allows(mask.data(), token)) stops.push_back(token);
    mask[token / 32] &= ~(1U << (token % 32));
  }
  if (std::ssize(reply) >= job_.request.sampling.min_tokens || leaves_nothing())
    std::ranges::for_each(stops, allow);
  if (complete && leaves_nothing()) std::ranges::for_each(job_.end_tokens, allow);
}

}  // namespace katydid
