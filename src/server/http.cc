// Beast is used for its parser alone. Reading from the socket ourselves keeps a read pending while a reply is
// made, which is how a disconnect is noticed at once.

#include "server/http.h"

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <charconv>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_set>

#include "base/error.h"
#include "base/log.h"
#include "server/ascii.h"

namespace katydid::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using ErrorCode = boost::system::error_code;
using Tcp = asio::ip::tcp;

constexpr size_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 16 << 10;
constexpr size_t kBehindBytes = 64 << 10;
constexpr auto kSweepPeriod = std::chrono::milliseconds(100);
constexpr auto kLingerTime = std::chrono::seconds(5);
constexpr auto kShutdownTime = std::chrono::milliseconds(500);
constexpr auto kNever = Clock::time_point::max();

std::string to_string(boost::beast::string_view text) { return {text.data(), text.size()}; }

std::string decoded_path(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t index = 0; index < target.size(); ++index) {
    unsigned byte = 0;
    const char* digits = target.data() + index + 1;
    if (target[index] == '%' && index + 2 < target.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      path += static_cast<char>(byte);
      index += 2;
    } else {
      path += target[index];
    }
  }
  return path;
}

// How the request asked to be answered.
struct Framing {
  bool keep_alive = false;
  bool chunked = true;  // HTTP/1.0 has no chunks; there a stream ends with its connection
  bool header_only = false;
};

// Carries an answer from the threads that make it to the I/O thread.
class Outbox final : public HttpReply {
 public:
  struct Delivery {
    std::string bytes;
    bool complete = false;
    bool overflowed = false;
  };

  // `wake` asks the I/O thread to call `take`.
  Outbox(Framing framing, size_t max_unsent_bytes, std::function<void()> wake)
      : framing_(framing), max_unsent_bytes_(max_unsent_bytes), wake_(std::move(wake)) {}

  void send(const HttpResponse& response) override {
    std::string head = status_lines(response.status);
    if (!response.body.empty()) head += formatted("Content-Type: {}\r\n", response.content_type);
    for (const auto& [name, value] : response.headers) head += formatted("{}: {}\r\n", name, value);
    head += formatted("Content-Length: {}\r\n\r\n", response.body.size());

    const std::lock_guard lock(mutex_);
    if (!accepting() || streaming_) return;
    unsent_ = std::move(head);
    if (!framing_.header_only) unsent_ += response.body;
    complete_ = true;
    wake();
  }

  void stream(std::string_view events) override { append_events(events, false); }
  void end_stream(std::string_view last_events) override { append_events(last_events, true); }

  bool is_behind() override {
    const std::lock_guard lock(mutex_);
    return unsent_.size() > kBehindBytes;
  }

  void on_disconnect(std::function<void()> callback) override {
    std::unique_lock lock(mutex_);
    if (complete_) return;
    if (!disconnected_) {
      on_disconnect_ = std::move(callback);
      return;
    }
    lock.unlock();
    callback();
  }

  // While the socket is busy the bytes stay here, and the I/O thread comes back for them unasked.
  Delivery take(bool socket_busy) {
    const std::lock_guard lock(mutex_);
    if (socket_busy || overflowed_) return {.overflowed = overflowed_};
    woken_ = false;
    return {.bytes = std::exchange(unsent_, {}), .complete = complete_};
  }

  // Called by the I/O thread when it is done with this answer, sent or not.
  void detach() {
    std::unique_lock lock(mutex_);
    const std::function<void()> callback = std::exchange(on_disconnect_, nullptr);
    const bool cut_short = disconnected_ = !complete_;
    unsent_ = {};
    lock.unlock();
    if (cut_short && callback) callback();
  }

  const Framing& framing() const { return framing_; }

 private:
  bool accepting() const { return !complete_ && !disconnected_ && !overflowed_; }

  void wake() {
    if (!std::exchange(woken_, true)) wake_();
  }

