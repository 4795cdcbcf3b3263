#include "cache/side_pool.h"

#include <numeric>
#include <utility>

#include "base/error.h"

namespace katydid {

SidePool::SidePool(int32_t pieces, int32_t tree_pages)
    : pieces_(pieces), attached_(pieces > 0 ? tree_pages : 0, kNone), free_(pieces), idle_(pieces) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int32_t SidePool::take() {
  KATYDID_CHECK(available() > 0);
  if (free_.empty()) drop(pieces_[idle_.oldest()].page);
  const int32_t piece = free_.back();
  free_.pop_back();
  pieces_[piece].holders = 1;
  return piece;
}

bool SidePool::attach(int32_t piece, int32_t page) {
  if (at(page) != kNone) return false;
  KATYDID_CHECK(!attached(piece));
  attached_[page] = piece;
  pieces_[piece].page = page;
  return true;
}

void SidePool::hold(int32_t piece) {
  if (pieces_[piece].holders++ == 0) idle_.remove(piece);
}

void SidePool::let_go(int32_t piece) {
  if (--pieces_[piece].holders > 0) return;
  if (attached(piece)) {
    idle_.add_newest(piece);
  } else {
    free_.push_back(piece);
  }
}

void SidePool::demote(int32_t page) {
  const int32_t piece = at(page);
  if (piece == kNone || held(piece)) return;
  idle_.remove(piece);
  idle_.add_oldest(piece);
}

void SidePool::drop(int32_t page) {
  if (at(page) == kNone) return;
  const int32_t piece = std::exchange(attached_[page], kNone);
  KATYDID_CHECK(!held(piece));
  pieces_[piece].page = kNone;
  idle_.remove(piece);
  free_.push_back(piece);
}

void SidePool::check(std::span<const int32_t> holders) const {
  std::vector<int32_t> listed(pieces_.size());
  for (const int32_t piece : free_) {
    KATYDID_CHECK(!attached(piece));
    ++listed[piece];
  }
  for (int32_t piece = idle_.oldest(); piece != IdleList::kNone; piece = idle_.newer_than(piece)) {
    KATYDID_CHECK(attached(piece) && ++listed[piece] == 1);
  }
  for (int32_t piece = 0; piece < size(); ++piece) {
    KATYDID_CHECK(pieces_[piece].holders == holders[piece] && listed[piece] == (held(piece) ? 0 : 1));
    KATYDID_CHECK(attached(piece) ? at(pieces_[piece].page) == piece : holders[piece] <= 1);
  }
}

}  // namespace katydid
