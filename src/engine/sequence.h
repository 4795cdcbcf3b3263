#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cache/paged_cache.h"
#include "engine/job.h"
#include "engine/reply_masks.h"

namespace katydid {

struct DraftCounts {
  int32_t verifications = 0;
  int32_t drafted = 0;
  int32_t accepted = 0;
  int32_t rejections = 0;  // verifications that ended at a wrong draft
};

// What a step did for one sequence, or for one of the tokens that it gave it.
struct SequenceUpdate {
  SequenceId id = 0;
  std::optional<PositionLogprobs> drawn;          // the log-probabilities mean something only if asked for
  std::vector<PositionLogprobs> prompt_logprobs;  // all in the first update
  std::vector<float> pooled;                      // as the device gave it
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;  // with kError, if the cause is known
  int32_t cached_tokens = 0;
  int32_t preemptions = 0;
  DraftCounts drafts;
  double queue_seconds = 0;
};

// Something that a sequence is waiting to learn from a step.
struct Expectation {
  enum class Kind : uint8_t {
    kDraw,   // the step's next sampling row is its next token, or the first of those that verify its drafts
    kScore,  // the step's next sampling row scores its next prompt token
    kPool,   // the step's next sampling row is its pooled vector
    kEnd,    // it wants no tokens, so the step's end is its own
  };

  SequenceId id = 0;
  Kind kind = Kind::kDraw;
  int32_t rows = 1;
};

// One choice of a request: its tokens, and how far the steps launched so far will have taken it.
class Sequence {
 public:
  Sequence(std::shared_ptr<const Job> job, int32_t choice);

  SequenceId id() const { return id_; }
  // Sorts the highest priority first, and then the oldest.
  using Rank = std::pair<int64_t, SequenceId>;
  Rank rank() const { return {~job_->request.priority, id_}; }
  const Job& job() const { return *job_; }
  uint64_t seed() const { return seed_; }
  const std::string& space() const { return job_->request.cache_salt; }

  // Those whose values are known.
  std::span<const int32_t> tokens() const { return tokens_.empty() ? job_->request.prompt : tokens_; }
  // Includes a token that is still being drawn.
  int32_t length() const { return static_cast<int32_t>(tokens().size()) + unread_draws_; }
  bool awaits_draw() const { return unread_draws_ > 0; }
  // The tokens to put through the model before the next can be drawn; 0 once no further step is needed.
  int32_t backlog() const;
  // Leaves out drafts until they are accepted.
  int32_t computed() const { return computed_; }
  // The known tokens whose state has been computed.
  std::span<const int32_t> written_tokens() const;
  // The tokens that the cache may supply: those whose logits are not needed.
  std::span<const int32_t> reusable_tokens() const;
  // Whether every token computed from here on needs a row of logits.
  bool scoring() const { return scored_ < job_->prompt_length() - 1; }
  bool ever_started() const { return queue_seconds_.has_value(); }

  // The attention group whose cache it has its pages in, or while it waits is being considered for.
  int32_t group() const { return group_; }
  void place_in(int32_t group) { group_ = group; }
  // While it waits: how much of it that cache had when it last looked. Another look goes through all the
  // groups' caches, and places it where most is; see PagedCache::follow.
  PrefixCursor cached_prefix() const {
    return cached_prefixes_.empty() ? PrefixCursor() : cached_prefixes_[group_];
  }
  int32_t follow_caches(std::span<const PagedCache> caches, int32_t limit = INT32_MAX);
  // Of its prompt, when it first started.
  int32_t cached_tokens() const { return cached_tokens_; }

  // Starts, or resumes after `stop`, with the first `cached_tokens` already in `table`.
  void start(int32_t slot, PageTable table, int32_t cached_tokens, double now_seconds, Batch& batch);
  // Forgets its progress and returns its slot. The pages are the caller's to release.
  int32_t stop();
  void count_preemption() { ++preemptions_; }
  bool running() const { return slot_ >= 0; }
  int32_t slot() const { return slot_; }
  // While it runs, where its adapter is; see BatchSequence::adapter.
  int32_t adapter_slot() const { return adapter_slot_; }
  void set_adapter_slot(int32_t slot) { adapter_slot_ = slot; }
  PageTable& table() { return table_; }
  const PageTable& table() const { return table_; }

  // Adds to a batch where its state is kept, for `count` tokens after the first `past`.
  void add_tables(int32_t past, int32_t count, int32_t page_size, Batch& batch) const;
  // Adds its next `count` tokens to a batch, with their sampling rows.
  void advance(int32_t count, int32_t page_size, Batch& batch, std::vector<Expectation>& expectations);

  // How many drafts could be of use once its backlog is one token.
  int32_t room_for_drafts() const;
  // Has the next `advance` go on with these tokens, as far as one that could end the reply.
  void set_drafts(std::vector<int32_t> drafts);
  // Until a draw differs from its draft, or has none.
  bool verifying() const { return !drafts_.empty(); }
  const DraftCounts& draft_counts() const { return draft_counts_; }

  // For a constrained sequence whose earlier draws have all been taken: a mask for each draw that it awaits.
  // If the constraint cannot be followed they are empty, and the sequence has failed.
  void write_masks(std::span<uint32_t> masks);
  bool failed() const { return !error_.empty(); }

  // Take what a step returned, in the order expected.
  void take_score(PositionLogprobs score) { prompt_logprobs_.push_back(std::move(score)); }
  SequenceUpdate take_draw(PositionLogprobs drawn);
  SequenceUpdate update(FinishReason finish_reason);

 private:
  bool wants_tokens() const { return job_->final_length > job_->prompt_length(); }
  bool can_end_with(int32_t token) const;
  void add_draws(int32_t first_row, Batch& batch, std::vector<Expectation>& expectations);

  std::shared_ptr<const Job> job_;
  SequenceId id_;
  uint64_t seed_;
  std::vector<int32_t> tokens_;  // empty until the first draw, so that queued choices share one prompt
  int32_t unread_draws_ = 0;
  int32_t scored_;  // the prompt positions whose logits are not, or no longer, needed for scoring
  std::vector<PositionLogprobs> prompt_logprobs_;
  int32_t cached_tokens_ = 0;
  int32_t preemptions_ = 0;
  std::optional<double> queue_seconds_;
  DraftCounts draft_counts_;
  std::optional<ReplyMasks> masks_;  // follows the tokens, and so outlasts a preemption
  std::string error_;
  std::vector<PrefixCursor> cached_prefixes_;  // by group
  int32_t group_ = 0;

  // While running.
  int32_t slot_ = -1;
  int32_t adapter_slot_ = -1;
  int32_t computed_ = 0;
  PageTable table_;
  std::vector<int32_t> drafts_;
  int32_t accepted_drafts_ = 0;  // of those
  int32_t uncounted_draws_ = 0;  // the last so many were tentative, and the sampler has yet to hear of them
};

}  // namespace katydid
