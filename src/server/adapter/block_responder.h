#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "server/openai/chat_choice.h"
#include "server/openai/responders.h"
#include "server/protocol.h"
#include "text/output/output_parser.h"

namespace katydid::server {

// Writes a reply of one choice as a list of blocks, each of which is opened, extended and closed in turn.
class BlockResponder : public Responder {
 public:
  BlockResponder(openai::AnswerFormat format, const Engine& engine, std::string_view call_prefix)
      : format_(std::move(format)), choice_(format_, engine), call_prefix_(call_prefix) {}

  std::string whole(const std::vector<Event>& choices, const Usage& usage) final;
  std::string stream(const Event& event, const Usage& usage) final;
  std::string end_stream(const Usage& usage) final;
  std::string fail_stream(const Failure& failure) final;

 protected:
  using Kind = OutputPiece::Kind;

  struct Block {
    Kind kind = Kind::kContent;  // never kArguments
    std::string id;
    std::string name;  // of a call's function
    std::string text;  // a call's arguments
  };

  virtual std::string whole_answer(const Usage& usage) = 0;

  // These are called only for a stream, and `emit` its events. The block meant is always the last.
  virtual void begin(const Usage& usage) = 0;
  virtual void open_block() = 0;
  virtual void extend_block(const std::string& text) = 0;
  virtual void close_block() = 0;
  virtual void end(const Usage& usage) = 0;
  virtual void end_in_failure(const Failure& failure) = 0;

  // A named event, whose data is `members` after the name as "type".
  void emit(std::string_view type, const Json& members);

  const std::vector<Block>& blocks() const { return blocks_; }
  const openai::AnswerFormat& format() const { return format_; }
  const openai::ChatChoice& choice() const { return choice_; }
  // The last event's finish reason and matched stop, once all of its text is in the blocks.
  const Event& ending() const { return ending_; }

 private:
  void take(const Event& event);

  const openai::AnswerFormat format_;
  openai::ChatChoice choice_;
  const std::string call_prefix_;
  std::vector<Block> blocks_;
  Event ending_;
  bool streaming_ = false;
  std::string events_;
};

}  // namespace katydid::server
