#include "tests/backends/rig.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "ops/host/float8.h"

namespace katydid::testing {
namespace {

constexpr size_t kGuardBytes = 4096;
constexpr uint8_t kPoison = 0xFF;
constexpr int32_t kPlainPageSize = 16;

// A tensor of the same form in host memory, poisoned at first.
struct HostTensor : Tensor {
  explicit HostTensor(const Tensor& form) : Tensor(form), storage(form.bytes(), kPoison) {
    data = storage.data();
  }
  HostTensor(const HostTensor&) = delete;
  HostTensor& operator=(const HostTensor&) = delete;

  size_t row_bytes() const { return columns * size_of(type); }
  uint8_t* row(int32_t index) const { return as<uint8_t>() + index * row_bytes(); }
  int32_t blocks() const { return type == DType::kFloat8 ? divide_up(columns, kScaleBlock) : 0; }
  float& scale(int32_t index, int64_t block) const { return scales()[block * scale_stride() + index]; }

  std::vector<uint8_t> storage;
};

}  // namespace

void* Rig::poisoned(size_t bytes) {
  thread_local std::vector<uint8_t> poison;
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
  std::vector<int32_t> order(matrix.rows);
  std::iota(order.begin(), order.end(), 0);
  return input_rows(matrix, order, type);
}

Tensor Rig::input_rows(const Matrix& matrix, const std::vector<int32_t>& order, std::optional<DType> type) {
  const Tensor tensor = output(static_cast<int32_t>(order.size()), matrix.columns, type);
  write(tensor, matrix, order);
  return tensor;
}

void Rig::write(const Tensor& tensor, const Matrix& matrix, const std::vector<int32_t>& order) const {
  KATYDID_CHECK(std::ssize(order) <= tensor.rows && tensor.type != DType::kFloat16);
  const HostTensor source({.type = tensor.type, .rows = matrix.rows, .columns = matrix.columns});
  if (tensor.type == DType::kFloat32) {
    std::ranges::copy(matrix.values, source.as<float>());
  } else if (tensor.type == DType::kBFloat16) {
    for (size_t i = 0; i < matrix.values.size(); ++i)
      source.as<uint16_t>()[i] = narrow_to_bfloat16(matrix.values[i]);
  } else {
    for (int32_t row = 0; row < matrix.rows; ++row) {
      quantize_row(&matrix.values[int64_t{row} * matrix.columns], source, row);
    }
  }
  const HostTensor host(tensor);
  for (int32_t row = 0; row < std::ssize(order); ++row) {
    if (order[row] < 0) continue;
    std::memcpy(host.row(row), source.row(order[row]), host.row_bytes());
    for (int32_t block = 0; block < host.blocks(); ++block)
      host.scale(row, block) = source.scale(order[row], block);
  }
  backend_.upload(tensor.data, host.data, tensor.bytes());
}

const Weight* Rig::pack(const HostWeight& weight) {
  return weights_.emplace_back(backend_.pack(weight)).get();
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
  } else if (tensor.type == DType::kFloat8) {
    std::array<float, 256> widened{};
    for (size_t bits = 0; bits < widened.size(); ++bits)
      widened[bits] = widen_float8(static_cast<uint8_t>(bits));
    const HostTensor host(tensor);
    backend_.download(host.data, tensor.data, tensor.bytes());
    auto next = matrix.values.begin();
    for (int32_t row = 0; row < tensor.rows; ++row) {
      for (int32_t i = 0; i < tensor.columns; ++i)
        *next++ = widened[host.row(row)[i]] * host.scale(row, i / kScaleBlock);
    }
  } else {
    std::vector<uint16_t> narrow(matrix.values.size());
    backend_.download(narrow.data(), tensor.data, tensor.bytes());
    for (size_t i = 0; i < narrow.size(); ++i) matrix.values[i] = widen_bfloat16(narrow[i]);
  }
  return matrix;
}

Matrix Rig::read_scales(const Tensor& tensor) const {
  if (tensor.type != DType::kFloat8) return {};
  const HostTensor host(tensor);
  backend_.download(host.scales(), tensor.scales(), tensor.bytes() - tensor.scale_offset());
  Matrix scales{tensor.rows, host.blocks(), {}};
  for (int32_t row = 0; row < tensor.rows; ++row) {
    for (int32_t block = 0; block < host.blocks(); ++block) scales.values.push_back(host.scale(row, block));
  }
  return scales;
}

std::vector<bool> Rig::poisoned_rows(const Tensor& tensor) const {
  const HostTensor host(tensor);
  backend_.download(host.data, tensor.data, tensor.bytes());
  const std::vector<uint8_t> poison(host.row_bytes(), kPoison);
  std::vector<bool> poisoned;
  for (int32_t row = 0; row < tensor.rows; ++row) {
    bool untouched = std::memcmp(host.row(row), poison.data(), poison.size()) == 0;
    for (int32_t block = 0; block < host.blocks(); ++block) {
      untouched = untouched && std::bit_cast<int32_t>(host.scale(row, block)) == -1;
    }
    poisoned.push_back(untouched);
  }
  return poisoned;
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

Batch decode_batch(int32_t sequences) {
  Batch batch = sampling_batch(std::vector<SamplingRow>(sequences));
  batch.sampling.clear();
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
