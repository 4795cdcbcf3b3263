#include "server/server.h"

#include <ctime>
#include <string_view>
#include <thread>
#include <utility>

#include "base/format.h"
#include "base/log.h"
#include "engine/adapters/settings.h"
#include "engine/seam.h"
#include "server/anthropic/anthropic.h"
#include "server/ascii.h"
#include "server/dispatcher.h"
#include "server/lora_fields.h"
#include "server/native/native.h"
#include "server/openai/openai.h"
#include "server/page/page.h"
#include "server/pooling/pooling.h"
#include "server/responses/responses.h"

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

bool bears(const HttpRequest& request, const std::string& key) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view credentials = request.header("authorization");
  if (key.empty()) return false;
  if (same_secret(request.header("x-api-key"), key)) return true;
  return lower_case(credentials.substr(0, kScheme.size())) == kScheme &&
         same_secret(credentials.substr(kScheme.size()), key);
}

// A page that loads an address as an image sends no Origin, but does say where it is from in Sec-Fetch-Site.
bool from_web_page(const HttpRequest& request) {
  const std::string_view site = request.header("sec-fetch-site");
  return !request.header("origin").empty() || (!site.empty() && site != "none");
}

bool is_json(std::string_view content_type) {
  return lower_case(content_type.substr(0, content_type.find_first_of("; \t"))) == "application/json";
}

HttpResponse cors_preflight(const HttpRequest& request) {
  return {.headers = {
              {"Access-Control-Allow-Methods", "GET, POST, PUT, DELETE, OPTIONS"},
              {"Access-Control-Allow-Headers", std::string(request.header("access-control-request-headers"))},
              {"Access-Control-Max-Age", "600"}}};
}

}  // namespace

// A route generates, and takes POST; or is a quick query, and takes GET; or is an action, and says what it
// takes.
struct Server::Route {
  std::string_view path;  // one that ends in a slash matches every path below it
  const Protocol* protocol = nullptr;
  HttpResponse (Server::*query)(const HttpRequest&) const = nullptr;
  native::Action action = nullptr;
  std::string_view methods;  // as in an Allow header
  bool needs_key = true;
  bool manages = false;  // it acts on the requests of other clients

  std::string allowed() const {
    if (!methods.empty()) return std::string(methods);
    return protocol != nullptr ? "POST" : "GET";
  }
  bool takes(const std::string& method) const {
    const std::string wanted = method == "HEAD" && !manages ? "GET" : method;
    return (" " + allowed() + ",").find(" " + wanted + ",") != std::string::npos;
  }
};

