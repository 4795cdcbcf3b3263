#pragma once

#include <cstdint>
#include <vector>

#include "ops/batch.h"

namespace katydid {

// The part of a batch that one attention group attends to.
struct GroupBatch {
  // The group's sequences, tokens and tables, and the program. It may have no sequence. Its gathered_rows
  // say which row of the whole batch each token has.
  Batch batch;
  std::vector<int32_t> rows;  // for each token of the whole batch, its row here, or -1

  void take_from(const Batch& whole, int32_t group, int32_t page_size);
};

// The most tokens that any one group has.
int32_t most_group_tokens(const Batch& batch, int32_t groups);

}  // namespace katydid
