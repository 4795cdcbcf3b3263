#include "ops/host/host_backend.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/machine.h"
#include "ops/batch_check.h"
#include "ops/host/float8.h"
#include "ops/host/host_memory.h"
#include "ops/op_check.h"

namespace katydid {
namespace {

constexpr DType kActivations = DType::kFloat32;

// An FP32 stand-in for a tensor that is FP8, and any other tensor itself.
class Widened {
 public:
  explicit Widened(const Tensor& original) : original_(original), tensor_(original) {
    if (original.type != DType::kFloat8) return;
    values_.resize(original.elements());
    tensor_.data = values_.data();
    tensor_.type = DType::kFloat32;
  }

  const Tensor& tensor() const { return tensor_; }

  void load(const RowGroup& rows) {
    if (values_.empty()) return;
    for (int32_t row = rows.first_row; row < rows.first_row + rows.rows; ++row) {
      dequantize_row(original_, row, &values_[int64_t{row} * tensor_.columns]);
    }
  }

  void store(const RowGroup& rows) const {
    if (values_.empty()) return;
    for (int32_t row = rows.first_row; row < rows.first_row + rows.rows; ++row) {
      quantize_row(&values_[int64_t{row} * tensor_.columns], original_, row);
    }
  }

 private:
  Tensor original_;
  Tensor tensor_;
  std::vector<float> values_;
};

// Calls body(op) with an FP32 `out`.
template <typename Op, typename Body>
void with_wide_output(Op op, const Body& body) {
  const Widened out(op.out);
  op.out = out.tensor();
  body(op);
  out.store({.rows = op.out.rows});
}

}  // namespace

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
  check_weight(source);
  packed.experts = source.experts;
  packed.rows = source.rows();
  packed.columns = source.columns();
  packed.gated = source.gated;
}

void HostBackend::reserve(const Capacity& capacity) {
  check_capacity(capacity);
  capacity_ = capacity;
  slots_.assign(capacity.slots, {});
  listed_tokens_.assign(capacity.slots, {});
  uncollected_.clear();
}

void HostBackend::launch(const Batch& batch, const Forward& forward) {
  KATYDID_CHECK(uncollected_.size() < 2 && batch_ == nullptr);
  check_batch(batch, capacity_);
  for (const SamplerSetup& setup : batch.sampler_setups) {
    slots_[setup.slot].set_up(setup);
    if (!setup.extends) listed_tokens_[setup.slot] = setup.listed_tokens;
  }

  tokens_ = batch.tokens;
  for (int32_t& token : tokens_) {
    if (token < 0) token = slots_[slot_named_by(token)].last_token();
  }
  token_rows_.clear();
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t window_pages = sequence.window_pages >= 0 ? sequence.window_pages : sequence.first_page;
    for (int32_t offset = 0; offset < sequence.new_tokens; ++offset) {
      token_rows_.push_back({.token = tokens_[token_rows_.size()],
                             .position = sequence.past_tokens + offset,
                             .pages = &batch.pages[sequence.first_page],
                             .type = sequence.past_tokens + offset >= sequence.second_text ? 1 : 0,
                             .length = sequence.past_tokens + sequence.new_tokens,
                             .window_pages = &batch.pages[window_pages]});
    }
  }

  if (grouped()) {
    group_.take_from(batch, capacity_.attention_group, capacity_.page_size);
    group_rows_.clear();
    for (const int32_t row : group_.batch.gathered_rows) group_rows_.push_back(token_rows_[row]);
  }

  result_ = {};
  result_.chosen.resize(batch.sampling.size());
  result_.top.resize(batch.sampling.size());
  batch_ = &batch;
  try {
    forward({.token_rows = static_cast<int32_t>(batch.tokens.size()),
             .logit_rows = static_cast<int32_t>(batch.sampling.size()),
             .program = batch.program,
             .group_rows = grouped() ? static_cast<int32_t>(group_rows_.size()) : 0});
  } catch (...) {
    batch_ = nullptr;
    throw;
  }
  if (batch.masks == 0) end_step();
}

