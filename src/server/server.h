#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "katydid/engine.h"
#include "server/http.h"
#include "server/protocol.h"

namespace katydid::server {

class Dispatcher;

struct ServerOptions {
  HttpOptions http;
  ServingOptions serving;
  std::string api_key;  // empty lets anyone in
  std::optional<int64_t> max_queued_requests;
};

// The routes, in front of one engine.
class Server final : private HttpHandler {
 public:
  // Listens at once, so that a port in use is reported before a model loads, and answers 503 until `start`.
  explicit Server(ServerOptions options);
  // Ends the open requests with a 503.
  ~Server() override;

  // Call once.
  void start(Engine engine);
  // Answers 503 to new requests, and gives the open ones this long to finish.
  void drain(std::chrono::milliseconds patience);
  // Why no request can be served again, if none can.
  std::optional<std::string> failure() const;

  int port() const { return http_->port(); }
  std::string url() const { return http_->url(); }

 private:
  enum class Phase { kStarting, kServing, kDraining };
  struct Route;

  void handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override;
  HttpResponse refusal(int status, const std::string& message) override;

  static const Route* find_route(const std::string& path);
  std::optional<HttpResponse> screen(const HttpRequest& request, const Route* route) const;
  bool authorized(const HttpRequest& request) const;

  HttpResponse health(const HttpRequest& request) const;
  HttpResponse metrics(const HttpRequest& request) const;
  HttpResponse models(const HttpRequest& request) const;
  HttpResponse model(const HttpRequest& request) const;

  const ServerOptions options_;
  std::atomic<Phase> phase_ = Phase::kStarting;
  // Both are set before the phase leaves kStarting.
  int64_t started_at_ = 0;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace katydid::server