const Server::Route* Server::find_route(const std::string& path) {
  static constexpr Route kRoutes[] = {
      {.path = "", .query = &Server::page, .needs_key = false},
      {.path = "/v1/chat/completions", .protocol = &openai::kChat},
      {.path = "/v1/completions", .protocol = &openai::kCompletions},
      {.path = "/v1/messages", .protocol = &anthropic::kMessages},
      {.path = "/v1/messages/count_tokens", .protocol = &anthropic::kCountTokens},
      {.path = "/v1/responses", .protocol = &responses::kResponses},
      {.path = responses::kStoredPrefix, .query = &Server::stored_response, .methods = "GET, POST, DELETE"},
      {.path = "/v1/models", .query = &Server::models},
      {.path = kModelPrefix, .query = &Server::model},
      {.path = "/health", .query = &Server::health, .needs_key = false},
      {.path = "/health_generate", .query = &Server::health, .needs_key = false},
      {.path = "/metrics", .query = &Server::metrics, .needs_key = false},
      {.path = "/generate", .protocol = &native::kGenerate, .methods = "POST, PUT"},
      {.path = "/v1/score", .protocol = &native::kScore},
      {.path = "/v1/embeddings", .protocol = &pooling::kEmbeddings},
      {.path = "/v1/rerank", .protocol = &pooling::kRerank, .methods = "POST, PUT"},
      {.path = "/encode", .protocol = &pooling::kEncode, .methods = "POST, PUT"},
      {.path = "/model_info", .action = native::model_info},
      {.path = "/get_model_info", .action = native::model_info},
      {.path = "/server_info", .action = native::server_info},
      {.path = "/get_server_info", .action = native::server_info},
      {.path = "/v1/loads", .action = native::loads},
      {.path = "/get_load", .action = native::load},
      {.path = "/tokenize", .action = native::tokenize, .methods = "POST"},
      {.path = "/v1/tokenize", .action = native::tokenize, .methods = "POST"},
      {.path = "/detokenize", .action = native::detokenize, .methods = "POST"},
      {.path = "/v1/detokenize", .action = native::detokenize, .methods = "POST"},
      {.path = "/parse_function_call", .action = native::parse_function_call, .methods = "POST"},
      {.path = "/separate_reasoning", .action = native::separate_reasoning, .methods = "POST"},
      {.path = "/flush_cache", .action = native::flush_cache, .methods = "GET, POST", .manages = true},
      {.path = "/abort_request", .action = native::abort_request, .methods = "POST", .manages = true},
      {.path = "/pause_generation", .action = native::pause_generation, .methods = "POST", .manages = true},
      {.path = "/update_weights_from_disk",
       .action = native::update_weights_from_disk,
       .methods = "POST",
       .manages = true},
      {.path = "/load_lora_adapter", .action = native::load_lora_adapter, .methods = "POST", .manages = true},
      {.path = "/v1/load_lora_adapter",
       .action = native::load_lora_adapter,
       .methods = "POST",
       .manages = true},
      {.path = "/unload_lora_adapter",
       .action = native::unload_lora_adapter,
       .methods = "POST",
       .manages = true},
      {.path = "/v1/unload_lora_adapter",
       .action = native::unload_lora_adapter,
       .methods = "POST",
       .manages = true},
      {.path = "/continue_generation",
       .action = native::continue_generation,
       .methods = "POST",
       .manages = true},
  };
  const std::string_view bare = std::string_view(path).substr(0, path.find_last_not_of('/') + 1);
  for (const Route& route : kRoutes) {
    if (route.path.ends_with('/') ? bare.starts_with(route.path) : bare == route.path) return &route;
  }
  return nullptr;
}

const Protocol* Server::protocol_at(const std::string& path) {
  const Route* route = find_route(path);
  return route == nullptr ? nullptr : route->protocol;
}

Server::Server(ServerOptions options) : options_(std::move(options)) {
  for (const AdapterSource& source : adapter_sources(options_.engine))
    check_adapter_name(source.name, options_.engine, options_.serving);
  http_ = std::make_unique<HttpServer>(options_.http, static_cast<HttpHandler&>(*this));
  port_ = http_->port();
  on_loopback_ = http_->on_loopback();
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
  startup_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - created_).count();
  phase_ = Phase::kServing;
}

