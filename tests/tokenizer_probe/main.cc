// Lets tests/text/test_tokenizer.py compare the tokenizer with Python's.
//
// Usage: tokenizer-probe FOLDER, with {"texts": [...], "ids": [[...], ...]} on standard input. It may
// also have "pairs": [[first, second, limit], ...].

#include <iostream>
#include <sstream>

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

namespace katydid {
namespace {

Json probe(const Tokenizer& tokenizer, const Json& request) {
  Json reply = {{"size", tokenizer.vocabulary_size()},
                {"bos", tokenizer.bos_id().value_or(-1)},
                {"eos", tokenizer.eos_id().value_or(-1)},
                {"ids", Json::array()},
                {"texts", Json::array()}};
  // Odd-numbered items have their special tokens added or skipped.
  for (const Json& text : request["texts"]) {
    reply["ids"].push_back(tokenizer.encode(text.get<std::string>(), reply["ids"].size() % 2 == 1));
  }
  for (const Json& ids : request["ids"]) {
    reply["texts"].push_back(
        tokenizer.decode(ids.get<std::vector<int32_t>>(), reply["texts"].size() % 2 == 1));
  }
  for (const Json& item : request.value("pairs", Json::array())) {
    const Tokenizer::Pair pair =
        tokenizer.encode_pair(item[0].get<std::string>(), item[1].get<std::string>(), item[2].get<size_t>());
    reply["pairs"].push_back({pair.ids, pair.second_type_from.value_or(pair.ids.size())});
  }
  return reply;
}

}  // namespace
}  // namespace katydid

int main(int count, char** arguments) {
  if (count != 2) return 2;
  try {
    const katydid::Tokenizer tokenizer(arguments[1]);
    std::ostringstream input;
    std::ios::sync_with_stdio(false);
    input << std::cin.rdbuf();
    // A strict dump, which fails on text that is not valid UTF-8.
    std::cout << katydid::probe(tokenizer, katydid::parse_json(input.str(), "the input")).dump();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
