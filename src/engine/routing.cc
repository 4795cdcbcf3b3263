#include "engine/routing.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

#include "base/random.h"

namespace katydid {
namespace {

// One more sequence adds a row to each step of a reply, which has about this many.
constexpr int64_t kTokensPerSequence = 128;

constexpr int32_t kLeastBlockTokens = 16;
constexpr int64_t kEntriesPerBlock = 4;
constexpr int64_t kMostEntries = 1 << 20;

}  // namespace

std::vector<int32_t> order_of_preference(std::span<const Destination> destinations) {
  std::vector<int32_t> order(destinations.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int32_t index) {
    const Destination& place = destinations[index];
    const int64_t cost = kTokensPerSequence * place.sequences + place.prompt_tokens - place.cached_tokens;
    // Where nothing else decides, the caches fill evenly.
    return std::tuple(place.full, cost, place.kept_tokens, index);
  });
  return order;
}

PrefixGuess::PrefixGuess(int64_t cache_tokens, int32_t page_size)
    : block_tokens_(std::max(page_size, kLeastBlockTokens)),
      capacity_(std::max<int64_t>(cache_tokens / static_cast<int64_t>(block_tokens_), 1)),
      entries_(std::min(capacity_ * kEntriesPerBlock, kMostEntries)) {}

std::vector<uint64_t> PrefixGuess::keys_of(std::string_view space, std::span<const int32_t> prompt) const {
  std::vector<uint64_t> keys;
  uint64_t key = std::hash<std::string_view>()(space);
  for (; prompt.size() >= block_tokens_; prompt = prompt.subspan(block_tokens_)) {
    const std::string_view block(reinterpret_cast<const char*>(prompt.data()),
                                 block_tokens_ * sizeof(int32_t));
    key = keys.emplace_back(random_bits(key, std::hash<std::string_view>()(block)));
  }
  return keys;
}

bool PrefixGuess::holds(uint64_t key) const {
  const Entry& entry = entries_[key % entries_.size()];
  return entry.key == key && clock_ - entry.noted_at < capacity_;
}

// A block vouches for those before it, which may have lost their places to others.
int64_t PrefixGuess::cached_tokens(std::span<const uint64_t> keys) const {
  while (!keys.empty() && !holds(keys.back())) keys = keys.first(keys.size() - 1);
  return static_cast<int64_t>(keys.size() * block_tokens_);
}

void PrefixGuess::note(std::span<const uint64_t> keys) {
  clock_ += std::ssize(keys) - cached_tokens(keys) / static_cast<int64_t>(block_tokens_);
  for (const uint64_t key : keys) entries_[key % entries_.size()] = {key, clock_};
}

}  // namespace katydid
