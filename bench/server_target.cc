#include <algorithm>
#include <atomic>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "bench/throughput.h"
#include "checkpoint/hub/http_client.h"
#include "server/workers.h"

namespace katydid::bench {
namespace {

// A request can wait in a server's queue for as long as all those before it take.
constexpr auto kPatience = std::chrono::hours(1);

std::string completions_url(std::string url) {
  if (url.find("://") == std::string::npos) url.insert(0, "http://");
  url.erase(url.find_last_not_of('/') + 1);
  if (url.ends_with("/completions")) return url;
  return url + (url.ends_with("/v1") ? "/completions" : "/v1/completions");
}

// Reads one request's server-sent events.
class StreamReader {
 public:
  explicit StreamReader(const Target::Listener& listener) : listener_(listener) {}

  void add(std::string_view bytes) {
    pending_ += bytes;
    size_t start = 0;
    for (size_t end = 0; (end = pending_.find('\n', start)) != std::string::npos; start = end + 1) {
      read_line(std::string_view(pending_).substr(start, end - start));
    }
    pending_.erase(0, start);
  }

  Progress result() const {
    // One chunk can hold several tokens, so counting chunks would not do.
    if (!usage_) fail("the server's stream has no usage, so its tokens cannot be counted");
    return *usage_;
  }

 private:
  void read_line(std::string_view line) {
    constexpr std::string_view kPrefix = "data:";
    if (!line.starts_with(kPrefix)) return;
    line.remove_prefix(std::min(line.size(), line.find_first_not_of(' ', kPrefix.size())));
    if (line.starts_with("[DONE]")) return;
    Json chunk = parse_json(line, "an event from the server");
    if (!chunk["error"].is_null()) fail("the server sent {}", json_text(chunk["error"]));
    if (!chunk["choices"].empty()) listener_({.new_tokens = 1});
    if (Json& usage = chunk["usage"]; usage.is_object()) {
      const Json& cached = usage["prompt_tokens_details"]["cached_tokens"];
      usage_ = {.finished = true,
                .output_tokens = usage.at("completion_tokens").get<int64_t>(),
                .cached_tokens = cached.is_number() ? cached.get<int64_t>() : 0};
    }
  }

  const Target::Listener& listener_;
  std::string pending_;
  std::optional<Progress> usage_;
};

class ServerTarget final : public Target {
 public:
  ServerTarget(ServerAddress address, int32_t connections)
      : address_(std::move(address)), url_(completions_url(address_.url)), workers_(connections) {}
  ~ServerTarget() override { stopping_ = true; }

  std::string device() const override { return "the server at " + std::string(origin_of(url_)); }
  int32_t vocabulary() const override { return address_.vocabulary; }

  void launch(std::vector<int32_t> prompt, int32_t output_tokens, Listener listener) override {
    workers_.post([this, prompt = std::move(prompt), output_tokens, listener = std::move(listener)] {
      try {
        listener(complete(prompt, output_tokens, listener));
      } catch (const std::exception& error) {
        listener({.finished = true, .error = error.what()});
      }
    });
  }

 private:
  Progress complete(const std::vector<int32_t>& prompt, int32_t output_tokens,
                    const Listener& listener) const {
    StreamReader reader(listener);
    HttpRequest request{.url = url_, .headers = {"Content-Type: application/json", "Expect:"}};
    if (!address_.api_key.empty()) request.headers.push_back("Authorization: Bearer " + address_.api_key);
    request.body = json_text({{"model", address_.model},
                              {"prompt", prompt},
                              {"max_tokens", output_tokens},
                              {"temperature", 0},
                              {"ignore_eos", true},
                              {"stream", true},
                              {"stream_options", {{"include_usage", true}}}});
    request.stall_timeout = kPatience;
    request.receive = [&](const HttpResponse& /*response*/, std::string_view bytes) {
      if (stopping_) fail("stopped");
      reader.add(bytes);
    };
    thread_local HttpClient client;
    const HttpResponse response = client.send(request);
    if (!response.succeeded()) fail("{} answered {}: {}", url_, response.status, response.error_body);
    return reader.result();
  }

  const ServerAddress address_;
  const std::string url_;
  std::atomic<bool> stopping_ = false;
  server::Workers workers_;
};

}  // namespace

std::unique_ptr<Target> server_target(ServerAddress address, int32_t connections) {
  return std::make_unique<ServerTarget>(std::move(address), connections);
}

}  // namespace katydid::bench