  std::string status_lines(int status) const {
    return formatted("HTTP/1.1 {} {}\r\nAccess-Control-Allow-Origin: *\r\n{}", status,
                     to_string(http::obsolete_reason(static_cast<http::status>(status))),
                     framing_.keep_alive ? "" : "Connection: close\r\n");
  }

  void append_events(std::string_view events, bool last) {
    const std::lock_guard lock(mutex_);
    if (!accepting()) return;
    if (unsent_.size() > max_unsent_bytes_) {
      overflowed_ = true;
      wake_();
      return;
    }
    if (!std::exchange(streaming_, true)) {
      unsent_ = status_lines(200) +
                "Content-Type: text/event-stream; charset=utf-8\r\nCache-Control: no-cache\r\n"
                "X-Accel-Buffering: no\r\n" +
                (framing_.chunked ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n");
    }
    if (!framing_.chunked) {
      unsent_ += events;
    } else {
      // An empty chunk would end the stream.
      if (!events.empty()) unsent_.append(formatted("{:x}\r\n", events.size())).append(events).append("\r\n");
      if (last) unsent_ += "0\r\n\r\n";
    }
    complete_ = last;
    wake();
  }

  const Framing framing_;
  const size_t max_unsent_bytes_;
  const std::function<void()> wake_;
  std::mutex mutex_;
  std::function<void()> on_disconnect_;
  std::string unsent_;
  bool streaming_ = false;
  bool complete_ = false;
  bool disconnected_ = false;
  bool overflowed_ = false;
  bool woken_ = false;
};

class Connection;

// What connections share. Only the I/O thread touches it.
struct Site {
  HttpOptions options;
  HttpHandler& handler;
  asio::io_context context{1};
  std::unordered_set<std::shared_ptr<Connection>> connections;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Site& site, Tcp::socket socket) : site_(site), socket_(std::move(socket)) {}

  void start() {
    ErrorCode ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
    socket_.set_option(asio::socket_base::keep_alive(true), ignored);
    await_request();
  }

  void close() {
    if (state_ == State::kClosed) return;
    state_ = State::kClosed;
    ErrorCode ignored;
    socket_.close(ignored);
    if (outbox_) std::exchange(outbox_, nullptr)->detach();
    site_.connections.erase(shared_from_this());
  }

  bool overdue(Clock::time_point now) const { return now > deadline_; }
  bool answering() const { return state_ == State::kAnswering; }

  void time_out() {
    if (state_ == State::kReceiving) {
      refuse(408, "the request did not arrive in time");
    } else {
      close();
    }
  }

 private:
  enum class State { kIdle, kReceiving, kAnswering, kLingering, kClosed };

  void await_request() {
    state_ = State::kIdle;
    deadline_ = Clock::now() + site_.options.idle_timeout;
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(site_.options.max_body_bytes);
    parse();
    read();
  }

  void read() {
    // A client that pipelines more than this waits until the answer in hand has left.
    const bool backed_up = state_ == State::kAnswering && received_.size() > kMaxHeaderBytes;
    if (reading_ || backed_up || state_ == State::kClosed) return;
    reading_ = true;
    socket_.async_read_some(asio::buffer(read_buffer_),
                            [self = shared_from_this()](ErrorCode error, size_t count) {
                              self->reading_ = false;
                              if (error) return self->close();
                              self->on_received({self->read_buffer_.data(), count});
                            });
  }

  void on_received(std::string_view bytes) {
    if (state_ != State::kLingering) received_ += bytes;
    parse();
    read();
  }

