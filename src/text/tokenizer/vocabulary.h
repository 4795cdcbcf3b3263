#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace katydid {

// Many short strings in one allocation.
class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    offsets_.push_back(bytes_.size());
  }
  size_t size() const { return offsets_.size() - 1; }
  std::string_view operator[](size_t index) const {
    return {bytes_.data() + offsets_[index], offsets_[index + 1] - offsets_[index]};
  }

 private:
  std::string bytes_;
  std::vector<size_t> offsets_ = {0};
};

// Spellings and their ids. Flat, because a node for each of 150,000 tokens would be most of the load time.
class Vocabulary {
 public:
  // Tables are indexed by id, so a damaged one must not size them.
  static constexpr int32_t kMaxId = (1 << 24) - 1;

  // spellings[i] has ids[i]. Of two equal spellings the later wins.
  Vocabulary(StringList spellings, std::vector<int32_t> ids);

  std::optional<int32_t> find(std::string_view spelling) const;

  // The number of different spellings.
  int32_t count() const { return count_; }

  // One more than the largest id.
  int32_t id_limit() const { return id_limit_; }

  // Indexed by id, and empty where an id is unused.
  std::vector<std::string_view> spellings() const;

 private:
  static constexpr int32_t kFree = -1;

  size_t slot_for(std::string_view spelling) const;

  StringList spellings_;
  std::vector<int32_t> ids_;
  std::vector<int32_t> slots_;  // open addressing; each holds an index into spellings_
  int32_t count_ = 0;
  int32_t id_limit_ = 0;
};

}  // namespace katydid
