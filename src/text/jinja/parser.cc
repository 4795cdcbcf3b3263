#include "base/format.h"
#include "text/jinja/expression_parser.h"

namespace katydid::jinja {
namespace {

using Type = Node::Type;

unsigned reserved_symbols_in(const Node& node) {
  unsigned used = node.type == Type::kVariable && node.symbol <= kKwargsSymbol ? 1U << node.symbol : 0;
  for (const Node& child : node.children) used |= reserved_symbols_in(child);
  return used;
}

// Like Jinja, this lets an unknown filter or test pass directly under a condition, where it fails only if it
// is reached: published templates have such branches for other engines.
void check_names(const Node& node, bool under_condition) {
  if ((node.type == Type::kFilter || node.type == Type::kTest) && node.builtin == nullptr &&
      !under_condition) {
    throw SyntaxError(node.line, unknown_builtin_message(node));
  }
  const bool is_loop = node.type == Type::kFor || node.type == Type::kRecursiveFor;
  if (node.type == Type::kIf || node.type == Type::kConditional) under_condition = true;
  for (const Node& child : node.children) {
    const bool new_scope = child.type == Type::kBody && (is_loop || node.type == Type::kMacro);
    check_names(child, under_condition && !new_scope);
  }
}

// Marks the variables that a statement reads or writes in the scope where it stands.
void mark_mentions(const Node& node, std::vector<bool>& mentioned) {
  if (node.type == Type::kVariable || node.type == Type::kMacro) mentioned[node.symbol] = true;
  if (node.type == Type::kMacro) return;
  if (node.type == Type::kFor || node.type == Type::kRecursiveFor) return mark_mentions(node[1], mentioned);
  for (const Node& child : node.children) {
    if (child.type != Type::kBody || node.type == Type::kIf) mark_mentions(child, mentioned);
  }
}

std::vector<bool> find_set_before_use(const Node& body, size_t symbol_count) {
  std::vector<bool> mentioned(symbol_count);
  std::vector<bool> result(symbol_count);
  for (const Node& statement : body.children) {
    if (statement.type == Type::kSet || statement.type == Type::kSetBlock) {
      mark_mentions(statement[1], mentioned);
      const Node& target = statement[0];
      if (target.type == Type::kVariable && !mentioned[target.symbol]) result[target.symbol] = true;
    }
    mark_mentions(statement, mentioned);
  }
  return result;
}

class StatementParser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Program run() {
    Node body = parse_body("");
    check_names(body, false);
    std::vector<bool> set_before_use = find_set_before_use(body, symbol_names_.size());
    return {std::move(body), std::move(symbol_names_), std::move(set_before_use)};
  }

 private:
  // Parses up to one of the tags `enders`, whose name is left as the next token; with none, to the end.
  Node parse_body(std::string_view enders, int opening_line = 0) {
    const Nesting nesting(*this);
    Node body = make(Type::kBody);
    while (peek().type != Token::Type::kEnd) {
      if (peek().type == Token::Type::kText) {
        adopt(body, make(Type::kPrint, make(Type::kConstant, take().value)));
      } else if (accept("{{")) {
        adopt(body, make(Type::kPrint, parse_tuple()));
        expect("}}");
      } else {
        expect("{%");
        if (at(enders)) return body;
        adopt(body, parse_statement(enders));
        expect("%}");
      }
    }
    if (enders.empty()) return body;
    throw SyntaxError(opening_line, formatted("this block has no '{}'", last_word(enders)));
  }

  static std::string_view last_word(std::string_view words) { return words.substr(words.rfind(' ') + 1); }

  // Closes the tag in hand and parses the block that it opens.
  Node parse_block(std::string_view enders) {
    const int line = peek().line;
    accept(":");
    expect("%}");
    return parse_body(enders, line);
  }

  Node parse_whole_block(std::string_view ender) {
    Node body = parse_block(ender);
    take();
    return body;
  }

  Node parse_statement(std::string_view enders) {
    const int line = peek().line;
    const std::string& tag = expect_name();
    if (tag == "if") return parse_if();
    if (tag == "for") return parse_for();
    if (tag == "set") return parse_set();
    if (tag == "macro") return parse_macro();
    if (tag == "call") return parse_call_block();
    if (tag == "with") return parse_with();
    if (tag == "print") return make(Type::kPrint, parse_tuple());
    // transformers marks the assistant's text with this tag for training; only its scope affects a prompt.
    if (tag == "generation") return make(Type::kWith, parse_whole_block("endgeneration"));
    if (tag == "filter") {
      Node filters = parse_filters(parse_filter(make(Type::kCaptured)));
      return make(Type::kFilterBlock, std::move(filters), parse_whole_block("endfilter"));
    }
    if (tag == "break" || tag == "continue") {
      if (!in_loop_) throw SyntaxError(line, formatted("'{}' is outside a loop", tag));
      return make(tag == "break" ? Type::kBreak : Type::kContinue);
    }
    if (!tag.starts_with("end") && !has_word("else elif", tag)) {
      throw SyntaxError(line, formatted("the tag '{}' is not supported", tag));
    }
    throw SyntaxError(line, enders.empty() ? formatted("'{}' belongs to no block", tag)
                                           : formatted("expected '{}', found '{}'", last_word(enders), tag));
  }

