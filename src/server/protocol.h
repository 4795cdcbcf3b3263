#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "katydid/engine.h"
#include "server/http.h"
#include "server/responses/store.h"

namespace katydid::server {

// Why a request got no answer, or only part of one.
struct Failure {
  int status = 500;
  std::string message;
  std::string field;  // empty unless one field of the request is at fault
};

// Over a job's choices so far. A prompt counts once, however many choices it has.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

// Writes one job's events as its protocol wants them. Calls never overlap. An event's `choice` counts through
// all of the job's requests.
class Responder {
 public:
  virtual ~Responder() = default;

  // `choices` holds one event for the whole of each choice.
  virtual std::string whole(const std::vector<Event>& choices, const Usage& usage) = 0;

  // These return server-sent events.
  virtual std::string stream(const Event& event, const Usage& usage) = 0;
  virtual std::string end_stream(const Usage& usage) = 0;
  virtual std::string fail_stream(const Failure& failure) = 0;

  // In place of `stream`, for an event that is not its choice's last. True if the choice's next event will
  // tell all that this one would have.
  virtual bool postpone(const Event& /*event*/) { return false; }

  // The name by which a client can abort one of the job's requests.
  virtual std::string request_name(size_t /*index*/) const { return {}; }
};

// What one HTTP request asks of the engine.
struct Job {
  std::vector<Request> requests;  // already validated
  bool stream = false;
  std::unique_ptr<Responder> responder;
  // In place of the rest, when reading the request was enough to answer it.
  std::optional<HttpResponse> answer;
};

struct ReplyFormats;

// What the server was told about how to read requests.
struct ServingOptions {
  std::string model_name;
  // Whether chat takes the sampling values that a request leaves out from generation_config.json.
  bool model_sampling_defaults = true;
  // A JSON object of template variables that a request's own override, or empty.
  std::string default_template_variables;
  // Each is a format's name, "auto" or empty for none. See with_reply_formats.
  std::string reasoning_parser = "auto";
  std::string tool_call_parser = "auto";
  std::shared_ptr<const ReplyFormats> reply_formats;
  // A request's priority counts only with the first of these.
  bool priority_scheduling = false;
  bool low_priority_values_first = false;
  // Whether /generate streams only what is new.
  bool incremental_streaming = false;
  // Counted as they come, since most replies end long before their limit.
  int64_t max_unstreamed_alternatives = int64_t{1} << 24;
  // Copies of the options share it.
  std::shared_ptr<responses::Store> response_store = std::make_shared<responses::Store>();
};

// A generating route of some API.
struct Protocol {
  // Runs on a worker. Throws InvalidRequest.
  Job (*read)(const Json& body, const Engine& engine, const ServingOptions& options);
  HttpResponse (*refuse)(const Failure& failure);
};

}  // namespace katydid::server
