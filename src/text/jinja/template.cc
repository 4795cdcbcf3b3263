#include "text/jinja/template.h"

#include "base/error.h"
#include "text/jinja/lexer.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace katydid::jinja {
namespace {

using Type = Node::Type;

// The variables of the template's top level, of a macro call, of one turn of a loop or of a block.
struct Scope {
  void set(int symbol, Value value) {
    for (auto& variable : variables) {
      if (variable.first != symbol) continue;
      variable.second = std::move(value);
      return;
    }
    variables.emplace_back(symbol, std::move(value));
  }

  std::shared_ptr<Scope> parent;
  std::vector<std::pair<int, Value>> variables;
};

using ScopePointer = std::shared_ptr<Scope>;

ScopePointer scope_inside(const ScopePointer& parent) { return std::make_shared<Scope>(Scope{parent}); }

// Macros and loops hold their scope weakly, because it holds them.
ScopePointer still_open(const std::weak_ptr<Scope>& scope) {
  ScopePointer open = scope.lock();
  if (!open) fail("a macro or loop is called after the block that defined it has ended");
  return open;
}

enum class Flow : uint8_t { kNext, kBreak, kContinue };

// One rendering of a program.
class Evaluator {
 public:
  Evaluator(const Program& program, const Dict& variables) {
    for (const Value& name : program.symbol_names) {
      const Value* given = find_member(variables, name);
      const bool hidden = program.set_before_use[globals_.size()];
      globals_.push_back(hidden ? Value::undefined(name) : given != nullptr ? *given : find_function(name));
    }
  }

  // Assignment can tie namespaces into rings, or into chains too long to destroy by recursion.
  ~Evaluator() {
    for (const Value& assigned : assigned_namespaces_) assigned.as_namespace().members.clear();
  }

  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  int line() const { return line_; }

