#include "checkpoint/hub/client.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/interruption.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/weight_files.h"

namespace katydid {
namespace {

constexpr int kMaxRedirects = 10;
constexpr size_t kMaxListingBytes = 64 << 20;

bool is_unreserved(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
}

std::string url_encoded(std::string_view text, bool keep_slashes) {
  std::string result;
  for (const unsigned char letter : text) {
    const bool kept = is_unreserved(letter) || (keep_slashes && letter == '/');
    result += kept ? std::string(1, static_cast<char>(letter)) : formatted("%{:02X}", letter);
  }
  return result;
}

std::optional<uint64_t> leading_number(std::string_view text) {
  int64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc() || value < 0)
    return {};
  return value;
}

// Where in the file a response's body starts.
uint64_t body_position(const HttpResponse& response, const std::string& file) {
  if (response.status != 206) return 0;
  const std::string range = response.header("content-range");  // "bytes 5-9/10"
  const std::optional<uint64_t> first = leading_number(range.substr(range.find(' ') + 1));
  if (!first) fail("the server sent part of {} without saying which", file);
  return *first;
}

std::string string_member(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

}  // namespace

void with_retries(int tries, const std::function<void()>& attempt, const std::function<bool()>& advanced) {
  for (int failures = 0;;) {
    check_interruption();
    try {
      attempt();
      return;
    } catch (const TransientError& error) {
      failures = advanced && advanced() ? 1 : failures + 1;
      if (failures >= tries) throw;
      log_message(LogLevel::kWarning, "{}; trying again", error.what());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(125 << failures));
  }
}

HubClient::HubClient(const HubSettings& settings, std::string model)
    : settings_(settings), model_(std::move(model)) {}

Listing HubClient::list(const std::string& revision, std::chrono::milliseconds timeout) {
  std::string body;
  const auto receive = [&](const HttpResponse& /*response*/, std::string_view bytes) {
    if (body.append(bytes).size() > kMaxListingBytes)
      fail("the hub's list of {}'s files is too long", model_);
  };
  send({.url = formatted("{}/api/models/{}/revision/{}", settings_.endpoint, model_,
                         url_encoded(revision, false)),
        .receive = receive,
        .timeout = timeout},
       revision == "main" ? model_ : formatted("{} at --revision {}", model_, revision));

  const std::string source = formatted("the answer of {} about {}", settings_.endpoint, model_);
  const Json answer = parse_json(body, source);
  Listing listing{.commit = string_member(answer, "sha")};
  if (!is_commit(listing.commit) || !answer.contains("siblings"))
    fail("{} lacks its commit or its files", source);
  for (const Json& sibling : answer["siblings"]) {
    std::string name = string_member(sibling, "rfilename");
    if (is_safe_relative_path(name)) listing.files.push_back(std::move(name));
  }
  std::sort(listing.files.begin(), listing.files.end());
  return listing;
}

RemoteFile HubClient::describe(const std::string& commit, const std::string& file) {
  RemoteFile result{.name = file};
  // The hub describes a large file in its redirect; the storage behind it has ETags of another kind.
  const auto take_linked = [&](const HttpResponse& response) {
    if (result.etag.empty()) result.etag = response.header("x-linked-etag");
    if (!result.size) result.size = leading_number(response.header("x-linked-size"));
    return !result.etag.empty() && result.size;
  };
  const HttpResponse last = send({.url = file_url(commit, file), .timeout = settings_.metadata_timeout},
                                 formatted("{} of {}", file, model_), take_linked);
  take_linked(last);
  if (result.etag.empty()) result.etag = last.header("etag");
  if (!result.size) result.size = leading_number(last.header("content-length"));

  if (result.etag.starts_with("W/")) result.etag.erase(0, 2);
  std::erase(result.etag, '"');
  if (result.etag.empty() || result.etag[0] == '.' ||
      !std::all_of(result.etag.begin(), result.etag.end(), is_unreserved)) {
    fail("{} gives no usable ETag for {} of {}", settings_.endpoint, file, model_);
  }
  return result;
}

void HubClient::read(const std::string& commit, const std::string& file, uint64_t offset,
                     const std::function<void(uint64_t, std::string_view)>& receive) {
  uint64_t received = 0;
  HttpRequest request{.url = file_url(commit, file), .stall_timeout = settings_.download_timeout};
  request.receive = [&](const HttpResponse& response, std::string_view bytes) {
    receive(body_position(response, file) + received, bytes);
    received += bytes.size();
  };
  if (offset > 0) request.headers.push_back(formatted("Range: bytes={}-", offset));
  send(request, formatted("{} of {}", file, model_));
}

HttpResponse HubClient::send(const HttpRequest& request, const std::string& subject,
                             const std::function<bool(const HttpResponse&)>& enough) {
  using std::chrono::milliseconds;
  const auto deadline = std::chrono::steady_clock::now() + request.timeout;
  HttpRequest hop = request;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    hop.headers = request.headers;
    if (!settings_.token.empty() && origin_of(hop.url) == origin_of(settings_.endpoint)) {
      hop.headers.push_back("Authorization: Bearer " + settings_.token);
    }
    if (request.timeout.count() > 0) {
      const auto left = std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now());
      hop.timeout = std::max(left, milliseconds(1));
      hop.stall_timeout = std::chrono::ceil<std::chrono::seconds>(hop.timeout);
    }
    HttpResponse response;
    try {
      response = http_.send(hop);
    } catch (const TransientError& error) {
      throw TransientError(formatted("cannot fetch {} from {}", subject, error.what()));
    }
    if (response.succeeded()) return response;
    if (response.redirect.empty()) refuse(response, subject);
    if (enough && enough(response)) return response;
    hop.url = response.redirect;
  }
  fail("cannot fetch {}: {} redirects without end", subject, settings_.endpoint);
}

void HubClient::refuse(const HttpResponse& response, const std::string& subject) const {
  const int status = response.status;
  const std::string code = response.header("x-error-code");
  const std::string reason = response.header("x-error-message");
  const std::string answer = formatted("HTTP {}{}{}", status, reason.empty() ? "" : ": ", reason);
  const std::string message = formatted("cannot fetch {} from {} ({})", subject, settings_.endpoint, answer);
  if (status == 408 || status == 429 || status >= 500) throw TransientError(message);

  const char* token_advice = settings_.token.empty() ? "set HF_TOKEN to a token that may read it"
                                                     : "check that HF_TOKEN or the saved token may read it";
  if (code == "GatedRepo") {
    fail("{} is gated: ask for access at {}/{}, and {}", model_, settings_.endpoint, model_, token_advice);
  }
  if (code == "RevisionNotFound") fail("{}; there is no such branch, tag or commit", message);
  // The hub gives one answer for what is private and what does not exist.
  if (code != "EntryNotFound" && (status == 401 || status == 403 || status == 404)) {
    fail("{}, and no folder has that name; check the spelling or, for a private model, {}", message,
         token_advice);
  }
  throw Error(message);
}

std::string HubClient::file_url(const std::string& commit, const std::string& file) const {
  return formatted("{}/{}/resolve/{}/{}", settings_.endpoint, model_, commit, url_encoded(file, true));
}

}  // namespace katydid
