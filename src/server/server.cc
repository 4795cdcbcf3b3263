#include "server/server.h"

#include <ctime>
#include <string_view>
#include <thread>

#include "base/format.h"
#include "engine/seam.h"
#include "server/ascii.h"
#include "server/dispatcher.h"
#include "server/openai/openai.h"

namespace katydid::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";
constexpr const char* kShuttingDown = "the server is shutting down";

// Takes the same time wherever the first difference is, so that timing does not give a key away.
bool same_secret(std::string_view given, std::string_view secret) {
  size_t difference = given.size() ^ secret.size();
  for (size_t index = 0; index < given.size(); ++index) {
    difference |= static_cast<unsigned char>(given[index] ^ secret[index % secret.size()]);
  }
  return difference == 0;
}

bool is_json(std::string_view content_type) {
  return lower_case(content_type.substr(0, content_type.find_first_of("; \t"))) == "application/json";
}

HttpResponse cors_preflight(const HttpRequest& request) {
  return {.headers = {
              {"Access-Control-Allow-Methods", "GET, POST, OPTIONS"},
              {"Access-Control-Allow-Headers", std::string(request.header("access-control-request-headers"))},
              {"Access-Control-Max-Age", "600"}}};
}

}  // namespace

// A route either generates, and takes POST, or is a quick query, and takes GET.
struct Server::Route {
  std::string_view path;  // one that ends in a slash matches every path below it
  const Protocol* protocol = nullptr;
  HttpResponse (Server::*query)(const HttpRequest&) const = nullptr;
  bool needs_key = true;
};

const Server::Route* Server::find_route(const std::string& path) {
  static constexpr Route kRoutes[] = {
      {.path = "/v1/chat/completions", .protocol = &openai::kChat},
      {.path = "/v1/completions", .protocol = &openai::kCompletions},
      {.path = "/v1/models", .query = &Server::models},
      {.path = kModelPrefix, .query = &Server::model},
      {.path = "/health", .query = &Server::health, .needs_key = false},
      {.path = "/health_generate", .query = &Server::health, .needs_key = false},
      {.path = "/metrics", .query = &Server::metrics, .needs_key = false},
  };
  const std::string_view bare = std::string_view(path).substr(0, path.find_last_not_of('/') + 1);
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? bare.starts_with(route.path) : bare == route.path) return &route;
  }
  return nullptr;
}

Server::Server(ServerOptions options) : options_(std::move(options)) {
  http_ = std::make_unique<HttpServer>(options_.http, static_cast<HttpHandler&>(*this));
}

Server::~Server() {
  if (dispatcher_) {
    phase_ = Phase::kDraining;
    dispatcher_->fail_all({503, kShuttingDown});
  }
  // Its thread calls the dispatcher until it is gone.
  http_.reset();
}

void Server::start(Engine engine) {
  started_at_ = std::time(nullptr);
  dispatcher_ =
      std::make_unique<Dispatcher>(std::move(engine), options_.serving, options_.max_queued_requests);
  phase_ = Phase::kServing;
}

void Server::drain(std::chrono::milliseconds patience) {
  if (!dispatcher_) return;
  phase_ = Phase::kDraining;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!dispatcher_->idle() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::optional<std::string> Server::failure() const {
  return dispatcher_ ? EngineSeam::failure(dispatcher_->engine()) : std::nullopt;
}

void Server::handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  const Route* route = find_route(request.path);
  if (const std::optional<HttpResponse> response = screen(request, route)) {
    reply->send(*response);
  } else if (route->protocol != nullptr) {
    dispatcher_->dispatch(*route->protocol, std::move(request.body), reply);
  } else {
    reply->send((this->*route->query)(request));
  }
}

HttpResponse Server::refusal(int status, const std::string& message) {
  return openai::error_response({status, message});
}

// The response to a request that is not to reach its route.
std::optional<HttpResponse> Server::screen(const HttpRequest& request, const Route* route) const {
  if (request.method == "OPTIONS") return cors_preflight(request);
  if ((route == nullptr || route->needs_key) && !authorized(request)) {
    return HttpResponse{
        .status = 401,
        .body = R"({"error":"Unauthorized: send the server's key as 'Authorization: Bearer KEY'"})",
        .headers = {{"WWW-Authenticate", "Bearer"}}};
  }
  if (route == nullptr) return openai::error_response({404, "there is no route " + request.path});

  const bool generates = route->protocol != nullptr;
  const auto refuse = generates ? route->protocol->refuse : openai::error_response;
  const std::string method = generates ? "POST" : "GET";
  if (request.method != method && (generates || request.method != "HEAD")) {
    HttpResponse response =
        refuse({405, formatted("{} takes {}, not {}", request.path, method, request.method)});
    response.headers.emplace_back("Allow", method);
    return response;
  }
  if (generates && !is_json(request.header("content-type"))) {
    return refuse({400, "the Content-Type header must be application/json"});
  }
  const Phase phase = phase_;
  if (phase == Phase::kStarting) return refuse({503, "the model is still loading"});
  if (phase == Phase::kDraining && generates) return refuse({503, kShuttingDown});
  return std::nullopt;
}

bool Server::authorized(const HttpRequest& request) const {
  if (options_.api_key.empty()) return true;
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view credentials = request.header("authorization");
  return lower_case(credentials.substr(0, kScheme.size())) == kScheme &&
         same_secret(credentials.substr(kScheme.size()), options_.api_key);
}

HttpResponse Server::health(const HttpRequest& /*request*/) const {
  if (phase_ == Phase::kDraining) return openai::error_response({503, kShuttingDown});
  if (!dispatcher_->engine().healthy())
    return openai::error_response({503, "the engine has stalled or failed"});
  return {};
}

HttpResponse Server::metrics(const HttpRequest& /*request*/) const {
  const Engine& engine = dispatcher_->engine();
  return {.body = dispatcher_->metrics().prometheus_text(options_.serving.model_name, engine.info(),
                                                         engine.statistics()),
          .content_type = "text/plain; version=0.0.4; charset=utf-8"};
}

HttpResponse Server::models(const HttpRequest& /*request*/) const {
  return openai::model_list(
      {options_.serving.model_name, started_at_, dispatcher_->engine().info().context_length});
}

HttpResponse Server::model(const HttpRequest& request) const {
  return openai::model_card(
      {options_.serving.model_name, started_at_, dispatcher_->engine().info().context_length},
      request.path.substr(kModelPrefix.size()));
}

}  // namespace katydid::server
