#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/idle_list.h"

namespace katydid {

// Numbered pieces of memory that are scarcer than the prefix tree's pages, and are evicted apart from them:
// the pages of layers with a window, or recurrent states. A piece is free, private to one holder, or attached
// to a page of the tree, where others can find it. Whoever holds an attached piece must hold its page.
class SidePool {
 public:
  static constexpr int32_t kNone = -1;

  SidePool(int32_t pieces, int32_t tree_pages);

  int32_t size() const { return static_cast<int32_t>(pieces_.size()); }
  int32_t available() const { return static_cast<int32_t>(free_.size()) + idle_.size(); }
  // What is attached to a page of the tree, or kNone.
  int32_t at(int32_t page) const { return attached_.empty() ? kNone : attached_[page]; }
  bool attached(int32_t piece) const { return pieces_[piece].page != kNone; }
  bool held(int32_t piece) const { return pieces_[piece].holders > 0; }

  // A private piece, of which one must be available.
  int32_t take();
  // Offers a private piece, which the caller goes on holding. Does nothing if the page has one.
  bool attach(int32_t piece, int32_t page);
  void hold(int32_t piece);
  void let_go(int32_t piece);
  // Makes what is attached to the page the first to be evicted, unless it is held.
  void demote(int32_t page);
  // For a page that leaves the tree.
  void drop(int32_t page);

  // Throws unless the holders are these, by piece. Visits every piece.
  void check(std::span<const int32_t> holders) const;

 private:
  struct Piece {
    int32_t page = kNone;
    int32_t holders = 0;
  };

  std::vector<Piece> pieces_;
  std::vector<int32_t> attached_;  // by page
  std::vector<int32_t> free_;      // a stack, so that memory already touched is used again first
  IdleList idle_;
};

}  // namespace katydid
