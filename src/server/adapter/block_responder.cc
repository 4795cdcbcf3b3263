#include "server/adapter/block_responder.h"

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "server/reply_syntax.h"
#include "server/request_fields.h"

namespace katydid::server {

std::string BlockResponder::whole(const std::vector<Event>& choices, const Usage& usage) {
  take(choices.front());
  return whole_answer(usage);
}

std::string BlockResponder::stream(const Event& event, const Usage& usage) {
  if (!std::exchange(streaming_, true)) begin(usage);
  take(event);
  return std::exchange(events_, {});
}

std::string BlockResponder::end_stream(const Usage& usage) {
  if (!blocks_.empty()) close_block();
  end(usage);
  return std::exchange(events_, {});
}

std::string BlockResponder::fail_stream(const Failure& failure) {
  end_in_failure(failure);
  return std::exchange(events_, {});
}

void BlockResponder::emit(std::string_view type, const Json& members) {
  Json data = {{"type", type}};
  data.update(members);
  events_ += formatted("event: {}\ndata: {}\n\n", type, json_text(data));
}

void BlockResponder::take(const Event& event) {
  // Neither API has a way to stop that means this, and half a reply must not pass for a whole one.
  if (event.finish_reason == FinishReason::kAbort) fail("the request was aborted");
  for (const OutputPiece& piece : choice_.read(event)) {
    const bool calls = piece.kind == Kind::kCall;
    const Kind kind = piece.kind == Kind::kArguments ? Kind::kCall : piece.kind;
    if (calls || blocks_.empty() || blocks_.back().kind != kind) {
      if (streaming_ && !blocks_.empty()) close_block();
      blocks_.push_back({.kind = kind,
                         .id = calls ? new_call_id(format_.syntax.get(), call_prefix_) : random_name(),
                         .name = calls ? piece.text : ""});
      if (streaming_) open_block();
    }
    if (calls) continue;
    blocks_.back().text += piece.text;
    if (streaming_) extend_block(piece.text);
  }
  ending_.finish_reason = event.finish_reason;
  ending_.matched_stop = event.matched_stop;
}

}  // namespace katydid::server
