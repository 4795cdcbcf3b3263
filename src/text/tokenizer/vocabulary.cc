#include "text/tokenizer/vocabulary.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace katydid {

Vocabulary::Vocabulary(StringList spellings, std::vector<int32_t> ids)
    : spellings_(std::move(spellings)),
      ids_(std::move(ids)),
      slots_(std::bit_ceil(2 * ids_.size() + 1), kFree) {
  for (size_t entry = 0; entry < ids_.size(); ++entry) {
    int32_t& slot = slots_[slot_for(spellings_[entry])];
    if (slot == kFree) ++count_;
    slot = static_cast<int32_t>(entry);
    id_limit_ = std::max(id_limit_, ids_[entry] + 1);
  }
}

size_t Vocabulary::slot_for(std::string_view spelling) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(spelling) & mask;
  while (slots_[slot] != kFree && spellings_[slots_[slot]] != spelling) slot = (slot + 1) & mask;
  return slot;
}

std::optional<int32_t> Vocabulary::find(std::string_view spelling) const {
  const int32_t entry = slots_[slot_for(spelling)];
  if (entry == kFree) return std::nullopt;
  return ids_[entry];
}

std::vector<std::string_view> Vocabulary::spellings() const {
  std::vector<std::string_view> result(id_limit_);
  for (size_t entry = 0; entry < ids_.size(); ++entry) result[ids_[entry]] = spellings_[entry];
  return result;
}

}  // namespace katydid