  void parse() {
    if (state_ == State::kIdle) {
      // Some clients follow a body with a blank line.
      received_.erase(0, received_.find_first_not_of("\r\n"));
      if (received_.empty()) return;
      state_ = State::kReceiving;
      extend_deadline();
    }
    while (state_ == State::kReceiving && !received_.empty()) {
      const bool had_header = parser_->is_header_done();
      ErrorCode error;
      received_.erase(0, parser_->put(asio::buffer(received_), error));
      if (error == http::error::header_limit ||
          (error == http::error::need_more && received_.size() > kMaxHeaderBytes)) {
        return refuse(431, "the request's header exceeds " + formatted_bytes(kMaxHeaderBytes));
      }
      if (error == http::error::need_more) return;
      if (error == http::error::body_limit) {
        return refuse(413, "the request's body exceeds " + formatted_bytes(site_.options.max_body_bytes));
      }
      if (error) return refuse(400, "the request is not valid HTTP: " + error.message());
      if (parser_->is_done()) return dispatch();
      if (parser_->is_header_done()) extend_deadline();
      if (!had_header && lower_case(to_string(parser_->get()[http::field::expect])) == "100-continue") {
        write("HTTP/1.1 100 Continue\r\n\r\n");
      }
    }
  }

  void dispatch() {
    auto message = parser_->release();
    const std::string target = to_string(message.target());
    const size_t mark = target.find('?');
    HttpRequest request{.method = to_string(message.method_string()),
                        .path = decoded_path(target),
                        .query = mark == std::string::npos ? "" : target.substr(mark + 1),
                        .body = std::move(message.body())};
    for (const auto& field : message) {
      request.headers.emplace_back(lower_case(to_string(field.name_string())), to_string(field.value()));
    }
    const bool modern = message.version() >= 11;
    begin_answer({.keep_alive = modern && message.keep_alive(),
                  .chunked = modern,
                  .header_only = request.method == "HEAD"});
    site_.handler.handle(std::move(request), outbox_);
  }

  void refuse(int status, const std::string& message) {
    begin_answer({});
    outbox_->send(site_.handler.refusal(decoded_path(to_string(parser_->get().target())), status, message));
  }

  void begin_answer(Framing framing) {
    state_ = State::kAnswering;
    deadline_ = kNever;
    const auto wake = [&context = site_.context, connection = weak_from_this()] {
      asio::post(context, [connection] {
        if (const auto self = connection.lock()) self->flush();
      });
    };
    outbox_ = std::make_shared<Outbox>(framing, site_.options.max_unsent_bytes, wake);
  }

  void flush() {
    if (state_ != State::kAnswering) return;
    Outbox::Delivery delivery = outbox_->take(!sending_.empty());
    if (delivery.overflowed) {
      log_message(LogLevel::kWarning, "dropped a client that fell {} behind its stream",
                  formatted_bytes(site_.options.max_unsent_bytes));
      close();
    } else if (!delivery.bytes.empty()) {
      write(std::move(delivery.bytes));
    } else if (delivery.complete) {
      end_answer();
    }
  }

  void write(std::string bytes) {
    sending_ = std::move(bytes);
    write_from(0);
  }

  void write_from(size_t offset) {
    extend_deadline();
    socket_.async_write_some(asio::buffer(sending_) + offset,
                             [self = shared_from_this(), offset](ErrorCode error, size_t count) {
                               if (error) return self->close();
                               self->on_sent(offset + count);
                             });
  }

  void on_sent(size_t total) {
    if (total < sending_.size()) return write_from(total);
    std::string().swap(sending_);
    if (state_ == State::kAnswering) deadline_ = kNever;
    flush();
  }

  void end_answer() {
    const std::shared_ptr<Outbox> outbox = std::exchange(outbox_, nullptr);
    outbox->detach();
    if (outbox->framing().keep_alive) return await_request();
    // Closing with bytes unread would reset the connection, and the client could lose the answer.
    state_ = State::kLingering;
    deadline_ = Clock::now() + kLingerTime;
    ErrorCode ignored;
    socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    read();
  }

  void extend_deadline() { deadline_ = Clock::now() + site_.options.transfer_timeout; }

