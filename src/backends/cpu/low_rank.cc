#include "backends/cpu/low_rank.h"

#include <algorithm>

namespace katydid {
namespace {

// A task takes a few rows, which in a prompt share their factors, and so much of those as stays in its cache.
constexpr int32_t kTaskRows = 16;
constexpr int32_t kTaskRanks = 4;
constexpr int32_t kTaskColumns = 512;

class LowRankProduct {
 public:
  LowRankProduct(const AddLowRank& op, std::span<const int32_t> slots, const Kernels& kernels)
      : op_(op), slots_(slots), kernels_(kernels), factors_(static_cast<const float*>(op.factors)) {}

  // Up to kTaskRanks elements of a row's A * input.
  void shrink(int32_t row, int32_t part, int32_t first) const {
    const int32_t count = std::min(kTaskRanks, rank_of(row, part) - first);
    if (count <= 0) return;
    kernels_.shrink_row(row_of(op_.input, row), op_.input.columns,
                        factors_ + op_.first_of_a(slots_[row], part) + first * op_.factor_columns(),
                        op_.factor_columns(), count, shrunk(row, part) + first);
  }

  // Up to kTaskColumns of a row's outputs.
  void finish(int32_t row, int32_t first) const {
    const int32_t count = std::min(kTaskColumns, op_.out.columns - first);
    expand(row, first, first + count);
    if (op_.gated) expand(row, op_.out.columns + first, op_.out.columns + first + count);
    if (!op_.activates()) return;
    const float* sums = row_of(op_.sums, row) + first;
    kernels_.activate_row(op_.activation, sums, op_.gated ? sums + op_.out.columns : nullptr, count,
                          row_of(op_.out, row) + first);
  }

 private:
  static float* row_of(const Tensor& tensor, int64_t row) {
    return tensor.as<float>() + row * tensor.columns;
  }

  int32_t rank_of(int32_t row, int32_t part) const {
    return slots_[row] >= 0 ? op_.ranks[slots_[row] * kMaxAdaptedParts + part] : 0;
  }

  float* shrunk(int64_t row, int32_t part) const {
    return static_cast<float*>(op_.scratch) + (row * op_.parts + part) * op_.max_rank;
  }

  void expand(int32_t row, int32_t begin, int32_t end) const {
    for (int32_t part = 0; part < op_.parts; ++part) {
      const int32_t first = std::max(begin, op_.part_start(part));
      const int32_t count = std::min(end, op_.part_ends[part]) - first;
      if (count <= 0 || rank_of(row, part) == 0) continue;
      kernels_.expand_row(shrunk(row, part), rank_of(row, part),
                          factors_ + op_.first_of_b(slots_[row]) + first, op_.factor_columns(), count,
                          row_of(op_.sums, row) + first);
    }
  }

  const AddLowRank& op_;
  std::span<const int32_t> slots_;
  const Kernels& kernels_;
  const float* factors_;
};

// Calls body(row, piece) for every row and each of so many pieces.
template <typename Body>
void for_each_piece(ThreadPool& pool, int32_t rows, int32_t pieces, const Body& body) {
  pool.run(int64_t{divide_up(rows, kTaskRows)} * pieces, [&](int64_t task, int32_t /*thread*/) {
    const auto first = static_cast<int32_t>(task / pieces * kTaskRows);
    for (int32_t row = first; row < std::min(rows, first + kTaskRows); ++row)
      body(row, static_cast<int32_t>(task % pieces));
  });
}

}  // namespace

size_t low_rank_scratch_bytes(const AddLowRank& op) {
  return sizeof(float) * op.input.rows * op.parts * op.max_rank;
}

void run_low_rank(const AddLowRank& op, std::span<const int32_t> slots, const Kernels& kernels,
                  ThreadPool& pool) {
  const LowRankProduct product(op, slots, kernels);
  const bool adapted = std::ranges::any_of(slots, [](int32_t slot) { return slot >= 0; });
  if (adapted) {
    for_each_piece(pool, op.input.rows, op.parts * divide_up(op.max_rank, kTaskRanks),
                   [&](int32_t row, int32_t piece) {
                     product.shrink(row, piece % op.parts, piece / op.parts * kTaskRanks);
                   });
  }
  if (!adapted && !op.activates()) return;
  for_each_piece(pool, op.input.rows, divide_up(op.out.columns, kTaskColumns),
                 [&](int32_t row, int32_t piece) { product.finish(row, piece * kTaskColumns); });
}

}  // namespace katydid
