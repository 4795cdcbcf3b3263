#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/hub/http_client.h"
#include "checkpoint/hub/settings.h"

namespace katydid {

struct Listing {
  std::string commit;
  std::vector<std::string> files;  // sorted, and each safe to append to a folder
};

struct RemoteFile {
  std::string name;
  std::string etag;  // safe as a file name
  std::optional<uint64_t> size;
};

// Calls `attempt` until it ends without a TransientError, pausing ever longer, and gives up after `tries`
// failures in a row. A failure after which `advanced` is true starts a new row.
void with_retries(int tries, const std::function<void()>& attempt,
                  const std::function<bool()>& advanced = {});

// The hub's HTTP interface to one model. Each call makes one try. For one thread at a time.
class HubClient {
 public:
  HubClient(const HubSettings& settings, std::string model);

  Listing list(const std::string& revision, std::chrono::milliseconds timeout);
  RemoteFile describe(const std::string& commit, const std::string& file);
  // Asks for a file from byte `offset` on. `receive` is told where each piece belongs, since a server may
  // start from the beginning all the same.
  void read(const std::string& commit, const std::string& file, uint64_t offset,
            const std::function<void(uint64_t position, std::string_view bytes)>& receive);

 private:
  // Follows redirects until `enough` accepts one, and throws for a status that is an error.
  HttpResponse send(const HttpRequest& request, const std::string& subject,
                    const std::function<bool(const HttpResponse&)>& enough = {});
  [[noreturn]] void refuse(const HttpResponse& response, const std::string& subject) const;
  std::string file_url(const std::string& commit, const std::string& file) const;

  const HubSettings& settings_;
  std::string model_;
  HttpClient http_;
};

}  // namespace katydid
