#include <algorithm>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

// Follows a filter's `attribute` argument, such as "function.name", into items. None gives the item itself.
class Path {
 public:
  explicit Path(const Value& attribute, Value fallback = nullptr) : fallback_(std::move(fallback)) {
    if (attribute.is(Kind::kString)) {
      for (const std::string_view part : split(attribute.string(), ".")) {
        const bool is_number = !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
        keys_.push_back(is_number ? Value(parse_integer(part, 10).value_or(0)) : Value(part));
      }
    } else if (!attribute.is(Kind::kNone)) {
      keys_.push_back(attribute);
    }
  }

  Value follow(Value item) const {
    Budget::spend(1);
    for (const Value& key : keys_) {
      item = get_item(item, key);
      if (item.is(Kind::kUndefined) && !fallback_.is(Kind::kNone)) item = fallback_;
    }
    return item;
  }

  // What to compare an item by.
  Value sort_key(const Value& item, bool case_sensitive) const {
    const Value key = follow(item);
    return !case_sensitive && key.is(Kind::kString) ? Value(lower_case(key.string())) : key;
  }

 private:
  List keys_;
  Value fallback_;
};

// (key, item) pairs, sorted by key.
Dict sorted_by(const Value& items, const std::function<Value(const Value&)>& key_of, bool reverse) {
  Dict keyed;
  for (const Value& item : items.elements()) keyed.emplace_back(key_of(item), item);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& left, const auto& right) {
    return reverse ? less(right.first, left.first) : less(left.first, right.first);
  });
  return keyed;
}

Value without_keys(const Dict& keyed, Kind kind) {
  List items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return {kind, std::move(items)};
}

Value sort(Subject items, Given arguments) {
  std::vector<Path> paths;
  if (const Value attribute = arguments.get(2); attribute.is(Kind::kString)) {
    for (const std::string_view part : split(attribute.string(), ",")) paths.emplace_back(Value(part));
  } else {
    paths.emplace_back(attribute);
  }
  const auto key_of = [&](const Value& item) {
    List keys;
    for (const Path& path : paths) keys.push_back(path.sort_key(item, arguments.flag(1)));
    return Value(Kind::kList, std::move(keys));
  };
  return without_keys(sorted_by(items, key_of, arguments.flag(0)), Kind::kList);
}

Value dictsort(Subject mapping, Given arguments) {
  const std::string_view by = arguments.optional_string(1).value_or("key");
  if (!has_word("key value", by)) fail("dictsort sorts by key or by value");
  const Path path(by == "key" ? 0 : 1);
  const auto key_of = [&](const Value& pair) { return path.sort_key(pair, arguments.flag(0)); };
  return without_keys(sorted_by({Kind::kList, member_pairs(mapping)}, key_of, arguments.flag(2)),
                      Kind::kList);
}

Value groupby(Subject items, Given arguments) {
  const Path path(arguments[0], arguments.get(1));
  const Dict keyed =
      sorted_by(items, [&](const Value& item) { return path.sort_key(item, arguments.flag(2)); }, false);
  List groups;
  for (size_t start = 0, end = 0; start < keyed.size(); start = end) {
    List members;
    do {
      members.push_back(keyed[end++].second);
    } while (end < keyed.size() && equal(keyed[end].first, keyed[start].first));
    groups.push_back(
        Value(Kind::kTuple, List{path.follow(members[0]), Value(Kind::kList, members)}).marked());
  }
  return {Kind::kList, std::move(groups)};
}

Value unique(Subject items, Given arguments) {
  const Path path(arguments.get(1));
  Dict seen;
  for (const Value& item : items.elements()) {
    const Value key = path.sort_key(item, arguments.flag(0));
    if (find_member(seen, key) == nullptr) set_member(seen, key, item);
  }
  return without_keys(seen, Kind::kGenerator);
}

template <bool kLargest>
Value extreme(Subject items, Given arguments) {
  const Path path(arguments.get(1));
  Value best;
  std::optional<Value> best_key;
  for (const Value& item : items.elements()) {
    const Value key = path.sort_key(item, arguments.flag(0));
    if (!best_key || (kLargest ? less(*best_key, key) : less(key, *best_key))) {
      best = item;
      best_key = key;
    }
  }
  return best;
}

Value sum(Subject items, Given arguments) {
  const Path path(arguments.get(0));
  Value total = arguments.get(1, 0);
  for (const Value& item : items.elements()) total = add(total, path.follow(item));
  return total;
}

Value join(Subject items, Given arguments) {
  const Path path(arguments.get(1));
  const std::string separator = to_text(arguments.get(0, ""));
  std::string result;
  bool first = true;
  for (const Value& item : items.elements()) {
    if (!std::exchange(first, false)) result += separator;
    result += to_text(path.follow(item));
    Budget::check_text_size(result.size());
  }
  return result;
}

