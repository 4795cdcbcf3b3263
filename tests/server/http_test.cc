#include "server/http.h"

#include <atomic>
#include <future>

#include "tests/server/client.h"
#include "tests/support/errors.h"

namespace katydid::server {
namespace {

using namespace std::chrono_literals;
using katydid::testing::comes_true;
using katydid::testing::RawClient;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

// Echoes every request but one for /hold, whose reply is the test's to write.
class Http : public ::testing::Test, public HttpHandler {
 protected:
  void handle(HttpRequest request, std::shared_ptr<HttpReply> reply) override {
    if (request.path != "/hold") return reply->send({.body = "<" + request.path + " " + request.body + ">"});
    reply->on_disconnect([this] { ++disconnects_; });
    held_.set_value(std::move(reply));
  }

  HttpResponse refusal(const std::string& /*path*/, int status, const std::string& message) override {
    return {status, message};
  }

  int start(HttpOptions options = {}) {
    options.port = 0;
    server_ = std::make_unique<HttpServer>(options, *this);
    return server_->port();
  }

  std::shared_ptr<HttpReply> held_reply() { return held_.get_future().get(); }

  std::promise<std::shared_ptr<HttpReply>> held_;
  std::atomic<int> disconnects_ = 0;
  std::unique_ptr<HttpServer> server_;
};

TEST_F(Http, AnswersPipelinedRequestsInOrderOnOneConnection) {
  RawClient client(start());
  client.send("GET /hold HTTP/1.1\r\n\r\nPOST /a%2Fb%?x=1 HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi\r\n");
  held_reply()->send({.body = "<first>"});
  EXPECT_THAT(client.read_through(">"), EndsWith("Content-Length: 7\r\n\r\n<first>"));
  EXPECT_THAT(client.read_through(">"), EndsWith("</a/b% hi>"));
  EXPECT_THAT(client.get("/last").read_to_end(), EndsWith("</last >"));
}

TEST_F(Http, ReadsAChunkedBodyThatArrivesByteByByte) {
  RawClient client(start());
  const std::string request =
      "POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n";
  for (const char& byte : request) {
    client.send({&byte, 1});
    std::this_thread::sleep_for(200us);
  }
  EXPECT_THAT(client.read_through(">"), EndsWith("</a abc>"));
}

TEST_F(Http, InvitesTheBodyWhenAskedTo) {
  RawClient client(start());
  client.send("POST /a HTTP/1.1\r\nExpect: 100-Continue\r\nContent-Length: 2\r\n\r\n");
  EXPECT_EQ(client.read_through("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  EXPECT_THAT(client.send("hi").read_through(">"), EndsWith("</a hi>"));
}

TEST_F(Http, LeavesTheBodyOutOfAnAnswerToHead) {
  RawClient client(start());
  EXPECT_THAT(client.send("HEAD /a HTTP/1.0\r\n\r\n").read_to_end(), EndsWith("Content-Length: 5\r\n\r\n"));
}

TEST_F(Http, RefusesWhatItCannotRead) {
  const int port = start({.max_body_bytes = 100});
  const std::pair<std::string, std::string> cases[] = {
      {"hello\r\n\r\n", "400"},
      {"POST /a HTTP/1.1\r\nContent-Length: -1\r\n\r\n", "400"},
      {"POST /a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 101\r\n\r\n", "413"},
      {"POST /a HTTP/1.1\r\nContent-Length: 4000000\r\n\r\n" + std::string(4'000'000, 'x'), "413"},
      {"POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n", "413"},
      {"GET /a HTTP/1.1\r\nLong: " + std::string(100'000, 'x'), "431"},
  };
  for (const auto& [request, status] : cases) {
    EXPECT_THAT(RawClient(port).send(request).read_to_end(), StartsWith("HTTP/1.1 " + status))
        << request.substr(0, 60);
  }
  EXPECT_THAT(RawClient(port).post("/a", std::string(100, 'x')).read_to_end(), StartsWith("HTTP/1.1 200"));
}

TEST_F(Http, TimesOutIdleAndHalfSentRequestsButNotSlowAnswers) {
  const int port = start({.idle_timeout = 300ms, .transfer_timeout = 300ms});
  RawClient waiting(port);
  waiting.get("/hold");
  RawClient idle(port);
  RawClient half_header(port);
  half_header.send("GET /a HT");
  RawClient half_body(port);
  half_body.send("POST /a HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf");

  EXPECT_EQ(idle.read_to_end(), "");
  EXPECT_THAT(half_header.read_to_end(), StartsWith("HTTP/1.1 408"));
  EXPECT_THAT(half_body.read_to_end(), StartsWith("HTTP/1.1 408"));
  held_reply()->send({.body = "late"});
  EXPECT_THAT(waiting.read_to_end(), EndsWith("late"));
}

TEST_F(Http, StreamsInChunksAndKeepsTheConnection) {
  RawClient client(start());
  client.send("GET /hold HTTP/1.1\r\n\r\n");
  const auto reply = held_reply();
  reply->stream("one");
  EXPECT_THAT(client.read_through("\r\n\r\n3\r\none\r\n"), HasSubstr("text/event-stream"));
  reply->stream("");
  reply->end_stream("and the last");
  reply->stream("too late");
  EXPECT_EQ(client.read_through("0\r\n\r\n"), "c\r\nand the last\r\n0\r\n\r\n");
  EXPECT_THAT(client.get("/a").read_to_end(), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(disconnects_, 0);
}

TEST_F(Http, StreamsWithoutChunksToAnOldClient) {
  RawClient client(start());
  client.send("GET /hold HTTP/1.0\r\n\r\n");
  held_reply()->end_stream("all");
  EXPECT_THAT(client.read_to_end(), AllOf(EndsWith("\r\n\r\nall"), Not(HasSubstr("chunked"))));
}

TEST_F(Http, NoticesADisconnectWithoutHavingWritten) {
  RawClient(start()).get("/hold");
  const auto reply = held_reply();
  EXPECT_TRUE(comes_true([&] { return disconnects_ == 1; }));
  reply->on_disconnect([this] { ++disconnects_; });
  EXPECT_EQ(disconnects_, 2);
}

TEST_F(Http, DropsAClientThatFallsTooFarBehind) {
  RawClient client(start({.max_unsent_bytes = 1 << 20}));
  client.get("/hold");
  const auto reply = held_reply();
  EXPECT_TRUE(comes_true([&] {
    reply->stream(std::string(1 << 18, 'x'));
    return disconnects_ == 1;
  }));
}

TEST_F(Http, DropsAClientThatStopsReading) {
  RawClient client(start({.transfer_timeout = 300ms}));
  client.get("/hold");
  held_reply()->stream(std::string(size_t{48} << 20, 'x'));
  EXPECT_TRUE(comes_true([&] { return disconnects_ == 1; }));
}

TEST_F(Http, DisconnectsClientsWhenItStops) {
  RawClient client(start());
  client.get("/hold");
  const auto reply = held_reply();
  server_.reset();
  EXPECT_EQ(disconnects_, 1);
  reply->send({});
  EXPECT_EQ(client.read_to_end(), "");
}

TEST_F(Http, NamesAPortThatIsInUse) {
  const int port = start();
  EXPECT_FAILS_WITH(HttpServer({.port = port}, *this), formatted("--port {}", port));
}

}  // namespace
}  // namespace katydid::server
