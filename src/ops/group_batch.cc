#include "ops/group_batch.h"

#include <algorithm>

namespace katydid {

void GroupBatch::take_from(const Batch& whole, int32_t group, int32_t page_size) {
  batch.sequences.clear();
  batch.tokens.clear();
  batch.pages.clear();
  batch.gathered_rows.clear();
  batch.program = whole.program;
  rows.assign(whole.tokens.size(), -1);
  int32_t end_row = 0;
  for (BatchSequence sequence : whole.sequences) {
    end_row += sequence.new_tokens;
    if (sequence.group != group) continue;
    const int32_t pages = divide_up(sequence.past_tokens + sequence.new_tokens, page_size);
    for (int32_t* table : {&sequence.first_page, &sequence.window_pages}) {
      if (*table < 0) continue;
      const auto first = whole.pages.begin() + *table;
      *table = static_cast<int32_t>(batch.pages.size());
      batch.pages.insert(batch.pages.end(), first, first + pages);
    }
    batch.sequences.push_back(sequence);
    for (int32_t row = end_row - sequence.new_tokens; row < end_row; ++row) {
      rows[row] = static_cast<int32_t>(batch.tokens.size());
      batch.tokens.push_back(whole.tokens[row]);
      batch.gathered_rows.push_back(row);
    }
  }
}

int32_t most_group_tokens(const Batch& batch, int32_t groups) {
  std::vector<int32_t> tokens(groups);
  for (const BatchSequence& sequence : batch.sequences) tokens[sequence.group] += sequence.new_tokens;
  return std::ranges::max(tokens);
}

}  // namespace katydid
