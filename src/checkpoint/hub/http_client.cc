#include "checkpoint/hub/http_client.h"

#include <curl/curl.h>

#include <array>
#include <cctype>
#include <cstdlib>
#include <exception>
#include <filesystem>

#include "base/shared_library.h"

namespace katydid {
namespace {

// CURLOPT_QUICK_EXIT, which headers before 7.87 lack. Without it a timeout waits for a stuck name lookup.
constexpr auto kQuickExit = static_cast<CURLoption>(322);
constexpr size_t kMaxErrorBytes = 1000;

struct Curl {
  decltype(&curl_easy_init) create = nullptr;
  decltype(&curl_easy_cleanup) destroy = nullptr;
  decltype(&curl_easy_reset) reset = nullptr;
  decltype(&curl_easy_setopt) set = nullptr;
  decltype(&curl_easy_getinfo) get = nullptr;
  decltype(&curl_easy_perform) perform = nullptr;
  decltype(&curl_easy_strerror) describe = nullptr;
  decltype(&curl_slist_append) append = nullptr;
  decltype(&curl_slist_free_all) free_list = nullptr;

  Curl() {
    const SharedLibrary library{"libcurl.so.4", "libcurl-gnutls.so.4"};
    if (!library.loaded()) fail("downloading needs libcurl: install the libcurl4 package, or name a folder");
    library.bind(create, "curl_easy_init");
    library.bind(destroy, "curl_easy_cleanup");
    library.bind(reset, "curl_easy_reset");
    library.bind(set, "curl_easy_setopt");
    library.bind(get, "curl_easy_getinfo");
    library.bind(perform, "curl_easy_perform");
    library.bind(describe, "curl_easy_strerror");
    library.bind(append, "curl_slist_append");
    library.bind(free_list, "curl_slist_free_all");
    decltype(&curl_global_init) initialize = nullptr;
    library.bind(initialize, "curl_global_init");
    if (initialize(CURL_GLOBAL_DEFAULT) != CURLE_OK) fail("libcurl cannot start");
  }
};

const Curl& curl() {
  static const Curl instance;
  return instance;
}

struct Exchange {
  const HttpRequest& request;
  HttpResponse response;
  std::exception_ptr failure;  // which must not unwind through libcurl
};

size_t on_header(char* data, size_t /*unit*/, size_t size, void* context) {
  HttpResponse& response = static_cast<Exchange*>(context)->response;
  std::string line(data, size);
  line.erase(line.find_last_not_of(" \t\r\n") + 1);
  if (line.starts_with("HTTP/")) {
    // A proxy's own response may have come first.
    response = {.status = static_cast<int>(std::strtol(line.c_str() + line.find(' ') + 1, nullptr, 10))};
  } else if (const size_t colon = line.find(':'); colon != std::string::npos) {
    std::string name = line.substr(0, colon);
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    response.headers[name] = line.erase(0, line.find_first_not_of(" \t", colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t /*unit*/, size_t size, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  try {
    HttpResponse& response = exchange.response;
    if (response.succeeded()) {
      exchange.request.receive(response, {data, size});
    } else {
      response.error_body +=
          std::string_view(data, size).substr(0, kMaxErrorBytes - response.error_body.size());
    }
    return size;
  } catch (...) {
    exchange.failure = std::current_exception();
    return 0;
  }
}

// The curl program reads these variables, but the library does not.
void set_certificates(CURL* handle) {
  for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
    if (const char* file = std::getenv(name); file != nullptr && *file != '\0') {
      std::error_code ignored;
      curl().set(handle, std::filesystem::is_directory(file, ignored) ? CURLOPT_CAPATH : CURLOPT_CAINFO,
                 file);
      break;
    }
  }
  if (const char* folder = std::getenv("SSL_CERT_DIR"); folder != nullptr && *folder != '\0') {
    curl().set(handle, CURLOPT_CAPATH, folder);
  }
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

std::string_view origin_of(std::string_view url) {
  return url.substr(0, url.find_first_of("/?#", url.find("://") + 3));
}

HttpClient::HttpClient() : handle_(curl().create()) {
  if (handle_ == nullptr) fail("libcurl cannot start");
}

HttpClient::~HttpClient() { curl().destroy(handle_); }

HttpResponse HttpClient::send(const HttpRequest& request) {
  // Messages name the origin alone, since the rest of a storage URL is a signature.
  const std::string_view origin = origin_of(request.url);
  if (!origin.starts_with("https://") && !origin.starts_with("http://")) {
    fail("{} is not an HTTP or HTTPS address", origin);
  }
  Exchange exchange{request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  curl_slist* headers = nullptr;
  for (const std::string& header : request.headers) headers = curl().append(headers, header.c_str());

  const auto set = [&](CURLoption option, auto value) { curl().set(handle_, option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers);
  set(CURLOPT_USERAGENT, "katydid/" KATYDID_VERSION);
  set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
  if (!request.body.empty()) {
    set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
    set(CURLOPT_POSTFIELDS, request.body.data());
  }
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_HEADERDATA, &exchange);
  set(CURLOPT_WRITEFUNCTION, on_body);
  set(CURLOPT_WRITEDATA, &exchange);
  set(CURLOPT_ERRORBUFFER, detail.data());
  set(CURLOPT_BUFFERSIZE, 512L * 1024);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TIMEOUT_MS, static_cast<long>(request.timeout.count()));
  set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(request.stall_timeout.count()));
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(request.stall_timeout.count()));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(kQuickExit, 1L);
  set_certificates(handle_);

  const CURLcode code = curl().perform(handle_);
  const char* redirect = nullptr;
  curl().get(handle_, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) exchange.response.redirect = redirect;
  curl().reset(handle_);
  curl().free_list(headers);

  if (exchange.failure) std::rethrow_exception(exchange.failure);
  if (code == CURLE_OK) return exchange.response;
  const std::string message =
      formatted("{}: {}", origin, detail[0] != 0 ? detail.data() : curl().describe(code));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    fail("{}; SSL_CERT_FILE names the certificates to trust", message);
  }
  throw TransientError(message);
}

}  // namespace katydid
