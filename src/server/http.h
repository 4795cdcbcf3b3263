#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace katydid::server {

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  std::string method;
  std::string path;     // percent-decoded, without the query
  std::string query;    // as sent, without the question mark
  HttpHeaders headers;  // names in lower case
  std::string body;

  // Empty when absent. `name` is in lower case.
  std::string_view header(std::string_view name) const {
    for (const auto& [key, value] : headers) {
      if (key == name) return value;
    }
    return {};
  }
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  HttpHeaders headers;
};

// The answer to one request: either `send`, or any number of `stream` calls and then `end_stream`. Any thread
// may call, no call blocks, and calls do nothing once the answer is complete or the client has gone.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void send(const HttpResponse& response) = 0;

  // Sends server-sent events, after the header of a 200 the first time. Events that arrive while the socket
  // is busy leave together.
  virtual void stream(std::string_view events) = 0;
  virtual void end_stream(std::string_view last_events) = 0;
  // Whether so much of the stream waits for the client that one more event would gain it nothing.
  virtual bool is_behind() { return false; }

  // Calls `callback` once if the client leaves before the answer is complete: on the I/O thread, or at once
  // if it has already left.
  virtual void on_disconnect(std::function<void()> callback) = 0;
};

// Both functions run on the I/O thread, so they must hand anything slow to another.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;
  virtual void handle(HttpRequest request, std::shared_ptr<HttpReply> reply) = 0;

  // The response to a request that is malformed, too large or too slow to reach `handle`. `path` is empty
  // unless that much of it was read.
  virtual HttpResponse refusal(const std::string& path, int status, const std::string& message) = 0;
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 30000;  // 0 takes any free port
  size_t max_body_bytes = size_t{64} << 20;
  // A client that falls this far behind its stream is dropped.
  size_t max_unsent_bytes = size_t{32} << 20;
  // Between requests. Longer than the minute after which proxies drop their side, so that they close first.
  std::chrono::milliseconds idle_timeout{75'000};
  // For a request's header to arrive, and for a body, in either direction, to make progress.
  std::chrono::milliseconds transfer_timeout{60'000};
};

// An HTTP/1.1 server on one I/O thread.
class HttpServer {
 public:
  // Starts serving, or throws if the address cannot be had. `handler` must outlive the server.
  HttpServer(const HttpOptions& options, HttpHandler& handler);
  // Gives completed answers a moment to leave, then disconnects every client.
  ~HttpServer();

  int port() const;
  std::string url() const;
  // Whether only this machine can connect.
  bool on_loopback() const;

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace katydid::server