// The filter or test named by the argument at `position`, with the arguments that follow it.
std::function<Value(const Value&)> named_call(const Builtin* (*find)(std::string_view), Given arguments,
                                              size_t position) {
  const std::string& name = arguments[position].string();
  const Builtin* builtin = find(name);
  if (builtin == nullptr) fail("there is no {} named '{}'", find == find_test ? "test" : "filter", name);
  Arguments rest{arguments.positional, arguments.keywords};
  const auto taken = static_cast<ptrdiff_t>(std::min(position + 1, rest.positional.size()));
  rest.positional.erase(rest.positional.begin(), rest.positional.begin() + taken);
  return [builtin, rest](const Value& item) mutable { return builtin->call(item, rest); };
}

// This and select() take any false value, None included, for an empty sequence.
Value map(Subject items, Given arguments) {
  List results;
  if (!items.truthy()) return {Kind::kGenerator, results};
  const Value* attribute = find_member(arguments.keywords, "attribute");
  if (attribute != nullptr && arguments.positional.empty()) {
    const Value* fallback = find_member(arguments.keywords, "default");
    const Path path(*attribute, fallback != nullptr ? *fallback : nullptr);
    for (const Value& item : items.elements()) results.push_back(path.follow(item));
  } else {
    const auto filter = named_call(find_filter, arguments, 0);
    for (const Value& item : items.elements()) results.push_back(filter(item));
  }
  return {Kind::kGenerator, std::move(results)};
}

template <bool kKeep, bool kByAttribute>
Value select(Subject items, Given arguments) {
  List results;
  if (!items.truthy()) return {Kind::kGenerator, results};
  const Path path(kByAttribute ? arguments[0] : nullptr);
  const size_t position = kByAttribute ? 1 : 0;
  const auto test =
      position < arguments.positional.size() ? named_call(find_test, arguments, position) : nullptr;
  for (const Value& item : items.elements()) {
    const Value subject = path.follow(item);
    if ((test ? test(subject) : subject).truthy() == kKeep) results.push_back(item);
  }
  return {Kind::kGenerator, std::move(results)};
}

Value last(Subject items, Given) {
  if (items.is(Kind::kGenerator)) items.fail_as_not("a sequence");
  return get_item(items.is(Kind::kString) ? items : items.elements(), -1);
}

Value reverse(Subject items, Given) {
  if (items.is(Kind::kString)) return get_slice(items, nullptr, nullptr, -1);
  const Value reversed = get_slice(items.elements(), nullptr, nullptr, -1);
  return items.is(Kind::kGenerator) ? reversed : Value(Kind::kGenerator, reversed.list());
}

Value batch(Subject value, Given arguments) {
  const Value items = value.elements();
  const int64_t size = arguments[0].index();
  if (size < 1) fail("a batch must hold at least one item");
  List batches;
  for (size_t start = 0; start < items.length(); start += size) {
    List row = get_slice(items, start, start + size, nullptr).list();
    if (!arguments.get(1).is(Kind::kNone)) {
      Budget::spend(size);
      row.resize(size, arguments[1]);
    }
    batches.emplace_back(Kind::kList, std::move(row));
  }
  return {Kind::kGenerator, std::move(batches)};
}

Value slice(Subject value, Given arguments) {
  const Value items = value.elements();
  if (arguments[0].index() < 1) fail("there must be at least one slice");
  const size_t count = arguments[0].index();
  Budget::spend(4 * count);
  const size_t longer = items.length() % count;
  List columns;
  for (size_t column = 0, start = 0; column < count; ++column) {
    const size_t end = start + items.length() / count + (column < longer ? 1 : 0);
    List part = get_slice(items, std::exchange(start, end), end, nullptr).list();
    if (column >= longer && !arguments.get(1).is(Kind::kNone)) part.push_back(arguments[1]);
    columns.emplace_back(Kind::kList, std::move(part));
  }
  return {Kind::kGenerator, std::move(columns)};
}

constexpr Builtin kFilters[] = {
    {"length count", "", [](Subject items, Given) -> Value { return items.length(); }},
    {"list", "", [](Subject items, Given) { return items.elements(); }},
    {"items", "",
     [](Subject mapping, Given) {
       return Value(Kind::kGenerator, mapping.is(Kind::kUndefined) ? List() : member_pairs(mapping));
     }},
    {"first", "", [](Subject items, Given) { return get_item(items.elements(1), 0); }},
    {"last", "", last},
    {"join", "d attribute", join},
    {"map", "filter *", map},
    {"select", "test *", select<true, false>},
    {"reject", "test *", select<false, false>},
    {"selectattr", "attribute test *", select<true, true>},
    {"rejectattr", "attribute test *", select<false, true>},
    {"reverse", "", reverse},
    {"sort", "reverse case_sensitive attribute", sort},
    {"dictsort", "case_sensitive by reverse", dictsort},
    {"groupby", "attribute default case_sensitive", groupby},
    {"unique", "case_sensitive attribute", unique},
    {"min", "case_sensitive attribute", extreme<false>},
    {"max", "case_sensitive attribute", extreme<true>},
    {"sum", "attribute start", sum},
    {"batch", "linecount fill_with", batch},
    {"slice", "slices fill_with", slice},
};

}  // namespace

const Builtin* find_sequence_filter(std::string_view name) { return find_builtin(kFilters, name); }

}  // namespace katydid::jinja
