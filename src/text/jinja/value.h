#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"

namespace katydid::jinja {

class Value;
struct Arguments;
struct Loop;
struct Namespace;

// Wide enough for JSON's signed and unsigned 64-bit numbers alike.
using Integer = __int128;
using List = std::vector<Value>;
// In insertion order. Chat data has few keys, so lookups are linear.
using Dict = std::vector<std::pair<Value, Value>>;
using Callable = std::function<Value(Arguments&)>;

// The Python types that a template can meet. Those from kList to kGenerator all hold a List.
enum class Kind : uint8_t {
  kUndefined,
  kNone,
  kBoolean,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kRange,
  kKeys,
  kValues,
  kItems,
  kGenerator,
  kDict,
  kNamespace,
  kLoop,
  kCallable,
};

// A Python value. Copies share their contents, which change only in namespaces, loops and generators.
class Value {
 public:
  Value() {}  // not defaulted: GCC 12 would want the initializers below before the class is complete
  Value(std::nullptr_t) : kind_(Kind::kNone) {}
  Value(bool flag) : integer_(flag ? 1 : 0), kind_(Kind::kBoolean) {}
  Value(Integer number) : integer_(number), kind_(Kind::kInteger) {}
  Value(int number) : Value(Integer{number}) {}
  Value(size_t number) : Value(Integer{number}) {}
  Value(double number) : real_(number), kind_(Kind::kFloat) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(Kind kind, List items);
  explicit Value(Dict members);

  // `name` is what to blame when the value is used.
  static Value undefined(const Value& name);
  static Value from_json(const Json& json);
  static Value new_namespace(Dict members);
  // `source` is the value that the loop walks or the function is bound to.
  static Value new_loop(const Value& source);
  static Value function(Callable callable, const Value& source = nullptr);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_integral() const { return is(Kind::kBoolean) || is(Kind::kInteger); }
  bool is_number() const { return is_integral() || is(Kind::kFloat); }
  bool holds_list() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  bool is_indexable() const { return kind_ >= Kind::kString && kind_ <= Kind::kRange; }
  bool is_same_object(const Value& other) const;
  bool truthy() const;
  std::string_view type_name() const;

  // Marks the two subclasses that Jinja hands out: a string that is safe as HTML, and groupby's named tuple.
  bool is_marked() const { return marked_; }
  Value marked(bool mark = true) const;

  // Each fails on a value of another kind.
  Integer integer() const;
  int64_t index() const;  // an integer, clamped to a range in which positions cannot overflow
  double real() const;
  const std::string& string() const;
  const List& list() const;
  const Dict& dict() const;
  Namespace& as_namespace() const;
  Loop& loop() const;
  const Callable& callable() const;

  List::const_iterator begin() const { return list().begin(); }
  List::const_iterator end() const { return list().end(); }

  // What a for loop would visit, as a list. Takes at most `limit` items out of a generator.
  Value elements(size_t limit = SIZE_MAX) const;
  size_t length() const;

  void require_defined() const;
  [[noreturn]] void fail_as_not(std::string_view expected) const;

 private:
  Value(Kind kind, std::shared_ptr<void> contents) : contents_(std::move(contents)), kind_(kind) {}
  void contain(const Value& part);

  // NOLINTBEGIN(readability-identifier-naming): private to the class, though public to the union
  union {
    Integer integer_ = 0;
    double real_;
  };
  // NOLINTEND(readability-identifier-naming)
  std::shared_ptr<void> contents_;
  Kind kind_ = Kind::kUndefined;
  bool marked_ = false;
  // Bounded, because destroying a value recurses this deep.
  uint16_t nesting_ = 0;
};

struct Namespace {
  Dict members;
  bool assigned_to = false;
};

// The state behind `loop`. Items are fetched no sooner than needed, since a loop's condition may read what
// its body has written.
struct Loop {
  bool has(size_t position);
  size_t length();

  std::function<std::optional<Value>()> fetch;
  Callable recurse;
  List items;
  size_t index = 0;
  size_t depth = 0;
  std::optional<std::string> last_seen_by_changed;
};

bool equal(const Value& left, const Value& right);
const Value* find_member(const Dict& members, const Value& key);
void set_member(Dict& members, const Value& key, Value value);

}  // namespace katydid::jinja
