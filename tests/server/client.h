#pragma once

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <functional>
#include <string>
#include <string_view>
#include <thread>

#include "base/error.h"

namespace katydid::testing {

// A raw connection to a test's own server, so that a test decides every byte and when it is sent.
class RawClient {
 public:
  explicit RawClient(int port) : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 30};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{.sin_family = AF_INET,
                              .sin_port = htons(static_cast<uint16_t>(port)),
                              .sin_addr = {htonl(INADDR_LOOPBACK)}};
    KATYDID_CHECK(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }
  ~RawClient() { close(socket_); }
  RawClient(const RawClient&) = delete;
  RawClient& operator=(const RawClient&) = delete;

  RawClient& send(std::string_view bytes) {
    KATYDID_CHECK(::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
    return *this;
  }

  // These ask the server to close the connection after its answer.
  RawClient& get(std::string_view path) {
    return send(formatted("GET {} HTTP/1.1\r\nConnection: close\r\n\r\n", path));
  }
  RawClient& post(std::string_view path, std::string_view body) {
    return send(
        formatted("POST {} HTTP/1.1\r\nConnection: close\r\nContent-Type: "
                  "application/json\r\nContent-Length: {}\r\n\r\n{}",
                  path, body.size(), body));
  }

  std::string read_through(std::string_view ending) {
    while (received_.find(ending) == std::string::npos) {
      if (!receive()) fail("the connection closed after: {}", received_);
    }
    std::string text = received_.substr(0, received_.find(ending) + ending.size());
    received_.erase(0, text.size());
    return text;
  }

  std::string read_to_end() {
    while (receive()) {
    }
    return std::move(received_);
  }

 private:
  bool receive() {
    std::array<char, 65536> buffer{};
    const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
    if (count < 0) fail("nothing more arrived after: {}", received_);
    received_.append(buffer.data(), count);
    return count > 0;
  }

  int socket_;
  std::string received_;
};

inline bool comes_true(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace katydid::testing
