#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "katydid/error.h"
#include "text/jinja/value.h"

namespace katydid::jinja {

class SyntaxError : public Error {
 public:
  SyntaxError(int line, const std::string& message) : Error(message), line_(line) {}
  int line() const { return line_; }

 private:
  int line_;
};

struct Token {
  // The delimiters "{{", "}}", "{%" and "%}" are symbols, like the operators.
  enum class Type : uint8_t { kText, kName, kSymbol, kLiteral, kEnd };

  Type type;
  int line;
  std::string spelling;  // of a name or a symbol
  Value value;           // of text or a literal
};

// Cuts a template into tokens as Jinja does with trim_blocks and lstrip_blocks on. Comments and the white
// space that tags remove are gone; the last token is kEnd. Throws SyntaxError.
std::vector<Token> tokenize(std::string_view source);

}  // namespace katydid::jinja
