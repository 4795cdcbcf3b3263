#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace katydid::jinja {

// Walks a template's tokens and parses what stands inside its tags, with Jinja's precedence.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens);

 protected:
  using Type = Node::Type;

  // One level of nesting for as long as it lives, so that no template can overflow the stack.
  class Nesting {
   public:
    explicit Nesting(ExpressionParser& parser);
    ~Nesting() { --parser_.nesting_; }
    Nesting(const Nesting&) = delete;
    Nesting& operator=(const Nesting&) = delete;

   private:
    ExpressionParser& parser_;
  };

  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // Whether the next token is one of `spellings`, a list with spaces between the words.
  bool at(std::string_view spellings) const { return has_word(spellings, peek().spelling); }
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  const std::string& expect_name();
  [[noreturn]] void fail_expecting(std::string_view wanted) const;

  Node make(Type type, Value value = {}) const;
  Node make(Type type, Node first) const;
  Node make(Type type, Node first, Node second) const;
  static void adopt(Node& parent, Node child);
  Node variable(const std::string& name);

  // An expression, or several with commas between them. Without `conditional` it stops at an "if".
  Node parse_tuple(bool conditional = true);
  Node parse_expression();
  Node parse_filter(Node subject);
  Node parse_filters(Node subject);

  List symbol_names_;

 private:
  Node parse_or();
  Node parse_and();
  Node parse_not();
  Node parse_comparison();
  Node parse_binary(size_t level);
  Node parse_unary(bool with_filters);
  Node parse_primary();
  Node parse_literal();
  Node parse_collection(Type type, std::string_view closer);
  Node parse_postfix(Node node);
  Node parse_subscript(Node object);
  Node parse_test(Node subject);
  Node with_arguments(Node call);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace katydid::jinja