void HostBackend::supply_masks(std::span<const uint32_t> masks) {
  const int64_t words = mask_words(capacity_.vocabulary);
  KATYDID_CHECK(batch_ != nullptr && uncollected_.empty() && std::ssize(masks) == batch_->masks * words);
  masks_ = masks;
  sample(awaiting_masks_);
  end_step();
}

RowContext HostBackend::context_of(const SamplingRow& row) const {
  return {.mask = row.mask >= 0 ? &masks_[size_t{1} * row.mask * mask_words(capacity_.vocabulary)] : nullptr,
          .drafts = std::span(tokens_).first(row.token_row + 1).last(row.drafts)};
}

void HostBackend::end_step() {
  batch_ = nullptr;
  uncollected_.push_back(std::move(result_));
}

StepResult HostBackend::collect() {
  KATYDID_CHECK(!uncollected_.empty());
  StepResult result = std::move(uncollected_.front());
  uncollected_.pop_front();
  return result;
}

void HostBackend::check_token_rows(const Tensor& tensor) const {
  KATYDID_CHECK(batch_ != nullptr);
  check_tensor(tensor, kActivations, std::ssize(token_rows_), tensor.columns);
}

void HostBackend::check_group_rows(const Tensor& tensor) const {
  KATYDID_CHECK(batch_ != nullptr);
  check_tensor(tensor, kActivations, std::ssize(group_rows()), tensor.columns);
}

void HostBackend::run(const Embed& op) {
  check_token_rows(op.out);
  KATYDID_CHECK(op.out.columns == op.table->columns);
  const Weight* positions = op.position_table;
  KATYDID_CHECK(!op.table->gated && (positions == nullptr || positions->columns == op.table->columns));
  KATYDID_CHECK(op.type_table == nullptr || op.type_table->columns == op.table->columns);
  for (const TokenRow& row : token_rows_) {
    KATYDID_CHECK(op.type_table == nullptr || row.type < op.type_table->rows);
    KATYDID_CHECK(positions == nullptr || row.position < positions->rows);
  }
  compute(op);
}

void HostBackend::run(const AddNorm& op) {
  check_op(op, kActivations);
  if (op.partial) run(AllReduce{op.pending});
  with_wide_output(op, [this](const AddNorm& wide) { compute(wide); });
}

void HostBackend::run(const Quantize& op) {
  check_op(op, kActivations);
  for (int32_t row = 0; row < op.out.rows; ++row) {
    quantize_row(op.input.as<float>() + int64_t{row} * op.input.columns, op.out, row);
  }
}

Linear HostBackend::as_checked(Linear op) const {
  if (takes_unquantized_input() && op.weight->float8_input && op.input.type == kActivations) {
    op.input.type = DType::kFloat8;
  }
  return op;
}

void HostBackend::run(const Linear& op) {
  check_op(as_checked(op), kActivations);
  const RowGroup all{.rows = op.input.rows};
  multiply(op, {&all, 1});
}

void HostBackend::run(const AddLowRank& op) {
  check_op(op, kActivations);
  KATYDID_CHECK(batch_ != nullptr && (op.row_set != RowSet::kGroup || grouped()));
  std::vector<int32_t> slots;
  list_adapter_slots(*batch_, op.row_set, capacity_.attention_group, slots);
  KATYDID_CHECK(op.input.rows == std::ssize(slots));
  compute(op, slots);
}

void HostBackend::run(const GroupedLinear& op) {
  check_op(GroupedLinear{as_checked(op.linear), op.grouping}, kActivations);
  const std::span groups(op.grouping.groups, op.grouping.count);
  int64_t total_rows = 0;
  for (const RowGroup& group : groups) {
    if (group.rows == 0) continue;
    KATYDID_CHECK(group.expert >= 0 && group.expert < op.linear.weight->experts);
    KATYDID_CHECK(group.first_row >= 0 && group.first_row % kGroupAlignment == 0);
    KATYDID_CHECK(group.rows > 0 && group.rows <= op.linear.input.rows - group.first_row);
    total_rows += group.rows;
  }
  KATYDID_CHECK(total_rows <= op.grouping.total_rows);
  multiply(op.linear, groups);
}

