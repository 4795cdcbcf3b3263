#include "text/jinja/printing.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/error.h"
#include "text/jinja/budget.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

namespace katydid::jinja {
namespace {

// The shortest digits that read back the same, with an exponent where Python uses one.
std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 40> buffer{};
  std::string text(buffer.data(),
                   std::to_chars(buffer.data(), buffer.data() + buffer.size(), number,
                                 plain ? std::chars_format::fixed : std::chars_format::scientific)
                       .ptr);
  return plain && text.find('.') == std::string::npos ? text + ".0" : text;
}

void append_string_repr(std::string& out, std::string_view text) {
  const bool use_double = text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
  const char32_t quote = use_double ? '"' : '\'';
  append_code_point(out, quote);
  for (const char32_t letter : code_points(text)) {
    const auto number = static_cast<uint32_t>(letter);
    if (letter == '\n' || letter == '\r' || letter == '\t') {
      out += letter == '\n' ? "\\n" : letter == '\r' ? "\\r" : "\\t";
    } else if (is_printable(letter)) {
      if (letter == quote || letter == '\\') out += '\\';
      append_code_point(out, letter);
    } else {
      out += number < 0x100     ? formatted("\\x{:02x}", number)
             : number < 0x10000 ? formatted("\\u{:04x}", number)
                                : formatted("\\U{:08x}", number);
    }
  }
  append_code_point(out, quote);
}

void append_repr(std::string& out, const Value& value);

void append_items(std::string& out, std::string_view open, const List& items, std::string_view close) {
  out += open;
  for (const Value& item : items) {
    if (&item != items.data()) out += ", ";
    append_repr(out, item);
  }
  out += close;
}

void append_members(std::string& out, std::string_view open, const Dict& members, std::string_view close) {
  out += open;
  for (const auto& member : members) {
    if (&member != members.data()) out += ", ";
    append_repr(out, member.first);
    out += ": ";
    append_repr(out, member.second);
  }
  out += close;
}

void append_repr(std::string& out, const Value& value) {
  const Budget::Level level;
  Budget::check_text_size(out.size());
  switch (value.kind()) {
    case Kind::kUndefined:
    case Kind::kNone:
      out += value.type_name();
      return;
    case Kind::kBoolean:
      out += value.truthy() ? "True" : "False";
      return;
    case Kind::kInteger:
      out += formatted("{}", value.integer());
      return;
    case Kind::kFloat:
      out += float_text(value.real());
      return;
    case Kind::kString:
      if (value.is_marked()) out += "Markup(";
      append_string_repr(out, value.string());
      if (value.is_marked()) out += ')';
      return;
    case Kind::kList:
      return append_items(out, "[", value.list(), "]");
    case Kind::kTuple:
      return append_items(out, "(", value.list(), value.length() == 1 ? ",)" : ")");
    case Kind::kKeys:
    case Kind::kValues:
    case Kind::kItems:
      out += value.type_name();
      return append_items(out, "([", value.list(), "])");
    case Kind::kDict:
      return append_members(out, "{", value.dict(), "}");
    case Kind::kNamespace:
      return append_members(out, "<Namespace {", value.as_namespace().members, "}>");
    case Kind::kRange:
    case Kind::kLoop:
      fail("a {} cannot be printed", value.type_name());
    case Kind::kGenerator:
    case Kind::kCallable:
      // Python prints an address here. Templates do that by accident (schema.items), and still get served.
      out += formatted("<{}>", value.type_name());
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, std::string& out) : style_(style), out_(out) {}

  void write(const Value& value, int depth) {
    Budget::spend(1);
    if (value.is(Kind::kString)) {
      write_string(value.string());
    } else if (value.is(Kind::kDict)) {
      write_object(value.dict(), depth);
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple)) {
      out_ += '[';
      for (const Value& item : value) {
        start_item(&item == value.list().data(), depth + 1);
        write(item, depth + 1);
      }
      if (value.truthy()) start_line(depth);
      out_ += ']';
    } else {
      out_ += scalar_text(value);
    }
  }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBoolean)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.fail_as_not("a value that JSON can hold");
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() < 0 ? "-Infinity" : "Infinity";
    return to_repr(value);
  }

  void write_object(Dict members, int depth) {
    if (style_.sort_keys) {
      std::stable_sort(members.begin(), members.end(),
                       [](const auto& left, const auto& right) { return less(left.first, right.first); });
    }
    out_ += '{';
    for (const auto& member : members) {
      start_item(&member == members.data(), depth + 1);
      write_string(member.first.is(Kind::kString) ? member.first.string() : scalar_text(member.first));
      out_ += style_.key_separator;
      write(member.second, depth + 1);
    }
    if (!members.empty()) start_line(depth);
    out_ += '}';
  }

  void write_string(std::string_view text) {
    constexpr std::u32string_view kEscaped = U"\"\\\b\f\n\r\t";
    constexpr std::string_view kEscapes = "\"\\bfnrt";
    out_ += '"';
    for (size_t offset = 0; offset < text.size();) {
      const size_t start = offset;
      const uint32_t letter = next_code_point(text, offset);
      if (letter >= ' ' && letter != '"' && letter != '\\' && (letter < 0x7F || !style_.ensure_ascii)) {
        out_ += text.substr(start, offset - start);
      } else if (const size_t found = kEscaped.find(letter); found != std::string::npos) {
        out_ += {'\\', kEscapes[found]};
      } else if (letter < 0x10000) {
        out_ += formatted("\\u{:04x}", letter);
      } else {
        out_ +=
            formatted("\\u{:04x}\\u{:04x}", 0xD800 + ((letter - 0x10000) >> 10), 0xDC00 + (letter & 0x3FF));
      }
    }
    out_ += '"';
  }

  void start_item(bool first, int depth) {
    if (!first) out_ += style_.item_separator;
    start_line(depth);
  }

  void start_line(int depth) {
    if (style_.indent) out_.append("\n").append(repeated(*style_.indent, depth));
    Budget::check_text_size(out_.size());
  }

  const JsonStyle& style_;
  std::string& out_;
};

}  // namespace

std::string to_text(const Value& value) {
  if (value.is(Kind::kString)) return value.string();
  return value.is(Kind::kUndefined) ? std::string() : to_repr(value);
}

std::string to_repr(const Value& value) {
  std::string out;
  append_repr(out, value);
  return out;
}

Value as_string(const Value& value) { return value.is(Kind::kString) ? value : Value(to_text(value)); }

Value as_markup(const Value& value) {
  const Value text = as_string(value);
  return text.is_marked() ? text : Value(html_escaped(text.string())).marked();
}

std::string to_json(const Value& value, const JsonStyle& style) {
  std::string out;
  JsonWriter(style, out).write(value, 0);
  return out;
}

}  // namespace katydid::jinja
