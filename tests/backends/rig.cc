#include "tests/backends/rig.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/error.h"

namespace katydid::testing {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr uint8_t kPoison = 0xFF;
constexpr int32_t kPlainPageSize = 16;

}  // namespace

void* Rig::poisoned(size_t bytes) {
  static std::vector<uint8_t> poison;
  const size_t guarded_bytes = bytes + 2 * kGuardBytes;
  poison.resize(std::max(poison.size(), guarded_bytes), kPoison);
  allocations_.push_back({backend_.allocate(guarded_bytes), bytes});
  auto* start = static_cast<uint8_t*>(allocations_.back().buffer.get());
  backend_.upload(start, poison.data(), guarded_bytes);
  return start + kGuardBytes;
}

Tensor Rig::output(int32_t rows, int32_t columns, std::optional<DType> type) {
  Tensor tensor{.type = type.value_or(backend_.activation_type()), .rows = rows, .columns = columns};
  tensor.data = poisoned(tensor.bytes());
  return tensor;
}

Tensor Rig::input(const Matrix& matrix, std::optional<DType> type) {
  const Tensor tensor = output(matrix.rows, matrix.columns, type);
  if (tensor.type == DType::kFloat32) {
    backend_.upload(tensor.data, matrix.values.data(), tensor.bytes());
  } else {
    KATYDID_CHECK(tensor.type == DType::kBFloat16);
    std::vector<uint16_t> narrow(matrix.values.size());
    for (size_t i = 0; i < narrow.size(); ++i) narrow[i] = narrow_to_bfloat16(matrix.values[i]);
    backend_.upload(tensor.data, narrow.data(), tensor.bytes());
  }
  return tensor;
}

const Weight* Rig::pack(const RandomWeight& weight) {
  return weights_.emplace_back(backend_.pack(weight.host())).get();
}

bool Rig::still_poisoned(const void* data, size_t bytes) const {
  std::vector<uint8_t> contents(bytes);
  backend_.download(contents.data(), data, bytes);
  return contents == std::vector<uint8_t>(bytes, kPoison);
}

void Rig::check_guards() const {
  for (size_t index = 0; index < allocations_.size(); ++index) {
    const auto* start = static_cast<const uint8_t*>(allocations_[index].buffer.get());
    const size_t bytes = allocations_[index].bytes;
    const bool intact_before = still_poisoned(start, kGuardBytes);
    if (!intact_before || !still_poisoned(start + kGuardBytes + bytes, kGuardBytes)) {
      fail("something wrote {} allocation {}, of {} bytes", intact_before ? "past" : "before", index, bytes);
    }
  }
}

Matrix Rig::read(const Tensor& tensor) const {
  check_guards();
  Matrix matrix{tensor.rows, tensor.columns, std::vector<float>(tensor.elements())};
  if (tensor.type == DType::kFloat32) {
    backend_.download(matrix.values.data(), tensor.data, tensor.bytes());
  } else {
    std::vector<uint16_t> narrow(matrix.values.size());
    backend_.download(narrow.data(), tensor.data, tensor.bytes());
    for (size_t i = 0; i < narrow.size(); ++i) matrix.values[i] = widen_bfloat16(narrow[i]);
  }
  return matrix;
}

StepResult Rig::step(const Batch& batch, const Forward& forward) const {
  backend_.launch(batch, forward);
  return backend_.collect();
}

Capacity plain_capacity(int32_t tokens, int32_t slots, int32_t vocabulary) {
  return {.tokens = tokens,
          .slots = slots,
          .logit_rows = tokens,
          .context = round_up(tokens, kPlainPageSize),
          .page_size = kPlainPageSize,
          .vocabulary = vocabulary,
          .attention_shapes = {{.query_heads = 1, .key_value_heads = 1, .head_size = 64}}};
}

void add_sequence(Batch& batch, int32_t past_tokens, const std::vector<int32_t>& tokens,
                  const std::vector<int32_t>& pages, int32_t page_size) {
  const auto new_tokens = static_cast<int32_t>(tokens.size());
  const int32_t page_count = divide_up(past_tokens + new_tokens, page_size);
  KATYDID_CHECK(page_count <= std::ssize(pages));
  batch.sequences.push_back({past_tokens, new_tokens, static_cast<int32_t>(batch.pages.size())});
  batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
  batch.pages.insert(batch.pages.end(), pages.begin(), pages.begin() + page_count);
}

Batch plain_batch(int32_t tokens) {
  std::vector<int32_t> pages(tokens);
  std::iota(pages.begin(), pages.end(), 0);
  Batch batch;
  add_sequence(batch, 0, std::vector<int32_t>(tokens), pages, kPlainPageSize);
  return batch;
}

Batch sampling_batch(std::vector<SamplingRow> rows) {
  Batch batch;
  for (int32_t index = 0; index < std::ssize(rows); ++index) {
    add_sequence(batch, 0, {0}, {index}, kPlainPageSize);
    rows[index].token_row = index;
  }
  batch.sampling = std::move(rows);
  return batch;
}

Matrix random_rotary_table(int32_t context, int32_t rotary_size) {
  Matrix table = random_matrix(context, rotary_size, 99, std::numbers::pi_v<float>);
  for (size_t i = 0; i < table.values.size(); i += 2) {
    const float angle = table.values[i];
    table.values[i] = widen_bfloat16(narrow_to_bfloat16(std::cos(angle)));
    table.values[i + 1] = widen_bfloat16(narrow_to_bfloat16(std::sin(angle)));
  }
  return table;
}

}  // namespace katydid::testing