void HostBackend::multiply(const Linear& op, std::span<const RowGroup> groups) {
  Widened input(op.input);
  const Widened out(op.out);
  for (const RowGroup& group : groups) input.load(group);
  compute(Linear{input.tensor(), op.weight, op.bias, op.activation, out.tensor()}, groups);
  for (const RowGroup& group : groups) out.store(group);
}

void HostBackend::run(const MixtureOfExperts& op) {
  check_op(op, kActivations);
  check_token_rows(op.input);
  compute(op);
}

void HostBackend::check_window_pages(int32_t window) const {
  for (const BatchSequence& sequence : batch_->sequences) {
    const int32_t first = std::max(0, sequence.past_tokens - window + 1) / capacity_.page_size;
    const int32_t end = divide_up(sequence.past_tokens + sequence.new_tokens, capacity_.page_size);
    for (int32_t page = first; page < end; ++page)
      KATYDID_CHECK(batch_->pages[sequence.window_pages + page] != kFreedPage);
  }
}

void HostBackend::run(const Attention& op) {
  check_op(op, kActivations);
  check_group_rows(op.qkv);
  KATYDID_CHECK(std::ranges::count(capacity_.attention_shapes, op.shape) > 0);
  if (capacity_.window_pages && op.window > 0) check_window_pages(op.window);
  with_wide_output(op, [this](const Attention& wide) { compute(wide); });
}

void HostBackend::run(const LatentAttention& op) {
  check_op(op, kActivations);
  check_group_rows(op.projected);
  KATYDID_CHECK(capacity_.latent_shape == op.shape);
  with_wide_output(op, [this](const LatentAttention& wide) { compute(wide); });
}

void HostBackend::run(const GatedDelta& op) {
  check_op(op, kActivations);
  check_group_rows(op.projected);
  KATYDID_CHECK(capacity_.delta_shape == op.shape);
  const std::vector<DeltaSequence> sequences = delta_sequences(op, group_batch(), capacity_.draft_tokens);
  compute(op, sequences);
  for (const DeltaSequence& sequence : sequences) sequence.save_inputs();
}

void HostBackend::run(const CopyRows& op) {
  check_op(op, kActivations);
  KATYDID_CHECK(batch_ != nullptr);
  const bool to_group = op.order == RowOrder::kToGroup;
  KATYDID_CHECK(grouped() || (!to_group && op.order != RowOrder::kFromGroup));
  const int64_t rows =
      op.order == RowOrder::kSame ? op.input.rows : std::ssize(to_group ? group_rows_ : token_rows_);
  const auto entry = [](const std::vector<int32_t>& list, int64_t row) -> int64_t {
    return list.empty() ? -1 : list[row];
  };
  const auto source_of = [&](int64_t row) {
    if (op.order == RowOrder::kGather) return entry(batch_->gathered_rows, row);
    if (op.order == RowOrder::kFromGroup) return entry(group_.rows, row);
    return to_group ? entry(group_.batch.gathered_rows, row) : row;
  };
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t from = source_of(row);
    const int64_t to = op.order == RowOrder::kScatter ? entry(batch_->scattered_rows, row) : row;
    if (to < 0) continue;
    KATYDID_CHECK(from < op.input.rows && to < op.out.rows);
    float* out = op.out.as<float>() + to * op.out.columns + op.first_column;
    if (from < 0) {
      std::fill_n(out, op.input.columns, 0.0F);
      continue;
    }
    const float* input = op.input.as<float>() + from * op.input.columns;
    if (op.columns == nullptr) {
      std::copy_n(input, op.input.columns, out);
    } else {
      for (int32_t column = 0; column < op.input.columns; ++column) out[column] = input[op.columns[column]];
    }
  }
}

void HostBackend::run(const AllReduce& op) {
  check_op(op, kActivations);
  KATYDID_CHECK(op.rows.columns <= capacity_.reduced_size);
  if (ranks_ != nullptr) ranks_->all_reduce(std::span(op.rows.as<float>(), op.rows.elements()));
}

