#include "ops/host/host_backend.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/machine.h"
#include "ops/batch_check.h"
#include "ops/host/host_memory.h"

namespace katydid {

MemoryInfo HostBackend::memory() const {
  const HostMemory memory = host_memory();
  return {.total_bytes = memory.total_bytes, .free_bytes = memory.available_bytes};
}

Buffer HostBackend::allocate(size_t bytes) { return allocate_host_memory(bytes); }

void HostBackend::upload(void* destination, const void* source, size_t bytes) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

void HostBackend::download(void* destination, const void* source, size_t bytes) {
  upload(destination, source, bytes);
}

void HostBackend::describe(const HostWeight& source, Weight& packed) {
  KATYDID_CHECK(!source.parts.empty());
  if (source.float8() || source.experts != 1) fail("FP8 and expert weights are not supported on the CPU");
  for (const HostMatrix& part : source.parts) {
    KATYDID_CHECK(part.rows > 0 && part.columns > 0 && part.columns == source.columns());
  }
  KATYDID_CHECK(!source.gated || (source.parts.size() == 2 && source.parts[0].rows == source.parts[1].rows));
  packed.rows = source.rows();
  packed.columns = source.columns();
  packed.gated = source.gated;
}

void HostBackend::reserve(const Capacity& capacity) {
  check_capacity(capacity);
  capacity_ = capacity;
  slots_.assign(capacity.slots, {});
  uncollected_.clear();
}

void HostBackend::launch(const Batch& batch, const Forward& forward) {
  KATYDID_CHECK(uncollected_.size() < 2);
  check_batch(batch, capacity_);
  for (const SamplerSetup& setup : batch.sampler_setups) slots_[setup.slot].set_up(setup);

  token_rows_.clear();
  for (const BatchSequence& sequence : batch.sequences) {
    for (int32_t offset = 0; offset < sequence.new_tokens; ++offset) {
      const int32_t token = batch.tokens[token_rows_.size()];
      token_rows_.push_back({.token = token >= 0 ? token : slots_[slot_named_by(token)].last_token(),
                             .position = sequence.past_tokens + offset,
                             .pages = &batch.pages[sequence.first_page]});
    }
  }

  result_ = {};
  result_.chosen.resize(batch.sampling.size());
  result_.top.resize(batch.sampling.size());
  batch_ = &batch;
  try {
    forward({.token_rows = static_cast<int32_t>(batch.tokens.size()),
             .logit_rows = static_cast<int32_t>(batch.sampling.size())});
  } catch (...) {
    batch_ = nullptr;
    throw;
  }
  batch_ = nullptr;
  uncollected_.push_back(std::move(result_));
}

StepResult HostBackend::collect() {
  KATYDID_CHECK(!uncollected_.empty());
  StepResult result = std::move(uncollected_.front());
  uncollected_.pop_front();
  return result;
}

void HostBackend::check_tensor(const Tensor& tensor, int64_t rows, int32_t columns) const {
  KATYDID_CHECK(batch_ != nullptr);
  KATYDID_CHECK(tensor.type == DType::kFloat32);
  if (tensor.rows != rows || tensor.columns != columns) {
    fail("internal error: an op was given a tensor of {} x {} instead of {} x {}", tensor.rows,
         tensor.columns, rows, columns);
  }
}

void HostBackend::run(const Embed& op) {
  check_tensor(op.out, std::ssize(token_rows_), op.table->columns);
  const Weight* positions = op.position_table;
  KATYDID_CHECK(!op.table->gated && (positions == nullptr || positions->columns == op.table->columns));
  for (const TokenRow& row : token_rows_) {
    KATYDID_CHECK(row.token < op.table->rows && (positions == nullptr || row.position < positions->rows));
  }
  compute(op);
}

void HostBackend::run(const AddNorm& op) {
  check_tensor(op.residual, op.out.rows, op.out.columns);
  check_tensor(op.out, op.residual.rows, op.residual.columns);
  if (op.pending.present()) check_tensor(op.pending, op.out.rows, op.out.columns);
  compute(op);
}

void HostBackend::run(const Linear& op) {
  check_tensor(op.input, op.out.rows, op.weight->columns);
  check_tensor(op.out, op.input.rows, op.weight->outputs());
  if (op.out.rows > 0) compute(op);
}

void HostBackend::run(const Attention& op) {
  const AttentionShape& shape = op.shape;
  check_tensor(op.qkv, std::ssize(token_rows_),
               (shape.query_heads + 2 * shape.key_value_heads) * shape.head_size);
  check_tensor(op.out, std::ssize(token_rows_), shape.query_heads * shape.head_size);
  KATYDID_CHECK(std::ranges::count(capacity_.attention_shapes, shape) > 0);
  KATYDID_CHECK(op.rotary_size % 2 == 0 && op.rotary_size <= shape.head_size);
  compute(op);
}

void HostBackend::run(const GatherLogitRows& op) {
  check_tensor(op.input, std::ssize(token_rows_), op.out.columns);
  check_tensor(op.out, std::ssize(batch_->sampling), op.input.columns);
  const int64_t width = op.out.columns;
  auto* out = op.out.as<float>();
  for (const SamplingRow& row : batch_->sampling) {
    out = std::copy_n(op.input.as<float>() + row.token_row * width, width, out);
  }
}

void HostBackend::run(const Sample& op) {
  check_tensor(op.logits, std::ssize(result_.chosen), capacity_.vocabulary);
  compute(op, result_);
  for (size_t index = 0; index < batch_->sampling.size(); ++index) {
    const SamplingRow& row = batch_->sampling[index];
    if (row.scored_token < 0) slots_[row.slot].remember(row, result_.chosen[index].token);
  }
}

}  // namespace katydid
