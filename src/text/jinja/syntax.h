#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace katydid::jinja {

// One node of a parsed template. The comments list each type's children.
struct Node {
  enum class Type : uint8_t {
    kAbsent,  // stands for an optional child

    kConstant,     // none; `value`
    kVariable,     // none; `symbol`
    kList,         // items...
    kTuple,        // items...
    kDict,         // key, value, key, value...
    kAttribute,    // object; `value` is the name
    kItem,         // object, key
    kSlice,        // object, start, stop, step
    kCall,         // callee, arguments...
    kFilter,       // subject, arguments...; `builtin`, and `value` is its name
    kTest,         // the same
    kKeyword,      // argument; `value` is the name
    kSpread,       // *argument
    kSpreadNamed,  // **argument
    kCaptured,     // none; the text of the block that a chain of filters applies to
    kNot,          // operand
    kNegate,       // operand
    kPlus,         // operand
    kBinary,       // left, right; `apply`
    kCompare,      // first, then a kBinary for each link of the chain, which holds only its right side
    kAnd,          // left, right
    kOr,           // left, right
    kConditional,  // condition, then, else?

    kBody,          // statements...
    kPrint,         // expression
    kIf,            // condition, body, condition, body..., else body
    kFor,           // target, items, condition?, body, else body
    kRecursiveFor,  // the same
    kBreak,
    kContinue,
    kSet,          // target, expression
    kSetBlock,     // target, filters, body
    kFilterBlock,  // filters, body
    kWith,         // body, kSet...
    kMacro,        // body, kParameter...; `symbol`
    kParameter,    // default?; `symbol`
    kCallBlock,    // kCall, kMacro
  };

  const Node& operator[](size_t index) const { return children[index]; }
  bool present() const { return type != Type::kAbsent; }

  Type type = Type::kAbsent;
  int line = 0;
  int height = 0;
  // Numbers a variable's name; `value` spells it.
  int symbol = 0;
  // For a macro, bit N says that the body uses the reserved symbol N.
  unsigned reserved_used = 0;
  Value value;
  const Builtin* builtin = nullptr;
  BinaryOperator apply = nullptr;
  std::vector<Node> children;
};

// The variables that Jinja itself sets.
enum ReservedSymbol : uint8_t { kLoopSymbol, kCallerSymbol, kVarargsSymbol, kKwargsSymbol };

struct Program {
  Node body;
  List symbol_names;
  // By symbol: whether the top level sets it before any use there. Jinja then hides the caller's value even
  // from loops and macros that run earlier.
  std::vector<bool> set_before_use;
};

// For a filter or test whose `builtin` is null.
std::string unknown_builtin_message(const Node& node);

// Throws SyntaxError.
Program parse(std::string_view source);

}  // namespace katydid::jinja