void HostBackend::run(const AllGather& op) {
  const int32_t ranks = ranks_ != nullptr ? ranks_->size() : divide_up(op.out.columns, op.share);
  check_op(op, ranks_ != nullptr ? ranks_->rank() : 0, ranks);
  const int64_t rows = op.out.rows;
  // Shares travel at one size, and `out` has room for a whole one until it is written.
  const std::span own(op.out.as<float>(), rows * op.share);
  const std::span all(op.scratch.as<float>(), op.scratch.elements());
  for (int64_t row = 0; row < rows; ++row)
    std::copy_n(op.input.as<float>() + row * op.input.columns, op.input.columns, &own[row * op.share]);
  if (ranks_ != nullptr) {
    ranks_->all_gather(std::as_bytes(own), std::as_writable_bytes(all));
  } else {
    std::fill(std::ranges::copy(own, all.begin()).out, all.end(), 0.0F);
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const int64_t first = rank * op.share;
      std::copy_n(&all[(rank * rows + row) * op.share], std::min<int64_t>(op.share, op.out.columns - first),
                  op.out.as<float>() + row * op.out.columns + first);
    }
  }
}

void HostBackend::run(const GatherLogitRows& op) {
  check_token_rows(op.input);
  check_tensor(op.out, kActivations, std::ssize(batch_->sampling), op.input.columns);
  const int64_t width = op.out.columns;
  auto* out = op.out.as<float>();
  for (const SamplingRow& row : batch_->sampling) {
    const int32_t span = op.pooling == Pooling::kLast ? 1 : row.position;
    KATYDID_CHECK(span >= 1 && span <= row.token_row + 1);
    const float* first = op.input.as<float>() + (row.token_row + 1 - span) * width;
    std::copy_n(first, width, out);
    if (op.pooling == Pooling::kMean) {
      for (int64_t token = 1; token < span; ++token) {
        for (int64_t column = 0; column < width; ++column) out[column] += first[token * width + column];
      }
      for (int64_t column = 0; column < width; ++column) out[column] /= static_cast<float>(span);
    }
    out += width;
  }
}

void HostBackend::run(const Deliver& op) {
  KATYDID_CHECK(batch_ != nullptr);
  check_tensor(op.rows, DType::kFloat32, std::ssize(batch_->sampling), capacity_.delivered_size);
  for (int64_t row = 0; row < op.rows.rows; ++row) {
    const float* values = op.rows.as<float>() + row * op.rows.columns;
    result_.delivered.emplace_back(values, values + op.rows.columns);
  }
}

void HostBackend::run(const Sample& op) {
  KATYDID_CHECK(batch_ != nullptr);
  check_tensor(op.logits, DType::kFloat32, std::ssize(result_.chosen), op.logits.columns);
  KATYDID_CHECK(op.logits.columns > 0 && op.logits.columns <= capacity_.vocabulary);
  for (const SamplingRow& row : batch_->sampling) {
    KATYDID_CHECK(row.scored_token < op.logits.columns);
    KATYDID_CHECK(op.logits.columns == capacity_.vocabulary ||
                  (!row.changes_logits() && row.listed_count == 0));
  }
  if (batch_->masks > 0) {
    awaiting_masks_ = op;
  } else {
    sample(op);
  }
}

void HostBackend::score_listed_tokens(const Sample& op) {
  for (int64_t index = 0; index < op.logits.rows; ++index) {
    const SamplingRow& row = batch_->sampling[index];
    if (row.listed_count == 0) continue;
    const std::vector<int32_t>& tokens = listed_tokens_[row.slot];
    KATYDID_CHECK(row.listed_count <= std::ssize(tokens));
    const std::span logits(op.logits.as<float>() + index * op.logits.columns, op.logits.columns);
    const double largest = std::ranges::max(logits);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit - largest);
    result_.listed.resize(op.logits.rows);
    for (const int32_t token : std::span(tokens).first(row.listed_count)) {
      result_.listed[index].push_back(static_cast<float>(logits[token] - largest - std::log(total)));
    }
  }
}

void HostBackend::sample(const Sample& op) {
  score_listed_tokens(op);  // while the logits are still as given
  compute(op, result_);
  for (size_t index = 0; index < batch_->sampling.size(); ++index) {
    const SamplingRow& row = batch_->sampling[index];
    if (row.scored_token < 0 && !row.tentative) slots_[row.slot].remember(row, result_.chosen[index].token);
  }
}

}  // namespace katydid