  Site& site_;
  Tcp::socket socket_;
  State state_ = State::kIdle;
  Clock::time_point deadline_ = kNever;
  std::optional<http::request_parser<http::string_body>> parser_;
  std::shared_ptr<Outbox> outbox_;
  std::string received_;
  std::string sending_;
  bool reading_ = false;
  std::array<char, kReadBytes> read_buffer_;
};

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const HttpOptions& options, HttpHandler& handler) : site_{options, handler} {
    listen();
    sweep();
    thread_ = std::thread([this] { run(); });
  }

  ~Listener() {
    asio::post(site_.context, [this] {
      ErrorCode ignored;
      acceptor_.close(ignored);
      stop_by_ = Clock::now() + kShutdownTime;
      timer_.cancel();
    });
    thread_.join();
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }

 private:
  void listen() {
    const HttpOptions& options = site_.options;
    ErrorCode error;
    const auto found =
        Tcp::resolver(site_.context)
            .resolve(options.host, std::to_string(options.port), Tcp::resolver::passive, error);
    if (error || found.empty()) fail("--host {} is not a known address: {}", options.host, error.message());
    // For a name with both kinds of address, such as localhost, IPv4 is what every client can reach.
    endpoint_ = found.begin()->endpoint();
    for (const auto& entry : found) {
      if (!endpoint_.address().is_v4() && entry.endpoint().address().is_v4()) endpoint_ = entry.endpoint();
    }
    acceptor_.open(endpoint_.protocol(), error);
    if (!error) acceptor_.set_option(asio::socket_base::reuse_address(true), error);
    if (!error) acceptor_.bind(endpoint_, error);
    if (!error) acceptor_.listen(asio::socket_base::max_listen_connections, error);
    if (error) fail("cannot listen on --host {} --port {}: {}", options.host, options.port, error.message());
    endpoint_ = acceptor_.local_endpoint();
  }

  void run() {
    while (!site_.context.stopped()) {
      try {
        site_.context.run();
      } catch (const std::exception& error) {
        log_message(LogLevel::kError, "a connection failed: {}", error.what());
      }
    }
  }

  void accept() {
    if (accepting_ || !acceptor_.is_open()) return;
    accepting_ = true;
    acceptor_.async_accept([this](ErrorCode error, Tcp::socket socket) {
      accepting_ = false;
      // Out of descriptors, most likely. The next sweep tries again.
      if (error) return;
      accept();
      const auto connection = std::make_shared<Connection>(site_, std::move(socket));
      site_.connections.insert(connection);
      connection->start();
    });
  }

  // One timer for all deadlines, so that moving one costs a store and not a timer operation per token.
  void sweep() {
    const Clock::time_point now = Clock::now();
    const bool stopping = stop_by_ != kNever;
    std::vector<std::shared_ptr<Connection>> due;
    for (const auto& connection : site_.connections) {
      if (stopping ? now > stop_by_ || !connection->answering() : connection->overdue(now)) {
        due.push_back(connection);
      }
    }
    for (const auto& connection : due) stopping ? connection->close() : connection->time_out();
    if (stopping && site_.connections.empty()) return site_.context.stop();
    accept();
    timer_.expires_after(kSweepPeriod);
    timer_.async_wait([this](ErrorCode) { sweep(); });
  }

  Site site_;
  Tcp::acceptor acceptor_{site_.context};
  asio::steady_timer timer_{site_.context};
  Tcp::endpoint endpoint_;
  Clock::time_point stop_by_ = kNever;
  bool accepting_ = false;
  std::thread thread_;
};

HttpServer::HttpServer(const HttpOptions& options, HttpHandler& handler)
    : listener_(std::make_unique<Listener>(options, handler)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->endpoint().port(); }

bool HttpServer::on_loopback() const { return listener_->endpoint().address().is_loopback(); }

std::string HttpServer::url() const {
  const asio::ip::address address = listener_->endpoint().address();
  const std::string host = address.is_v6() ? "[" + address.to_string() + "]" : address.to_string();
  return formatted("http://{}:{}", host, port());
}

}  // namespace katydid::server
