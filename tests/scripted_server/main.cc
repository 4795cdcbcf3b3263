// The real server and engine over dummy weights, with the device's choice of tokens replaced by a script:
//
//   scripted-server serve FOLDER REASONING_PARSER TOOL_CALL_PARSER API_KEY
//
// FOLDER/reply holds a serial number and then token ids, and is written afresh before each request.

#include <chrono>
#include <fstream>
#include <iterator>
#include <thread>
#include <vector>

#include "base/log.h"
#include "cli/signals.h"
#include "server/server.h"
#include "tests/support/scripted_backend.h"

int main(int count, char** arguments) {
  using namespace katydid;
  if (count < 6) return 2;
  const std::string folder = arguments[2];

  testing::DeviceScript script;
  script.choose_with([&folder, serial = -1, start = 0](const SamplingRow& row) mutable {
    std::ifstream file(folder + "/reply");
    const std::vector<int32_t> numbers(std::istream_iterator<int32_t>(file), {});
    if (std::exchange(serial, numbers.at(0)) != numbers.at(0)) start = row.position;
    return std::optional(numbers.at(1 + row.position - start));
  });

  server::ServerOptions options;
  options.http.port = 0;
  options.api_key = arguments[5];
  options.serving = {
      .model_name = "scripted", .reasoning_parser = arguments[3], .tool_call_parser = arguments[4]};
  server::Server server(options);
  const cli::SignalCatcher terminate(SIGTERM);
  server.start(script.start({.model = folder,
                             .load_format = LoadFormat::kDummy,
                             .device = Device::kCpu,
                             .threads = 1,
                             .max_total_tokens = 8192,
                             .overlap = false}));
  log_message(LogLevel::kInfo, "serving a script at {}", server.url());
  while (!terminate.caught()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
}
