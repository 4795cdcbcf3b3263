// Most changes to the bytes of JSON text only break its syntax, so half of the changes are made to its
// values.

#include <algorithm>
#include <cstring>
#include <random>

#include "base/json.h"
#include "tests/fuzz/harness.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's own.
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace katydid::fuzz {
namespace {

using Random = std::minstd_rand;

const Json& edge_values() {
  static const Json values = parse_json(
      R"([null, true, false, 0, 1, 2, -1, 0.5, -0.0, 1e-300, 1e39, 1e308, 255, 4096, 2147483647, 2147483648,
          -2147483649, 9223372036854775807, 9223372036854775808, -9223372036854775808, 18446744073709551615,
          "", " ", "\u0000", "é", "🦩", [], [[]], [null], [0], [""], {}, [{}], {"": {}}])",
      "the edge values");
  return values;
}

// One of an input's sections that is a JSON object, if it has any.
class Document {
 public:
  Document(std::string_view input, Random& random) {
    std::vector<std::string_view> texts =
        sections(input, std::count(input.begin(), input.end(), kSeparator) + 1);
    std::shuffle(texts.begin(), texts.end(), random);
    for (const std::string_view text : texts) {
      if (!text.starts_with("{\"") || !accepts([&] { root_ = parse_json(text, "an input"); })) continue;
      before_ = input.substr(0, text.data() - input.data());
      after_ = input.substr(before_.size() + text.size());
      return;
    }
  }

  explicit operator bool() const { return !root_.is_null(); }

  // Walks down from the root, so that a long list does not take all the attention. With a `twin`, keeps to
  // the places that both have, and moves it along.
  Json& pick(Random& random, Json** twin = nullptr) {
    Json* place = &root_;
    while (place->is_structured() && !place->empty() && random() % 5 != 0) {
      const auto child = std::next(place->begin(), static_cast<ptrdiff_t>(random() % place->size()));
      if (twin != nullptr) {
        Json& other = **twin;
        if (other.type() != place->type()) break;
        *twin = other.is_object() ? &other[child.key()] : &other[random() % (other.size() + 1)];
      }
      place = &*child;
    }
    return *place;
  }

  Json& root() { return root_; }

  // The size of the whole input, or 0 if it does not fit.
  size_t write(uint8_t* data, size_t capacity) const {
    const std::string input = before_ + json_text(root_) + after_;
    if (input.size() > capacity) return 0;
    std::copy(input.begin(), input.end(), data);
    return input.size();
  }

 private:
  std::string before_;
  Json root_;
  std::string after_;
};

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 64);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

void change(Document& document, Random& random) {
  Json& value = document.pick(random);
  const Json& edge = edge_values()[random() % edge_values().size()];
  const auto choice = random() % 6;
  if (choice == 0) {
    value = Json(document.pick(random));
  } else if (choice == 1 || (value.empty() && !value.is_object())) {
    value = edge;
  } else if (value.is_string()) {
    value = mutated(value.get<std::string>());
  } else if (value.is_primitive()) {
    value = choice == 2 ? Json(random() % 40) : value.is_boolean() ? Json(value == false) : edge;
  } else if (choice == 2 && !value.empty()) {
    value.erase(std::next(value.begin(), static_cast<ptrdiff_t>(random() % value.size())));
  } else if (value.is_array()) {
    value.push_back(Json(value[random() % value.size()]));
  } else {
    value[mutated("")] = edge;
  }
}

std::string_view text_of(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer looks these up by name.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  Random random(seed);
  if (Document document(random() % 2 == 0 ? text_of(data, size) : "", random); document) {
    change(document, random);
    if (const size_t written = document.write(data, capacity)) return written;
  }
  return LLVMFuzzerMutate(data, size, capacity);
}

// Copies a value from the second input to the same place in the first.
extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size, const uint8_t* second,
                                            size_t second_size, uint8_t* result, size_t capacity,
                                            unsigned seed) {
  Random random(seed);
  Document receiver(text_of(first, first_size), random);
  if (!receiver) return 0;
  Document giver(text_of(second, second_size), random);
  if (!giver) return 0;
  Json* place = &receiver.root();
  const Json& gift = giver.pick(random, &place);
  *place = gift;
  return receiver.write(result, capacity);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace katydid::fuzz