  Flow run(const Node& body, const ScopePointer& scope, std::string& out) {
    for (const Node& statement : body.children) {
      if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

 private:
  Flow execute(const Node& node, const ScopePointer& scope, std::string& out) {
    const Budget::Level level;
    switch (node.type) {
      case Type::kPrint:
        print(evaluate(node[0], scope), out);
        return Flow::kNext;
      case Type::kIf:
        for (size_t index = 0; index + 1 < node.children.size(); index += 2) {
          if (evaluate(node[index], scope).truthy()) return run(node[index + 1], scope, out);
        }
        return run(node.children.back(), scope, out);
      case Type::kFor:
      case Type::kRecursiveFor:
        return run_loop(node, evaluate(node[1], scope), 0, scope, out);
      case Type::kBreak:
        return Flow::kBreak;
      case Type::kContinue:
        return Flow::kContinue;
      case Type::kSet:
        assign(node[0], evaluate(node[1], scope), scope);
        return Flow::kNext;
      case Type::kSetBlock:
      case Type::kFilterBlock:
        return run_captured(node, scope, out);
      case Type::kWith:
        return run_with(node, scope, out);
      case Type::kMacro:
        scope->set(node.symbol, make_macro(node, scope));
        return Flow::kNext;
      case Type::kCallBlock:
        print(call(node[0], scope, &node[1]), out);
        return Flow::kNext;
      default:
        fail("internal error: an expression stands for a statement");
    }
  }

  static void print(const Value& value, std::string& out) {
    const Value text = as_string(value);
    Budget::check_text_size(out.size() + text.string().size());
    Budget::spend_on_text(text.string().size());
    out += text.string();
  }

  void assign(const Node& target, const Value& value, const ScopePointer& scope) {
    if (target.type == Type::kVariable) return scope->set(target.symbol, value);
    if (target.type == Type::kAttribute) {
      const Value holder = evaluate(target[0], scope);
      if (!std::exchange(holder.as_namespace().assigned_to, true)) assigned_namespaces_.push_back(holder);
      return set_member(holder.as_namespace().members, target.value, value);
    }
    const Value parts = value.elements();
    if (parts.length() != target.children.size()) {
      fail("{} values cannot be unpacked into {} names", parts.length(), target.children.size());
    }
    for (size_t index = 0; index < parts.length(); ++index) assign(target[index], parts.list()[index], scope);
  }

  Flow run_captured(const Node& node, const ScopePointer& scope, std::string& out) {
    const bool is_set = node.type == Type::kSetBlock;
    const ScopePointer inner = scope_inside(scope);
    std::string text;
    if (const Flow flow = run(node.children.back(), inner, text); flow != Flow::kNext) return flow;
    captured_ = std::move(text);
    const Value result = evaluate(node[is_set ? 1 : 0], inner);
    if (is_set) {
      assign(node[0], result, scope);
    } else {
      print(result, out);
    }
    return Flow::kNext;
  }

  Flow run_with(const Node& node, const ScopePointer& scope, std::string& out) {
    const ScopePointer inner = scope_inside(scope);
    for (size_t index = 1; index < node.children.size(); ++index) {
      assign(node[index][0], evaluate(node[index][1], scope), inner);
    }
    return run(node[0], inner, out);
  }

  Flow run_loop(const Node& node, const Value& source, size_t depth, const ScopePointer& scope,
                std::string& out) {
    const Value items = source.elements();
    const Value state = Value::new_loop(items);
    Loop& loop = state.loop();
    loop.depth = depth;
    size_t fetched = 0;
    loop.fetch = [&]() -> std::optional<Value> {
      while (fetched < items.length()) {
        const Value& item = items.list()[fetched++];
        if (!node[2].present()) return item;
        const ScopePointer trial = scope_inside(scope);
        assign(node[0], item, trial);
        if (evaluate(node[2], trial).truthy()) return item;
      }
      return std::nullopt;
    };
    if (node.type == Type::kRecursiveFor) {
      loop.recurse = [this, &node, depth, home = std::weak_ptr(scope)](Arguments& arguments) -> Value {
        std::string text;
        run_loop(node, arguments[0], depth + 1, still_open(home), text);
        return text;
      };
    }

    const ScopePointer turn = scope_inside(scope);
    // Jinja runs the else block unless some turn has reached the end of the body.
    bool finished_a_turn = false;
    for (size_t index = 0; loop.has(index); ++index) {
      Budget::spend(1);
      loop.index = index;
      turn->variables.clear();
      turn->set(kLoopSymbol, state);
      assign(node[0], Value(loop.items[index]), turn);
      const Flow flow = run(node[3], turn, out);
      if (flow == Flow::kBreak) break;
      finished_a_turn |= flow == Flow::kNext;
    }
    // `loop` may live on in a namespace, and fetch refers to this frame.
    loop.fetch = nullptr;
    return finished_a_turn ? Flow::kNext : run(node[4], scope_inside(scope), out);
  }

  Value make_macro(const Node& macro, const ScopePointer& scope) {
    return Value::function([this, &macro, home = std::weak_ptr(scope)](Arguments& arguments) -> Value {
      const ScopePointer inner = scope_inside(still_open(home));
      bind(macro, arguments, inner);
      std::string text;
      run(macro[0], inner, text);
      return text;
    });
  }

  static std::optional<Value> take_keyword(Dict& keywords, const Value& name) {
    for (auto keyword = keywords.begin(); keyword != keywords.end(); ++keyword) {
      if (!equal(keyword->first, name)) continue;
      Value value = std::move(keyword->second);
      keywords.erase(keyword);
      return value;
    }
    return std::nullopt;
  }

  void bind(const Node& macro, Arguments& arguments, const ScopePointer& scope) {
    const List& positional = arguments.positional;
    const size_t count = macro.children.size() - 1;
    std::vector<const Node*> defaulted;
    for (size_t index = 0; index < count; ++index) {
      const Node& parameter = macro[index + 1];
      const std::optional<Value> given =
          index < positional.size() ? positional[index] : take_keyword(arguments.keywords, parameter.value);
      scope->set(parameter.symbol, given.value_or(Value::undefined(parameter.value)));
      if (!given && parameter[0].present()) defaulted.push_back(&parameter);
    }
    for (const Node* parameter : defaulted) scope->set(parameter->symbol, evaluate((*parameter)[0], scope));

    const auto uses = [&](ReservedSymbol symbol) { return ((macro.reserved_used >> symbol) & 1) != 0; };
    if (uses(kCallerSymbol)) {
      scope->set(kCallerSymbol,
                 take_keyword(arguments.keywords, "caller").value_or(Value::undefined("caller")));
    }
    if (uses(kVarargsSymbol)) {
      scope->set(kVarargsSymbol, get_slice({Kind::kTuple, positional}, count, nullptr, nullptr));
    } else if (positional.size() > count) {
      fail("too many arguments for {}", macro.value.string());
    }
    if (uses(kKwargsSymbol)) {
      scope->set(kKwargsSymbol, Value(arguments.keywords));
    } else if (!arguments.keywords.empty()) {
      fail("{} has no parameter '{}'", macro.value.string(), arguments.keywords[0].first.string());
    }
  }

  Value evaluate(const Node& node, const ScopePointer& scope) {
    const Budget::Level level;
    line_ = node.line;
    switch (node.type) {
      case Type::kAbsent:
      case Type::kConstant:
        return node.value;
      case Type::kVariable:
        return look_up(node.symbol, *scope);
      case Type::kCaptured:
        return captured_;
      case Type::kAttribute:
        return get_attribute(evaluate(node[0], scope), node.value);
      case Type::kCall:
        return call(node, scope, nullptr);
      case Type::kFilter:
      case Type::kTest:
        return apply_builtin(node, scope);
      case Type::kCompare:
        return compare(node, scope);
      case Type::kConditional:
        return evaluate(node[evaluate(node[0], scope).truthy() ? 1 : 2], scope);
      case Type::kList:
      case Type::kTuple:
      case Type::kDict:
      case Type::kSlice:
        return combine(node, scope);
      default:
        return apply_operator(node, scope);
    }
  }

  const Value& look_up(int symbol, const Scope& innermost) const {
    for (const Scope* scope = &innermost; scope != nullptr; scope = scope->parent.get()) {
      for (const auto& variable : scope->variables) {
        if (variable.first == symbol) return variable.second;
      }
    }
    return globals_[symbol];
  }

  Value apply_operator(const Node& node, const ScopePointer& scope) {
    Value left = evaluate(node[0], scope);
    if (node.type == Type::kNot) return !left.truthy();
    if (node.type == Type::kNegate) return negate(left);
    if (node.type == Type::kPlus) return negate(negate(left));
    if (node.type == (left.truthy() ? Type::kOr : Type::kAnd)) return left;
    Value right = evaluate(node[1], scope);
    line_ = node.line;
    if (node.type == Type::kItem) return get_item(left, right);
    if (node.type == Type::kBinary) return node.apply(left, right);
    return right;
  }

  Value compare(const Node& chain, const ScopePointer& scope) {
    Value left = evaluate(chain[0], scope);
    for (size_t index = 1; index < chain.children.size(); ++index) {
      Value right = evaluate(chain[index][0], scope);
      if (!chain[index].apply(left, right).truthy()) return false;
      left = std::move(right);
    }
    return true;
  }

  Value combine(const Node& node, const ScopePointer& scope) {
    List parts;
    parts.reserve(node.children.size());
    for (const Node& child : node.children) parts.push_back(evaluate(child, scope));
    if (node.type == Type::kSlice) return get_slice(parts[0], parts[1], parts[2], parts[3]);
    if (node.type != Type::kDict)
      return {node.type == Type::kList ? Kind::kList : Kind::kTuple, std::move(parts)};
    Dict members;
    for (size_t index = 0; index < parts.size(); index += 2)
      set_member(members, parts[index], parts[index + 1]);
    return Value(std::move(members));
  }

  Arguments evaluate_arguments(const Node& node, const ScopePointer& scope) {
    Arguments arguments;
    for (size_t index = 1; index < node.children.size(); ++index) {
      const Node& argument = node[index];
      if (argument.type == Type::kKeyword) {
        arguments.keywords.emplace_back(argument.value, evaluate(argument[0], scope));
      } else if (argument.type == Type::kSpread) {
        const Value items = evaluate(argument[0], scope).elements();
        Budget::spend(items.length());
        arguments.positional.insert(arguments.positional.end(), items.begin(), items.end());
      } else if (argument.type == Type::kSpreadNamed) {
        const Value mapping = evaluate(argument[0], scope);
        for (const auto& [name, value] : mapping.dict())
          arguments.keywords.emplace_back(name.string(), value);
      } else {
        arguments.positional.push_back(evaluate(argument, scope));
      }
    }
    line_ = node.line;
    return arguments;
  }

  // `caller` is the body of a call block, if there is one.
  Value call(const Node& node, const ScopePointer& scope, const Node* caller) {
    const Value callee = evaluate(node[0], scope);
    Arguments arguments = evaluate_arguments(node, scope);
    if (caller != nullptr) arguments.keywords.emplace_back(caller->value, make_macro(*caller, scope));
    Value result = callee.callable()(arguments);
    line_ = node.line;
    return result;
  }

  Value apply_builtin(const Node& node, const ScopePointer& scope) {
    if (node.builtin == nullptr) fail("{}", unknown_builtin_message(node));
    const Value subject = evaluate(node[0], scope);
    Arguments arguments = evaluate_arguments(node, scope);
    return node.builtin->call(subject, arguments);
  }

  List globals_;  // by symbol
  List assigned_namespaces_;
  Value captured_;
  int line_ = 1;
};

}  // namespace

Template::Template(std::string_view source, std::string_view origin) {
  try {
    program_ = std::make_shared<const Program>(parse(source));
  } catch (const SyntaxError& error) {
    fail("{}, line {}: {}", origin, error.line(), error.what());
  }
}

std::string Template::render(const Dict& variables, const Limits& limits) const {
  Evaluator evaluator(*program_, variables);
  std::string out;
  try {
    const Budget budget(limits);
    evaluator.run(program_->body, scope_inside(nullptr), out);
  } catch (const Raised&) {
    throw;
  } catch (const Error& error) {
    fail("line {}: {}", evaluator.line(), error.what());
  }
  return out;
}

}  // namespace katydid::jinja
