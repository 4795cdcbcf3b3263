#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "katydid/error.h"

namespace katydid {

// A failure that another try may not meet.
class TransientError : public Error {
 public:
  using Error::Error;
};

struct HttpResponse {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // an absolute URL, or empty
  std::string error_body;                      // the start of the body of a response that did not succeed

  bool succeeded() const { return status >= 200 && status < 300; }
  // Empty when there is no such header.
  std::string header(const std::string& name) const;
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;  // each "Name: value"
  std::string body;                  // when there is one, the method is POST
  // Takes the body of a successful response, piece by piece, and may throw. Without it the method is HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
  std::chrono::milliseconds timeout{0};  // for the whole exchange; zero for none
  std::chrono::seconds stall_timeout{10};
};

// "https://host:port" of a URL.
std::string_view origin_of(std::string_view url);

// HTTP and HTTPS through libcurl, keeping connections open between requests. For one thread at a time.
class HttpClient {
 public:
  HttpClient();
  ~HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  // Follows no redirect. Throws when no whole response arrives, but not for its status.
  HttpResponse send(const HttpRequest& request);

 private:
  void* handle_;
};

}  // namespace katydid
