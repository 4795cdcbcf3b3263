#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <type_traits>
#include <vector>

#include "base/error.h"
#include "ops/batch.h"

// What processes send each other. They run one build, so plain records travel as they lie in memory.

namespace katydid {

using Message = std::vector<std::byte>;

// Shows `visit` every member of a record that holds lists. A member added to one stops this from compiling.
template <typename Record, typename Visit>
void visit_members(Record& record, Visit& visit) {
  using Type = std::remove_const_t<Record>;
  if constexpr (std::is_same_v<Type, Batch>) {
    auto& [sequences, tokens, pages, sampling, setups, masks, program, gathered, scattered] = record;
    visit(sequences, tokens, pages, sampling, setups, masks, program, gathered, scattered);
  } else if constexpr (std::is_same_v<Type, SamplerSetup>) {
    auto& [slot, edits, penalised, prompt, output, listed, extends] = record;
    visit(slot, edits, penalised, prompt, output, listed, extends);
  } else {
    static_assert(std::is_same_v<Type, StepResult>);
    auto& [chosen, top, listed, delivered] = record;
    visit(chosen, top, listed, delivered);
  }
}

// Takes plain records, those above, and strings, vectors and spans of any of them.
class MessageWriter {
 public:
  template <typename... Values>
  void operator()(const Values&... values) {
    (write(values), ...);
  }

  Message message;

 private:
  template <typename Value>
  void write(const Value& value) {
    if constexpr (std::ranges::contiguous_range<Value>) {
      write(uint64_t{value.size()});
      if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
        append(std::as_bytes(std::span(value)));
      } else {
        for (const auto& element : value) write(element);
      }
    } else if constexpr (std::is_trivially_copyable_v<Value>) {
      append(std::as_bytes(std::span(&value, 1)));
    } else {
      visit_members(value, *this);
    }
  }

  void append(std::span<const std::byte> bytes) {
    message.resize(message.size() + bytes.size());
    std::ranges::copy_backward(bytes, message.end());
  }
};

template <typename... Values>
Message make_message(const Values&... values) {
  MessageWriter writer;
  writer(values...);
  return std::move(writer.message);
}

// Reads values in the order in which they were written.
class MessageReader {
 public:
  explicit MessageReader(Message message) : message_(std::move(message)) {}

  template <typename... Values>
  void operator()(Values&... values) {
    (read(values), ...);
  }

  template <typename Value>
  Value next() {
    Value value{};
    read(value);
    return value;
  }

 private:
  template <typename Value>
  void read(Value& value) {
    if constexpr (std::ranges::contiguous_range<Value>) {
      const auto size = next<uint64_t>();
      KATYDID_CHECK(size <= message_.size() - offset_);
      value.resize(size);
      if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
        take(std::as_writable_bytes(std::span(value)));
      } else {
        for (auto& element : value) read(element);
      }
    } else if constexpr (std::is_trivially_copyable_v<Value>) {
      take(std::as_writable_bytes(std::span(&value, 1)));
    } else {
      visit_members(value, *this);
    }
  }

  void take(std::span<std::byte> bytes) {
    KATYDID_CHECK(bytes.size() <= message_.size() - offset_);
    std::ranges::copy(std::span(message_).subspan(offset_, bytes.size()), bytes.begin());
    offset_ += bytes.size();
  }

  Message message_;
  size_t offset_ = 0;
};

}  // namespace katydid