  Node parse_if() {
    Node node = make(Type::kIf);
    do {
      adopt(node, parse_tuple(false));
      adopt(node, parse_block("elif else endif"));
    } while (accept("elif"));
    adopt(node, parse_else("endif"));
    return node;
  }

  Node parse_else(std::string_view ender) {
    return take().spelling == "else" ? parse_whole_block(ender) : make(Type::kBody);
  }

  Node parse_for() {
    Node node = make(Type::kFor, parse_targets());
    expect("in");
    adopt(node, parse_tuple(false));
    adopt(node, accept("if") ? parse_expression() : Node());
    if (accept("recursive")) node.type = Type::kRecursiveFor;
    const bool was_in_loop = std::exchange(in_loop_, true);
    adopt(node, parse_block("else endfor"));
    in_loop_ = was_in_loop;
    adopt(node, parse_else("endfor"));
    return node;
  }

  Node parse_target() {
    const Nesting nesting(*this);
    if (accept("(")) {
      Node targets = parse_targets();
      expect(")");
      return targets;
    }
    if (at("true false none True False None")) fail_expecting("a name");
    Node target = variable(expect_name());
    if (!accept(".")) return target;
    target = make(Type::kAttribute, std::move(target));
    target.value = expect_name();
    return target;
  }

  Node parse_targets() {
    Node first = parse_target();
    if (!at(",")) return first;
    Node tuple = make(Type::kTuple, std::move(first));
    while (accept(",") && !at(") in =")) adopt(tuple, parse_target());
    return tuple;
  }

  Node parse_set() {
    Node target = parse_targets();
    if (accept("=")) return make(Type::kSet, std::move(target), parse_tuple());
    Node node = make(Type::kSetBlock, std::move(target), parse_filters(make(Type::kCaptured)));
    adopt(node, parse_whole_block("endset"));
    return node;
  }

  Node parse_with() {
    std::vector<Node> bindings;
    while (!at("%}")) {
      if (!bindings.empty()) expect(",");
      Node target = parse_targets();
      expect("=");
      bindings.push_back(make(Type::kSet, std::move(target), parse_expression()));
    }
    Node node = make(Type::kWith, parse_whole_block("endwith"));
    for (Node& binding : bindings) adopt(node, std::move(binding));
    return node;
  }

  std::vector<Node> parse_parameters() {
    std::vector<Node> parameters;
    expect("(");
    while (!accept(")")) {
      if (!parameters.empty()) expect(",");
      Node parameter = variable(expect_name());
      parameter.type = Type::kParameter;
      adopt(parameter, accept("=") ? parse_expression() : Node());
      parameters.push_back(std::move(parameter));
    }
    return parameters;
  }

  Node finish_macro(Node macro, std::vector<Node> parameters, std::string_view ender) {
    macro.type = Type::kMacro;
    const bool was_in_loop = std::exchange(in_loop_, false);
    adopt(macro, parse_whole_block(ender));
    in_loop_ = was_in_loop;
    macro.reserved_used = reserved_symbols_in(macro);
    for (Node& parameter : parameters) {
      if (parameter.symbol <= kKwargsSymbol) macro.reserved_used &= ~(1U << parameter.symbol);
      adopt(macro, std::move(parameter));
    }
    return macro;
  }

  Node parse_macro() {
    Node name = variable(expect_name());
    return finish_macro(std::move(name), parse_parameters(), "endmacro");
  }

  Node parse_call_block() {
    std::vector<Node> parameters = at("(") ? parse_parameters() : std::vector<Node>();
    Node call = parse_expression();
    if (call.type != Type::kCall) throw SyntaxError(call.line, "'call' needs a call of a macro");
    return make(Type::kCallBlock, std::move(call),
                finish_macro(variable("caller"), std::move(parameters), "endcall"));
  }

  bool in_loop_ = false;
};

}  // namespace

std::string unknown_builtin_message(const Node& node) {
  return formatted("there is no {} named '{}'", node.type == Type::kTest ? "test" : "filter",
                   node.value.string());
}

Program parse(std::string_view source) { return StatementParser(tokenize(source)).run(); }

}  // namespace katydid::jinja
