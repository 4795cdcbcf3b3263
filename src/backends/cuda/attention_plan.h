#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/backend.h"

namespace katydid::cuda {

// A prefill tile has a row for each of its tokens and each query head of one key head.
inline constexpr int32_t kPrefillTileRows = 128;

// Up to this many new tokens, a sequence's attention runs as so many decodes.
inline constexpr int32_t kMostTokensToDecode = 8;
inline constexpr int32_t kDecodeBlocksPerMultiprocessor = 3;
// Smaller shares of the keys, and more of them, cost more to merge than they save.
inline constexpr int64_t kFewestDecodeKeys = 128;
inline constexpr int64_t kMostDecodeSplits = 64;
inline constexpr int64_t kFewestPrefillKeys = 512;
inline constexpr int64_t kMostPrefillSplits = 8;
// What stays in L2 while every multiprocessor reads it.
inline constexpr int64_t kCachedBytes = 20 << 20;

// What may differ between the steps that share one list of launches.
enum class StepForm : uint8_t {
  kExact,   // nothing: the step is not a graph
  kDecode,  // all but its shape; every sequence brings one token
  kDrafts,  // all but its shape; every sequence brings one token and perhaps drafts
  kMixed,   // all but its shape; it has no more sequences than the shape has logit rows
};

// The attention of consecutive tokens of one sequence over one of `splits` equal shares of their keys. The
// splits of the same tokens are neighbours in their list.
struct alignas(16) AttentionWork {
  int32_t token_row = 0;
  int32_t position = 0;
  int32_t first_page = 0;
  int32_t length = 0;  // of the sequence
  int32_t tokens = 0;  // 0 in padding
  int32_t split = 0;
  int32_t splits = 0;
  int32_t first_partial = 0;  // where the results of its splits meet
};

// What a kernel in a graph cannot take from its arguments.
struct WorkSummary {
  int32_t count = 0;  // without padding
  // The list is gone through for so many key heads at a time, so that their keys stay in L2.
  int32_t heads_together = INT32_MAX;
};

// Lists a step's attention: single tokens, which are bound by reading the cache, and tiles of tokens, which
// are bound by arithmetic. Keys are split only where that fills the GPU.
class AttentionPlanner {
 public:
  struct List {
    std::vector<AttentionWork> works;
    WorkSummary summary;
  };

  // With `deterministic`, no keys are split.
  AttentionPlanner(int32_t multiprocessors, const Capacity& capacity, bool deterministic = false);

  // In a graph's form, each list is padded to a length that depends on the shape alone.
  void plan(const Batch& batch, StepShape shape, StepForm form);

  const List& decodes() const { return decodes_; }
  const List& prefills() const { return prefills_; }
  int32_t tile_tokens() const { return tile_tokens_; }

  // Bounds for a step of so many tokens.
  int32_t most_decodes(int32_t tokens) const;
  int32_t most_prefills(int32_t tokens) const { return tokens + wanted_prefills_; }
  // The most results that splits can leave.
  int32_t most_decode_partials() const { return 2 * wanted_decodes_; }
  int32_t most_prefill_partials() const { return wanted_prefills_; }

 private:
  void split_decodes();
  void split_prefills();

  bool deterministic_;
  int32_t tile_tokens_ = kPrefillTileRows;
  int32_t key_bytes_ = 1;  // of one head's key and value
  // How many pieces of work, each a block for every key head, run at once.
  int32_t wanted_decodes_;
  int32_t wanted_prefills_;
  std::vector<AttentionWork> whole_decodes_;
  std::vector<AttentionWork> whole_prefills_;
  List decodes_;
  List prefills_;
};

}  // namespace katydid::cuda
