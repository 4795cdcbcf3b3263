#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cache/idle_list.h"

namespace katydid {

inline constexpr int32_t kNoPage = -1;

// One step down the tree: a page's worth of tokens, after `parent` or at the start of a namespace.
struct PrefixKey {
  std::string_view space;  // matters only without a parent
  int32_t parent = kNoPage;
  std::span<const int32_t> tokens;
};

// A radix tree over token sequences in which every node is one full page, named by that page's number. No
// operation's cost grows with the size of the tree.
//
// Whoever holds a page must hold its ancestors, and let go of the page before them. The idle page that has
// waited longest is then always a leaf, which is what makes eviction a single step.
class PrefixTree {
 public:
  PrefixTree(int32_t pages, int32_t page_size);

  // kNoPage when there is none.
  int32_t find(const PrefixKey& key) const;
  // Adds a page under a key that is not there yet. The caller holds it.
  void insert(const PrefixKey& key, int32_t page);
  void hold(int32_t page);
  void let_go(int32_t page);
  // Removes the least recently used idle page, of which there must be one, and returns it.
  int32_t evict();

  bool contains(int32_t page) const { return serial(page) != 0; }
  int32_t holders(int32_t page) const { return nodes_[page].holders; }
  int32_t parent(int32_t page) const { return nodes_[page].parent; }
  // Differs each time that a page enters the tree, and is 0 while it is out.
  uint64_t serial(int32_t page) const { return nodes_[page].serial; }
  int32_t idle_pages() const { return idle_.size(); }

  // Throws if the tree is not sound. Visits every page.
  void check() const;

 private:
  struct Node {
    uint64_t serial = 0;
    int32_t parent = kNoPage;
    int32_t children = 0;
    int32_t holders = 0;
    int32_t next_in_bucket = kNoPage;
  };

  PrefixKey key_of(int32_t page) const;
  size_t bucket_of(const PrefixKey& key) const;

  size_t page_size_;
  std::vector<Node> nodes_;
  std::vector<int32_t> tokens_;                      // [page, page_size]
  std::unordered_map<int32_t, std::string> spaces_;  // of the pages that have no parent
  std::vector<int32_t> buckets_;                     // every node's children, in one chained hash table
  IdleList idle_;
  uint64_t insertions_ = 0;
};

}  // namespace katydid
