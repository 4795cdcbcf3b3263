#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "base/error.h"
#include "text/unicode.h"

namespace katydid {
namespace {

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

Bpe::Bpe(const Setting& model, const Vocabulary& vocabulary, const StringList& merges)
    : vocabulary_(vocabulary),
      ignore_merges_(model["ignore_merges"].flag(false)),
      fuse_unknown_(model["fuse_unk"].flag(false)),
      merges_(std::bit_ceil(merges.size() + 1)),
      merges_into_itself_(vocabulary.id_limit()) {
  if (vocabulary.count() == 0) model["vocab"].refuse("must be an object of tokens and their ids");
  if (!model["merges"].is_list()) model["merges"].refuse("must be a list");
  if (model["dropout"] && model["dropout"].number() != 0) model["dropout"].refuse_as_unsupported();
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (model[affix] && !model[affix].text().empty()) model[affix].refuse_as_unsupported();
  }
  if (model["unk_token"]) unknown_ = model["unk_token"].text();

  const bool byte_fallback = model["byte_fallback"].flag(false);
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    byte_ids_[byte] = byte_fallback ? vocabulary.find(formatted("<0x{:02X}>", byte)).value_or(kNone) : kNone;
  }
  for (char32_t code = 0; code < letter_ids_.size(); ++code) {
    std::string letter;
    unicode::append(letter, code);
    letter_ids_[code] = vocabulary.find(letter).value_or(kNone);
  }

  const auto id_of = [&](std::string_view token) {
    const auto id = vocabulary.find(token);
    if (!id) model["merges"].refuse(formatted("needs the token \"{}\", which is not in model.vocab", token));
    return *id;
  };
  std::string joined;
  for (size_t index = 0; index < merges.size(); index += 2) {
    const int32_t left = id_of(merges[index]);
    const int32_t right = id_of(merges[index + 1]);
    joined.assign(merges[index]).append(merges[index + 1]);
    merges_[slot_for(left, right)] = {pack(left, right), static_cast<uint32_t>(index / 2), id_of(joined)};
  }
}

size_t Bpe::slot_for(int32_t left, int32_t right) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  const uint64_t pair = pack(left, right);
  const size_t mask = merges_.size() - 1;
  size_t slot = (pair * kGoldenRatio >> 36) & mask;
  while (merges_[slot].pair != pair && merges_[slot].pair != kNoPair) slot = (slot + 1) & mask;
  return slot;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  const auto whole = vocabulary_.find(word);
  if (whole && (ignore_merges_ || merges_into_itself_[*whole].load(std::memory_order_relaxed))) {
    ids.push_back(*whole);
    return;
  }
  const size_t first = ids.size();
  spell(word, ids);
  merge(ids, first);
  if (whole && ids.size() == first + 1 && ids.back() == *whole) {
    merges_into_itself_[*whole].store(true, std::memory_order_relaxed);
  }
}

// Appends a token for each character. Without an unknown token, a character that has none is dropped.
void Bpe::spell(std::string_view word, std::vector<int32_t>& ids) const {
  bool unknown_waits = false;
  for (size_t offset = 0; offset < word.size();) {
    const auto [code, size] = unicode::character_at(word, offset);
    const std::string_view character = word.substr(offset, size);
    offset += size;
    const int32_t id =
        code < letter_ids_.size() ? letter_ids_[code] : vocabulary_.find(character).value_or(kNone);
    if (id != kNone) {
      if (unknown_waits) ids.push_back(unknown_id());
      unknown_waits = false;
      ids.push_back(id);
    } else if (!spell_as_bytes(character, ids) && unknown_) {
      if (unknown_waits && !fuse_unknown_) ids.push_back(unknown_id());
      unknown_waits = true;
    }
  }
  if (unknown_waits) ids.push_back(unknown_id());
}

bool Bpe::spell_as_bytes(std::string_view character, std::vector<int32_t>& ids) const {
  for (const unsigned char byte : character) {
    if (byte_ids_[byte] == kNone) return false;
  }
  for (const unsigned char byte : character) ids.push_back(byte_ids_[byte]);
  return true;
}

// Not checked at load, since files often name an unknown token that they lack and never need.
int32_t Bpe::unknown_id() const {
  const std::string spelling = unknown_.value_or("");
  const auto id = vocabulary_.find(spelling);
  if (!id)
    fail("the text needs the token \"{}\", which tokenizer.json names as unk_token but lacks", spelling);
  return *id;
}

// Merges ids[first...] in place: lowest rank first, and leftmost among equals.
void Bpe::merge(std::vector<int32_t>& ids, size_t first) const {
  struct Link {
    int32_t previous;
    int32_t next;
    const Merge* merge;  // of this symbol with the next, or null
  };
  const auto count = static_cast<int32_t>(ids.size() - first);
  if (count < 2) return;
  int32_t* const symbols = &ids[first];
  std::vector<Link> links(count);
  std::vector<uint64_t> heap;  // rank and position; an entry is stale if its link has another merge by now
  heap.reserve(count);

  const auto look_up = [&](int32_t position) {
    Link& link = links[position];
    link.merge = nullptr;
    if (link.next == count) return;
    const Merge& found = merges_[slot_for(symbols[position], symbols[link.next])];
    if (found.pair == kNoPair) return;
    link.merge = &found;
    heap.push_back(pack(found.rank, position));
    std::push_heap(heap.begin(), heap.end(), std::greater<>());
  };
  for (int32_t position = 0; position < count; ++position) {
    links[position] = {position - 1, position + 1, nullptr};
    look_up(position);
  }

  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end(), std::greater<>());
    const uint64_t entry = heap.back();
    heap.pop_back();
    const auto position = static_cast<int32_t>(entry & UINT32_MAX);
    Link& link = links[position];
    if (link.merge == nullptr || link.merge->rank != entry >> 32) continue;
    symbols[position] = link.merge->result;
    Link& absorbed = links[link.next];
    absorbed.merge = nullptr;
    link.next = absorbed.next;
    if (link.next < count) links[link.next].previous = position;
    if (link.previous >= 0) look_up(link.previous);
    look_up(position);
  }

  size_t kept = 0;
  for (int32_t position = 0; position < count; position = links[position].next)
    symbols[kept++] = symbols[position];
  ids.resize(first + kept);
}

}  // namespace katydid
