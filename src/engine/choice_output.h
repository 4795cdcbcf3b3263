#pragma once

#include <memory>
#include <string>

#include "engine/sequence.h"
#include "text/detokenizer.h"
#include "text/stop_matcher.h"

namespace katydid {

// Makes the events of one choice: its text, its stop strings and its counts.
class ChoiceOutput {
 public:
  // The job, and the tokenizer if there is one, must outlive this.
  ChoiceOutput(const Job& job, int32_t choice, const Tokenizer* tokenizer)
      : job_(&job), tokenizer_(tokenizer), choice_(choice) {}

  bool finished() const { return finished_; }

  // The event can finish the choice when the update does not.
  Event next(SequenceUpdate update);
  // The last event of a choice that is cut short.
  Event end(FinishReason reason, std::string error);

 private:
  struct Text {
    Detokenizer detokenizer;
    StopMatcher stops;
  };

  void add_text(int32_t token, Event& event);
  Event complete(Event event);

  const Job* job_;
  const Tokenizer* tokenizer_;
  int32_t choice_;
  std::unique_ptr<Text> text_;  // made at the first token, so that queued choices stay small
  int32_t cached_tokens_ = 0;
  int32_t completion_tokens_ = 0;
  int32_t preemptions_ = 0;
  DraftCounts drafts_;
  double queue_seconds_ = 0;
  bool finished_ = false;
};

}  // namespace katydid
