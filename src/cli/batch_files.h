#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/descriptor.h"
#include "server/protocol.h"

// OpenAI's batch format: a file of requests and a file of results, each one JSON object a line.
namespace katydid::cli {

struct BatchRequest {
  size_t line = 0;
  // Derived from the request and the model, so that a result is known again wherever its line has moved.
  std::string id;
  std::string custom_id = "null";  // as JSON
  uint64_t draw_key = 0;           // from custom_id alone, so that a resumed run draws as a whole one does
  const server::Protocol* protocol = nullptr;
  std::string body;
  std::string fault;  // why the line is no request, if it is none
};

// One for each line that is not blank.
std::vector<BatchRequest> read_batch_requests(const std::filesystem::path& path, const std::string& model);

// Results are written as they come, so a killed run loses only the requests in flight.
class BatchResults {
 public:
  // Keeps the successes that an earlier run of `requests` left at `path`, and refuses a file that holds
  // anything but results of them. An empty path is standard output.
  BatchResults(std::filesystem::path path, const std::vector<BatchRequest>& requests);

  bool has(const BatchRequest& request) const { return kept_.contains(request.id); }

  // Both return the error's message, which is empty for a success.
  std::string add(const BatchRequest& request, const server::HttpResponse& response);
  std::string add_fault(const BatchRequest& request);

 private:
  void open_locked(const std::filesystem::path& path, int flags);
  void resume(const std::vector<BatchRequest>& requests);
  void write_text(std::string_view text) const;

  std::filesystem::path path_;
  std::unique_ptr<Descriptor> file_;
  std::unordered_set<std::string> kept_;
};

}  // namespace katydid::cli
