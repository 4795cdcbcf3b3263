#include "ops/adapter_ops.h"

namespace katydid {

void list_adapter_slots(const Batch& batch, RowSet rows, int32_t group, std::vector<int32_t>& slots) {
  slots.clear();
  int32_t end_row = 0;
  auto sampled = batch.sampling.begin();
  for (const BatchSequence& sequence : batch.sequences) {
    end_row += sequence.new_tokens;
    if (rows == RowSet::kLogits) {
      for (; sampled != batch.sampling.end() && sampled->token_row < end_row; ++sampled)
        slots.push_back(sequence.adapter);
    } else if (rows == RowSet::kTokens || sequence.group == group) {
      slots.insert(slots.end(), sequence.new_tokens, sequence.adapter);
    }
  }
}

}  // namespace katydid
