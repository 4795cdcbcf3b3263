#include "tests/models/given_selection.h"

#include "base/error.h"

namespace katydid::testing {

void GivenSelection::reserve(const Capacity& capacity) {
  page_size_ = capacity.page_size;
  ForwardingBackend::reserve(capacity);
}

void GivenSelection::launch(const Batch& batch, const Forward& forward) {
  batch_ = batch;
  indexers_run_ = 0;
  ForwardingBackend::launch(batch, forward);
  KATYDID_CHECK(indexers_run_ == sequences_.front().selections.size());
}

void GivenSelection::run(const LatentAttention& op) {
  ForwardingBackend::run(op);
  if (!op.indexer.present()) return;
  const int32_t top_k = op.shape.top_k;
  std::vector<int32_t> selection(batch_.tokens.size() * top_k);
  download(selection.data(), op.selection, selection.size() * sizeof(int32_t));
  int32_t* row = selection.data();
  for (size_t index = 0; index < pieces_.size(); ++index) {
    const ModelDriver::Piece& piece = pieces_[index];
    const std::vector<std::string>& expected = sequences_[piece.sequence].selections.at(indexers_run_);
    const int32_t* pages = &batch_.pages[batch_.sequences[index].first_page];
    for (int32_t position = piece.first; position < piece.first + std::ssize(piece.tokens); ++position) {
      if (position >= top_k) replace_row(expected.at(position - top_k), pages, {row, row + top_k});
      row += top_k;
    }
  }
  ++indexers_run_;
  upload(op.selection, selection.data(), selection.size() * sizeof(int32_t));
  LatentAttention again = op;
  again.indexer = {};
  ForwardingBackend::run(again);
}

void GivenSelection::replace_row(const std::string& expected, const int32_t* pages, std::span<int32_t> row) {
  std::vector<int32_t> theirs;
  size_t next = 0;
  for (int32_t position = 0; position < std::ssize(expected); ++position) {
    const int32_t slot = pages[position / page_size_] * page_size_ + position % page_size_;
    const char mark = expected[position];
    const bool by_them = mark == '#' || mark == '+';
    const bool by_us = next < row.size() && row[next] == slot;
    if (by_them) theirs.push_back(slot);
    if (by_us) ++next;
    if (by_us == by_them) continue;
    ++swaps_.all;
    if (mark == '#' || mark == '.') ++swaps_.far_from_cut_off;
  }
  // Otherwise ours were not all visible tokens in rising order.
  KATYDID_CHECK(next == row.size() && theirs.size() == row.size());
  std::copy(theirs.begin(), theirs.end(), row.begin());
}

}  // namespace katydid::testing