void Server::drain() {
  if (!dispatcher_) return;
  phase_ = Phase::kDraining;
  while (!dispatcher_->idle() && !dispatcher_->paused() && dispatcher_->engine().healthy()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

std::optional<std::string> Server::failure() const {
  return dispatcher_ ? EngineSeam::failure(dispatcher_->engine()) : std::nullopt;
}

void Server::log_load() {
  if (!dispatcher_) return;
  const Statistics now = dispatcher_->engine().statistics();
  if (std::exchange(logged_steps_, now.steps) == now.steps && now.running + now.queued == 0) return;
  log_message(
      LogLevel::kInfo,
      "{} running, {} queued, {:.1f} tokens/s, KV cache {:.0f}% used, {:.0f}% of prompt tokens cached{}",
      now.running, now.queued, dispatcher_->metrics().throughput(),
      100 * ratio(now.used_tokens, now.total_tokens), 100 * ratio(now.cached_tokens, now.prompt_tokens),
      dispatcher_->paused() ? ", paused" : "");
}

void Server::handle(HttpRequest request, std::shared_ptr<HttpReply> reply) {
  const Route* route = find_route(request.path);
  if (const std::optional<HttpResponse> response = screen(request, route)) {
    reply->send(*response);
  } else if (route->protocol != nullptr) {
    dispatcher_->dispatch(*route->protocol, std::move(request.body), reply);
  } else if (route->action != nullptr) {
    native::Call call{std::move(request), std::move(reply), *dispatcher_, options_, port(), startup_seconds_};
    native::perform(route->action, call);
  } else {
    reply->send((this->*route->query)(request));
  }
}

HttpResponse Server::refusal(const std::string& path, int status, const std::string& message) {
  const Protocol* protocol = protocol_at(path);
  return (protocol != nullptr ? protocol->refuse : openai::error_response)({status, message});
}

// The response to a request that is not to reach its route.
std::optional<HttpResponse> Server::screen(const HttpRequest& request, const Route* route) const {
  const bool manages = route != nullptr && route->manages;
  if (manages && from_web_page(request)) {
    return openai::error_response({403, request.path + " takes no requests from web pages"});
  }
  if (request.method == "OPTIONS") return cors_preflight(request);
  if (route == nullptr || route->needs_key) {
    if (std::optional<HttpResponse> response = check_key(request, manages)) return response;
  }
  if (route == nullptr) return openai::error_response({404, "there is no route " + request.path});

  const bool generates = route->protocol != nullptr;
  const auto refuse = generates ? route->protocol->refuse : openai::error_response;
  if (!route->takes(request.method)) {
    const std::string method = route->allowed();
    HttpResponse response =
        refuse({405, formatted("{} takes {}, not {}", request.path, method, request.method)});
    response.headers.emplace_back("Allow", method);
    return response;
  }
  if (generates && !is_json(request.header("content-type"))) {
    return refuse({400, "the Content-Type header must be application/json"});
  }
  // The page waits for the model by itself.
  if (route->query == &Server::page) return std::nullopt;
  const Phase phase = phase_;
  if (phase == Phase::kStarting) return refuse({503, "the model is still loading"});
  if (manages && options_.api_key.empty() && options_.admin_api_key.empty() && !on_loopback_) {
    return refuse({403, request.path + " is closed, because other machines can reach this server and it has "
                                       "no key; start it with --admin-api-key"});
  }
  if (phase == Phase::kDraining && generates) return refuse({503, kShuttingDown});
  return std::nullopt;
}

std::optional<HttpResponse> Server::check_key(const HttpRequest& request, bool manages) const {
  const bool admin_only = manages && !options_.admin_api_key.empty();
  if (bears(request, options_.admin_api_key)) return std::nullopt;
  if (!admin_only && (options_.api_key.empty() || bears(request, options_.api_key))) return std::nullopt;
  if (request.path.starts_with("/v1/messages")) {
    HttpResponse response = anthropic::error_response({401, "send the server's key as 'x-api-key: KEY'"});
    response.headers.emplace_back("WWW-Authenticate", "Bearer");
    return response;
  }
  return HttpResponse{
      .status = 401,
      .body = formatted(R"({{"error":"Unauthorized: send the server's {} as 'Authorization: Bearer KEY'"}})",
                        admin_only ? "admin key" : "key"),
      .headers = {{"WWW-Authenticate", "Bearer"}}};
}

HttpResponse Server::page(const HttpRequest& /*request*/) const { return chat_page(); }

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
          .content_type = kPrometheusText};
}

HttpResponse Server::stored_response(const HttpRequest& request) const {
  return responses::stored_response(*options_.serving.response_store, request);
}

HttpResponse Server::models(const HttpRequest& /*request*/) const {
  return openai::model_list({options_.serving.model_name, started_at_,
                             dispatcher_->engine().info().context_length, dispatcher_->engine().adapters()});
}

HttpResponse Server::model(const HttpRequest& request) const {
  return openai::model_card({options_.serving.model_name, started_at_,
                             dispatcher_->engine().info().context_length, dispatcher_->engine().adapters()},
                            request.path.substr(kModelPrefix.size()));
}

}  // namespace katydid::server
