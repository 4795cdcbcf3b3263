#include "cli/batch_files.h"

#include <sys/file.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/file.h"
#include "base/json.h"
#include "server/ascii.h"
#include "server/fields.h"
#include "server/server.h"

namespace katydid::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kResultStart = R"({"id":"batch_req_)";

struct Line {
  size_t number;
  std::string_view text;
};

std::vector<Line> filled_lines(std::string_view text) {
  std::vector<Line> lines;
  for (size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(std::min<size_t>(text.size(), text.starts_with("\r\n") ? 2 : 1));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back({number, line});
  }
  return lines;
}

// FNV-1a, because std::hash may differ between the run that is killed and the one that resumes.
uint64_t stable_hash(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

std::string result_id(const std::string& text) { return formatted("batch_req_{:016x}", stable_hash(text)); }

// Fills in as much as is right before it throws.
void read_request(std::string_view text, const std::string& model, BatchRequest& request) {
  const Json line = parse_json(text, "the line");
  if (!line.is_object()) fail("the line must be one JSON object");
  const server::Field fields(line);
  if (!fields["custom_id"]) fail("custom_id is missing");
  const Json& custom_id = fields["custom_id"].json();
  if (!custom_id.is_string() && !custom_id.is_number_integer()) fields["custom_id"].reject_as_not("a string");
  request.custom_id = json_text(custom_id);
  request.draw_key = stable_hash(request.custom_id);
  if (server::lower_case(fields["method"].string().value_or("post")) != "post") {
    fields["method"].reject_as_not("POST");
  }
  if (!fields["url"]) fail("url is missing");
  request.protocol = server::Server::protocol_at(fields["url"].string().value_or(""));
  if (request.protocol == nullptr) fields["url"].reject_as_not("a route such as /v1/chat/completions");
  const Json* body = fields["body"].object();
  if (body == nullptr) fail("body is missing");
  if (fields["body"]["stream"].boolean().value_or(false)) fail("body.stream is not supported in a batch");
  request.body = json_text(*body);
  request.id = result_id(model + request.custom_id + json_text(fields["url"].json()) + request.body);
}

std::string result_line(const BatchRequest& request, const Json& response, const Json& error) {
  return formatted(R"({{"id":"{}","custom_id":{},"response":{},"error":{}}})"
                   "\n",
                   request.id, request.custom_id, json_text(response), json_text(error));
}

Json error_object(const BatchRequest& request, const char* code, const std::string& message) {
  return {{"code", code}, {"message", message}, {"line", request.line}};
}

// What a kill in the middle of a write leaves.
bool is_cut_short(std::string_view line) {
  return (line.starts_with(kResultStart) || kResultStart.starts_with(line)) && !Json::accept(line);
}

}  // namespace

std::vector<BatchRequest> read_batch_requests(const fs::path& path, const std::string& model) {
  const std::string text = read_text_file(path);
  std::vector<BatchRequest> requests;
  std::unordered_map<std::string, size_t> first_lines;
  for (const Line& line : filled_lines(text)) {
    BatchRequest& request = requests.emplace_back(BatchRequest{.line = line.number});
    try {
      read_request(line.text, model, request);
      const auto [first, added] = first_lines.emplace(request.custom_id, line.number);
      if (!added) fail("custom_id {} is already used on line {}", request.custom_id, first->second);
    } catch (const std::exception& error) {
      request.fault = error.what();
      request.id = result_id(formatted("line {}", line.number));
    }
  }
  if (requests.empty()) fail("{} holds no requests", path.string());
  const auto is_sound = [](const BatchRequest& request) { return request.fault.empty(); };
  if (std::none_of(requests.begin(), requests.end(), is_sound)) {
    fail("{} must hold one request on each line, and has none; line {}: {}", path.string(),
         requests.front().line, requests.front().fault);
  }
  return requests;
}

BatchResults::BatchResults(fs::path path, const std::vector<BatchRequest>& requests)
    : path_(std::move(path)) {
  if (path_.empty()) return;
  if (fs::exists(path_) && !fs::is_regular_file(path_)) {
    file_ = std::make_unique<Descriptor>(path_, O_WRONLY);
    return;
  }
  open_locked(path_, O_APPEND);
  resume(requests);
}

void BatchResults::open_locked(const fs::path& path, int flags) {
  auto file = std::make_unique<Descriptor>(path, O_WRONLY | O_CREAT | flags);
  // Some network file systems have no locks, which is no reason to stop.
  if (flock(file->number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    fail("another batch is writing {}", path_.string());
  }
  file_ = std::move(file);
}

void BatchResults::resume(const std::vector<BatchRequest>& requests) {
  std::unordered_set<std::string_view> wanted;
  for (const BatchRequest& request : requests) wanted.insert(request.id);
  const std::string text = read_text_file(path_);
  const std::vector<Line> lines = filled_lines(text);
  std::string successes;
  for (const Line& line : lines) {
    if (&line == &lines.back() && is_cut_short(line.text)) break;
    if (!line.text.starts_with(kResultStart)) {
      fail("{} holds something other than batch results; name another --output-file", path_.string());
    }
    Json result = parse_json(line.text, formatted("line {} of {}", line.number, path_.string()));
    if (!result["error"].is_null()) continue;
    const std::string id = result["id"].get<std::string>();
    if (!wanted.contains(id)) {
      fail(
          "{} answers a different request or model under custom_id {}; remove its line {}, or name another "
          "--output-file",
          path_.string(), json_text(result["custom_id"]), line.number);
    }
    if (kept_.insert(id).second) successes.append(line.text).append("\n");
  }
  if (successes == text) return;
  // Replaced whole, so that a kill at this point loses nothing either.
  const fs::path target = fs::canonical(path_);
  const fs::path replacement = target.string() + ".resuming";
  const std::unique_ptr<Descriptor> held = std::move(file_);
  open_locked(replacement, O_TRUNC);
  std::error_code unsupported;
  fs::permissions(replacement, fs::status(target).permissions(), unsupported);
  write_text(successes);
  if (fsync(file_->number()) != 0) fail("cannot write {}: {}", replacement.string(), std::strerror(errno));
  fs::rename(replacement, target);
}

std::string BatchResults::add(const BatchRequest& request, const server::HttpResponse& response) {
  const Json body = parse_json(response.body, "the response");
  std::string message;
  Json error;
  if (response.status != 200) {
    const Json details = body.value("error", body);
    message = details.is_object() ? details.value("message", response.body) : response.body;
    error = error_object(request, response.status < 500 ? "invalid_request" : "server_error", message);
  }
  write_text(result_line(
      request, {{"status_code", response.status}, {"request_id", request.id}, {"body", body}}, error));
  return message;
}

std::string BatchResults::add_fault(const BatchRequest& request) {
  write_text(result_line(request, nullptr, error_object(request, "invalid_line", request.fault)));
  return request.fault;
}

void BatchResults::write_text(std::string_view text) const {
  while (!text.empty()) {
    const ssize_t count = write(file_ ? file_->number() : STDOUT_FILENO, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(count);
    } else if (errno != EINTR) {
      fail("cannot write {}: {}", file_ ? path_.string() : "the results", std::strerror(errno));
    }
  }
}

}  // namespace katydid::cli
