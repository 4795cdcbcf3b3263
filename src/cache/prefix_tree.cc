#include "cache/prefix_tree.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/random.h"

namespace katydid {

PrefixTree::PrefixTree(int32_t pages, int32_t page_size)
    : page_size_(page_size),
      nodes_(pages),
      tokens_(nodes_.size() * page_size_),
      buckets_(std::bit_ceil(nodes_.size()), kNoPage),
      idle_(pages) {}

int32_t PrefixTree::find(const PrefixKey& key) const {
  for (int32_t page = buckets_[bucket_of(key)]; page != kNoPage; page = nodes_[page].next_in_bucket) {
    const PrefixKey stored = key_of(page);
    if (stored.parent == key.parent && (key.parent != kNoPage || stored.space == key.space) &&
        std::equal(key.tokens.begin(), key.tokens.end(), stored.tokens.begin())) {
      return page;
    }
  }
  return kNoPage;
}

void PrefixTree::insert(const PrefixKey& key, int32_t page) {
  KATYDID_CHECK(!contains(page) && key.tokens.size() == page_size_);
  int32_t& bucket = buckets_[bucket_of(key)];
  nodes_[page] = {.serial = ++insertions_, .parent = key.parent, .holders = 1, .next_in_bucket = bucket};
  bucket = page;
  std::copy(key.tokens.begin(), key.tokens.end(), &tokens_[page * page_size_]);
  if (key.parent == kNoPage) {
    spaces_.emplace(page, key.space);
  } else {
    ++nodes_[key.parent].children;
  }
}

void PrefixTree::hold(int32_t page) {
  if (nodes_[page].holders++ == 0) idle_.remove(page);
}

void PrefixTree::let_go(int32_t page) {
  if (--nodes_[page].holders == 0) idle_.add_newest(page);
}

int32_t PrefixTree::evict() {
  const int32_t page = idle_.oldest();
  KATYDID_CHECK(page != IdleList::kNone && nodes_[page].children == 0);
  idle_.remove(page);
  Node& node = nodes_[page];
  int32_t* link = &buckets_[bucket_of(key_of(page))];
  while (*link != page) link = &nodes_[*link].next_in_bucket;
  *link = node.next_in_bucket;
  if (node.parent == kNoPage) {
    spaces_.erase(page);
  } else {
    --nodes_[node.parent].children;
  }
  node = {};
  return page;
}

void PrefixTree::check() const {
  std::vector<int32_t> children(nodes_.size());
  int32_t unheld = 0;
  for (int32_t page = 0; page < std::ssize(nodes_); ++page) {
    const Node& node = nodes_[page];
    if (!contains(page)) continue;
    KATYDID_CHECK(find(key_of(page)) == page);
    unheld += node.holders == 0 ? 1 : 0;
    if (node.parent == kNoPage) continue;
    KATYDID_CHECK(contains(node.parent) && holders(node.parent) >= node.holders);
    ++children[node.parent];
  }
  for (size_t page = 0; page < nodes_.size(); ++page) KATYDID_CHECK(children[page] == nodes_[page].children);

  int32_t listed = 0;
  for (int32_t page = idle_.oldest(); page != IdleList::kNone; page = idle_.newer_than(page)) {
    KATYDID_CHECK(++listed <= unheld && contains(page) && holders(page) == 0);
    KATYDID_CHECK(children[page] == 0);  // it will be a leaf when its turn comes
    if (parent(page) != kNoPage) --children[parent(page)];
  }
  KATYDID_CHECK(listed == unheld && listed == idle_.size());
}

PrefixKey PrefixTree::key_of(int32_t page) const {
  PrefixKey key{.parent = parent(page), .tokens = {&tokens_[page * page_size_], page_size_}};
  if (key.parent == kNoPage) key.space = spaces_.at(page);
  return key;
}

size_t PrefixTree::bucket_of(const PrefixKey& key) const {
  const std::hash<std::string_view> hash;
  const std::string_view bytes(reinterpret_cast<const char*>(key.tokens.data()), key.tokens.size_bytes());
  const uint64_t place = key.parent == kNoPage ? hash(key.space) : static_cast<uint64_t>(key.parent);
  return random_bits(hash(bytes), place) & (buckets_.size() - 1);
}

}  // namespace katydid
