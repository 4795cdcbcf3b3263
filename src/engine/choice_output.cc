#include "engine/choice_output.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace katydid {
namespace {

// Returns false if the vector is not finite.
bool finish_pooling(const Job& job, std::vector<float>& values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  const double length = job.normalise ? std::max(std::sqrt(squares), 1e-12) : 1;
  for (float& value : values)
    value = static_cast<float>(job.sigmoid ? 1 / (1 + std::exp(-value)) : value / length);
  return std::isfinite(squares);
}

}  // namespace

Event ChoiceOutput::next(SequenceUpdate update) {
  cached_tokens_ = update.cached_tokens;
  preemptions_ = update.preemptions;
  drafts_ = update.drafts;
  queue_seconds_ = update.queue_seconds;
  if (update.finish_reason == FinishReason::kError) {
    if (!update.error.empty()) return end(FinishReason::kError, std::move(update.error));
    return end(FinishReason::kError,
               "no token could be chosen: the model's logits were not finite, or every token was ruled out");
  }

  if (!finish_pooling(*job_, update.pooled))
    return end(FinishReason::kError, "the model's output was not finite");

  Event event{.prompt_logprobs = std::move(update.prompt_logprobs),
              .pooled = std::move(update.pooled),
              .finish_reason = update.finish_reason};
  if (update.drawn) {
    const int32_t token = update.drawn->token;
    ++completion_tokens_;
    event.tokens = {token};
    if (job_->request.logprobs) event.logprobs.push_back(*std::move(update.drawn));
    const bool is_stop = update.finish_reason == FinishReason::kStop;
    if (is_stop) event.matched_stop = token;
    if (tokenizer_ != nullptr && (!is_stop || job_->request.sampling.keep_stop_text)) add_text(token, event);
  }
  return complete(std::move(event));
}

Event ChoiceOutput::end(FinishReason reason, std::string error) {
  return complete({.finish_reason = reason, .error = std::move(error)});
}

void ChoiceOutput::add_text(int32_t token, Event& event) {
  const SamplingParameters& sampling = job_->request.sampling;
  if (!text_) {
    text_ = std::make_unique<Text>(
        Text{Detokenizer(*tokenizer_, sampling.skip_special_tokens, job_->request.prompt),
             StopMatcher(sampling.stop, sampling.keep_stop_text, job_->stop_patterns)});
  }
  const std::vector<int32_t>& kept = sampling.kept_special_tokens;
  const bool keep = std::find(kept.begin(), kept.end(), token) != kept.end();
  event.text =
      text_->stops.push(text_->detokenizer.push(token, keep), completion_tokens_ > sampling.min_tokens);
  if (text_->stops.stopped()) {
    event.finish_reason = FinishReason::kStop;
    event.matched_stop = text_->stops.matched_stop();
  }
}

Event ChoiceOutput::complete(Event event) {
  finished_ = event.finish_reason != FinishReason::kNone;
  if (finished_ && text_ && !text_->stops.stopped()) {
    event.text += text_->stops.finish();
    event.text += text_->detokenizer.finish();
  }
  event.choice = choice_;
  event.prompt_tokens = job_->prompt_length();
  event.cached_tokens = cached_tokens_;
  event.completion_tokens = completion_tokens_;
  event.preemptions = preemptions_;
  event.verifications = drafts_.verifications;
  event.drafted_tokens = drafts_.drafted;
  event.accepted_tokens = drafts_.accepted;
  event.queue_seconds = queue_seconds_;
  return event;
}

void Event::append(Event later) {
  const auto join = [](auto& earlier_part, auto& later_part) {
    earlier_part.insert(earlier_part.end(), std::make_move_iterator(later_part.begin()),
                        std::make_move_iterator(later_part.end()));
    later_part = std::move(earlier_part);
  };
  join(tokens, later.tokens);
  join(text, later.text);
  join(logprobs, later.logprobs);
  join(prompt_logprobs, later.prompt_logprobs);
  *this = std::move(later);
}

}  // namespace katydid
