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
  // When set, the management routes take this key alone.
  std::string admin_api_key;
  std::optional<int64_t> max_queued_requests;
  // What the server reports of how its engine was started.
  EngineOptions engine;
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
  // Answers 503 to new requests, and waits for the open ones, unless a pause or a stall holds them up.
  void drain();
  // Why no request can be served again, if none can.
  std::optional<std::string> failure() const;

  // Logs one line of load, unless the server has been idle since the last call. For one thread only.
  void log_load();

  // Null unless `path` is a route that generates.
  static const Protocol* protocol_at(const std::string& path);

  int port() const { return port_; }
  std::string url() const { return http_->url(); }

 private:
  enum class Phase { kStarting, kServing, kDraining };
  struct Route;

  void handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override;
  HttpResponse refusal(const std::string& path, int status, const std::string& message) override;

  static const Route* find_route(const std::string& path);
  std::optional<HttpResponse> screen(const HttpRequest& request, const Route* route) const;
  std::optional<HttpResponse> check_key(const HttpRequest& request, bool manages) const;

  HttpResponse page(const HttpRequest& request) const;
  HttpResponse health(const HttpRequest& request) const;
  HttpResponse metrics(const HttpRequest& request) const;
  HttpResponse stored_response(const HttpRequest& request) const;
  HttpResponse models(const HttpRequest& request) const;
  HttpResponse model(const HttpRequest& request) const;

  const ServerOptions options_;
  std::atomic<Phase> phase_ = Phase::kStarting;
  const std::chrono::steady_clock::time_point created_ = std::chrono::steady_clock::now();
  // These are set before the phase leaves kStarting.
  double startup_seconds_ = 0;
  int64_t started_at_ = 0;
  std::unique_ptr<Dispatcher> dispatcher_;
  int port_ = 0;
  bool on_loopback_ = false;
  // Not for the I/O thread, which still answers while this is being reset.
  std::unique_ptr<HttpServer> http_;
  int64_t logged_steps_ = 0;
};

}  // namespace katydid::server
