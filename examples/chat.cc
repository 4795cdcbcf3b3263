// Asks a model one question and prints the answer as it is written.
//
//   example-chat HuggingFaceTB/SmolLM2-135M-Instruct "Why do katydids sing?"

#include <future>
#include <iostream>

#include "katydid/engine.h"

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: example-chat MODEL QUESTION\n";
    return 2;
  }
  try {
    std::promise<katydid::Event> last_event;
    katydid::Engine engine({.model = argv[1]});

    katydid::Request request;
    request.prompt = engine.tokenize_chat({{.role = "user", .content = argv[2]}});
    request.sampling.temperature = 0;
    request.sampling.max_tokens = 200;

    // Engine::generate does the waiting for those who want the whole reply at once.
    std::future<katydid::Event> finished = last_event.get_future();
    engine.submit(request, [&](const katydid::Event& event) {
      std::cout << event.text << std::flush;
      if (event.last) last_event.set_value(event);
    });

    const katydid::Event end = finished.get();
    if (end.finish_reason == katydid::FinishReason::kError) throw katydid::Error(end.error);
    std::cout << "\n(" << end.prompt_tokens << " tokens in, " << end.completion_tokens << " out)\n";
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
