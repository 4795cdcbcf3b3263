#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <array>

#include "base/format.h"

namespace katydid::jinja {
namespace {

constexpr int kMaxNesting = 150;
// Chains such as a + b + c grow a tree without nesting the parser.
constexpr int kMaxHeight = 600;

// From the loosest to the tightest. All of them group to the left in Jinja, even the power.
constexpr std::array<std::string_view, 4> kBinaryLevels = {"+ -", "~", "* / // %", "**"};

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Token> tokens)
    : symbol_names_{"loop", "caller", "varargs", "kwargs"}, tokens_(std::move(tokens)) {}

ExpressionParser::Nesting::Nesting(ExpressionParser& parser) : parser_(parser) {
  if (++parser.nesting_ > kMaxNesting) throw SyntaxError(parser.peek().line, "the template nests too deeply");
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::take() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::accept(std::string_view spelling) {
  if (peek().spelling != spelling) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view spelling) {
  if (!accept(spelling)) fail_expecting(formatted("'{}'", spelling));
}

const std::string& ExpressionParser::expect_name() {
  if (peek().type != Token::Type::kName) fail_expecting("a name");
  return take().spelling;
}

void ExpressionParser::fail_expecting(std::string_view wanted) const {
  const Token& token = peek();
  const std::string found = token.type == Token::Type::kEnd ? "the end of the template"
                            : token.spelling.empty()        ? "a literal"
                                                            : formatted("'{}'", token.spelling);
  throw SyntaxError(token.line, formatted("expected {}, found {}", wanted, found));
}

Node ExpressionParser::make(Type type, Value value) const {
  const Token& latest = tokens_[std::clamp<size_t>(position_, 1, tokens_.size()) - 1];
  return {.type = type, .line = latest.line, .value = std::move(value)};
}

Node ExpressionParser::make(Type type, Node first) const {
  Node node = make(type);
  adopt(node, std::move(first));
  return node;
}

Node ExpressionParser::make(Type type, Node first, Node second) const {
  Node node = make(type, std::move(first));
  adopt(node, std::move(second));
  return node;
}

void ExpressionParser::adopt(Node& parent, Node child) {
  if (child.height == kMaxHeight) throw SyntaxError(child.line, "an expression is too long");
  parent.height = std::max(parent.height, child.height + 1);
  parent.children.push_back(std::move(child));
}

Node ExpressionParser::variable(const std::string& name) {
  size_t symbol = 0;
  while (symbol < symbol_names_.size() && symbol_names_[symbol].string() != name) ++symbol;
  if (symbol == symbol_names_.size()) symbol_names_.emplace_back(name);
  Node node = make(Type::kVariable, symbol_names_[symbol]);
  node.symbol = static_cast<int>(symbol);
  return node;
}

Node ExpressionParser::parse_tuple(bool conditional) {
  Node first = conditional ? parse_expression() : parse_or();
  if (!at(",")) return first;
  Node tuple = make(Type::kTuple, std::move(first));
  while (accept(",") && !at("}} %} )")) adopt(tuple, conditional ? parse_expression() : parse_or());
  return tuple;
}

Node ExpressionParser::parse_expression() {
  const Nesting nesting(*this);
  Node node = parse_or();
  while (accept("if")) {
    node = make(Type::kConditional, parse_or(), std::move(node));
    adopt(node, accept("else") ? parse_expression() : Node());
  }
  return node;
}

Node ExpressionParser::parse_or() {
  Node node = parse_and();
  while (accept("or")) node = make(Type::kOr, std::move(node), parse_and());
  return node;
}

Node ExpressionParser::parse_and() {
  Node node = parse_not();
  while (accept("and")) node = make(Type::kAnd, std::move(node), parse_not());
  return node;
}

Node ExpressionParser::parse_not() {
  if (!accept("not")) return parse_comparison();
  const Nesting nesting(*this);
  return make(Type::kNot, parse_not());
}

Node ExpressionParser::parse_comparison() {
  Node chain = make(Type::kCompare, parse_binary(0));
  while (at("== != < <= > >= in") || (at("not") && peek(1).spelling == "in")) {
    std::string spelling = accept("not") ? "not " : "";
    spelling += take().spelling;
    Node link = make(Type::kBinary, parse_binary(0));
    link.apply = find_operator(spelling);
    adopt(chain, std::move(link));
  }
  return std::move(chain.children.size() == 1 ? chain.children[0] : chain);
}

Node ExpressionParser::parse_binary(size_t level) {
  if (level == kBinaryLevels.size()) return parse_unary(true);
  Node node = parse_binary(level + 1);
  while (at(kBinaryLevels[level])) {
    const BinaryOperator apply = find_operator(take().spelling);
    node = make(Type::kBinary, std::move(node), parse_binary(level + 1));
    node.apply = apply;
  }
  return node;
}

Node ExpressionParser::parse_unary(bool with_filters) {
  Node node;
  if (at("- +")) {
    const Nesting nesting(*this);
    const Type type = take().spelling == "-" ? Type::kNegate : Type::kPlus;
    node = make(type, parse_unary(false));
  } else {
    node = parse_postfix(parse_primary());
  }
  while (with_filters && at("| is (")) {
    node = accept("|")    ? parse_filter(std::move(node))
           : accept("is") ? parse_test(std::move(node))
                          : with_arguments(make(Type::kCall, std::move(node)));
  }
  return node;
}

Node ExpressionParser::parse_primary() {
  if (peek().type == Token::Type::kLiteral) return parse_literal();
  if (peek().type == Token::Type::kName) {
    const std::string& name = take().spelling;
    if (has_word("true True false False", name))
      return make(Type::kConstant, Value(has_word("true True", name)));
    return has_word("none None", name) ? make(Type::kConstant, Value(nullptr)) : variable(name);
  }
  if (accept("[")) return parse_collection(Type::kList, "]");
  if (accept("{")) return parse_collection(Type::kDict, "}");
  if (!accept("(")) fail_expecting("an expression");
  Node node = at(")") ? make(Type::kTuple) : parse_tuple();
  expect(")");
  return node;
}

Node ExpressionParser::parse_literal() {
  Value value = take().value;
  while (value.is(Kind::kString) && peek().value.is(Kind::kString)) value = add(value, take().value);
  return make(Type::kConstant, std::move(value));
}

Node ExpressionParser::parse_collection(Type type, std::string_view closer) {
  Node node = make(type);
  while (!at(closer)) {
    adopt(node, parse_expression());
    if (type == Type::kDict) {
      expect(":");
      adopt(node, parse_expression());
    }
    if (!accept(",")) break;
  }
  expect(closer);
  return node;
}

Node ExpressionParser::parse_postfix(Node node) {
  while (at(". [ (")) {
    if (accept("[")) {
      node = parse_subscript(std::move(node));
    } else if (!accept(".")) {
      node = with_arguments(make(Type::kCall, std::move(node)));
    } else if (peek().value.is(Kind::kInteger)) {
      node = make(Type::kItem, std::move(node), parse_literal());
    } else {
      node = make(Type::kAttribute, std::move(node));
      node.value = expect_name();
    }
  }
  return node;
}

Node ExpressionParser::parse_subscript(Node object) {
  const auto bound = [&](bool allowed) {
    return allowed && !at(": ]") ? parse_expression() : make(Type::kConstant, Value(nullptr));
  };
  if (at("]")) fail_expecting("an expression");
  Node node = make(Type::kItem, std::move(object), bound(true));
  if (accept(":")) {
    node.type = Type::kSlice;
    adopt(node, bound(true));
    adopt(node, bound(accept(":")));
  }
  expect("]");
  return node;
}

Node ExpressionParser::parse_filter(Node subject) {
  Node node = make(Type::kFilter, std::move(subject));
  node.value = expect_name();
  node.builtin = find_filter(node.value.string());
  return at("(") ? with_arguments(std::move(node)) : std::move(node);
}

Node ExpressionParser::parse_filters(Node subject) {
  while (accept("|")) subject = parse_filter(std::move(subject));
  return subject;
}

Node ExpressionParser::parse_test(Node subject) {
  const bool negated = accept("not");
  Node node = make(Type::kTest, std::move(subject));
  node.value = expect_name();
  node.builtin = find_test(node.value.string());
  const bool at_operand =
      peek().type == Token::Type::kLiteral || peek().type == Token::Type::kName || at("[ {");
  if (at("(")) {
    node = with_arguments(std::move(node));
  } else if (at_operand && !at("else or and")) {
    adopt(node, parse_postfix(parse_primary()));
  }
  return negated ? make(Type::kNot, std::move(node)) : std::move(node);
}

Node ExpressionParser::with_arguments(Node call) {
  expect("(");
  while (!at(")")) {
    if (at("* **")) {
      const Type type = take().spelling == "*" ? Type::kSpread : Type::kSpreadNamed;
      adopt(call, make(type, parse_expression()));
    } else if (peek(1).spelling == "=") {
      Node keyword = make(Type::kKeyword, Value(expect_name()));
      take();
      adopt(keyword, parse_expression());
      adopt(call, std::move(keyword));
    } else {
      adopt(call, parse_expression());
    }
    if (!accept(",")) break;
  }
  expect(")");
  return call;
}

}  // namespace katydid::jinja
