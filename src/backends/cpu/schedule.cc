#include "backends/cpu/schedule.h"

#include <vector>

#include "backends/cpu/packing.h"
#include "base/error.h"

namespace katydid {
namespace {

// Enough that threads finish close together.
constexpr int32_t kTasksPerThread = 8;

// The size of the fewest near-equal pieces of `total` that are no larger than `limit`.
int32_t even_share(int32_t total, int32_t limit) { return divide_up(total, divide_up(total, limit)); }

void multiply_slab(const Linear& op, int32_t first_row, int32_t rows, const Kernels& kernels,
                   ThreadPool& pool, float* tiles) {
  const Panels& panels = static_cast<const CpuWeight*>(op.weight)->panels;
  const int32_t tile_rows = even_share(rows, kernels.max_tile_rows);
  const int32_t tile_count = divide_up(rows, tile_rows);
  for_each_row(pool, tile_count, int64_t{tile_rows} * panels.depth, [&](int32_t tile) {
    const int32_t row = tile * tile_rows;
    kernels.tile_input(op.input.as<float>() + int64_t{first_row + row} * op.input.columns,
                       std::min(tile_rows, rows - row), op.input.columns,
                       tiles + int64_t{row} * panels.depth);
  });

  const int32_t task_rows = even_share(tile_count, kMaxTaskRows / tile_rows) * tile_rows;
  const int32_t row_tasks = divide_up(rows, task_rows);
  const int32_t pairs = row_tasks * (panels.count / 2) / (kTasksPerThread * pool.threads());
  const int32_t task_panels = 2 * std::clamp(pairs, 1, kMaxTaskPanels / 2);
  const int32_t column_tasks = divide_up(panels.count, task_panels);
  pool.run(int64_t{row_tasks} * column_tasks, [&](int64_t task, int32_t /*thread*/) {
    const auto row = static_cast<int32_t>(task / column_tasks * task_rows);
    const auto panel = static_cast<int32_t>(task % column_tasks * task_panels);
    kernels.multiply({.op = &op,
                      .panels = panels,
                      .tiles = tiles + int64_t{row} * panels.depth,
                      .tile_rows = tile_rows,
                      .first_row = first_row + row,
                      .rows = std::min(task_rows, rows - row),
                      .first_panel = panel,
                      .panel_count = std::min(task_panels, panels.count - panel)});
  });
}

}  // namespace

void run_linear(const Linear& op, const Kernels& kernels, ThreadPool& pool, std::span<float> scratch) {
  const auto room = static_cast<int32_t>(scratch.size() / round_up(op.input.columns, kDepthStep));
  KATYDID_CHECK(room > 0);
  const int32_t slab_rows = even_share(op.input.rows, room);
  for (int32_t row = 0; row < op.input.rows; row += slab_rows) {
    multiply_slab(op, row, std::min(slab_rows, op.input.rows - row), kernels, pool, scratch.data());
  }
}

void run_attention(const Attention& op, const Batch& batch, std::span<const TokenRow> rows, int32_t page_size,
                   const Kernels& kernels, ThreadPool& pool) {
  for_each_row(pool, op.qkv.rows, op.qkv.columns, [&](int32_t row) {
    kernels.cache_token(op, row, rows[row].position, rows[row].pages, page_size);
  });

  // Queries that share a head share its loads too, so they are parted only to give every thread something to
  // do.
  const int32_t group = op.shape.query_heads / op.shape.key_value_heads;
  const int32_t most_queries =
      std::min(kMaxTaskQueries, divide_up(op.qkv.rows * op.shape.query_heads, pool.threads()));
  std::vector<AttentionTask> tasks;
  int32_t first_row = 0;
  for (const BatchSequence& sequence : batch.sequences) {
    const int32_t queries = sequence.new_tokens * group;
    for (int32_t head = 0; head < op.shape.key_value_heads; ++head) {
      for (int32_t query = 0; query < queries; query += most_queries) {
        tasks.push_back({.op = &op,
                         .pages = rows[first_row].pages,
                         .page_size = page_size,
                         .first_row = first_row,
                         .past_tokens = sequence.past_tokens,
                         .key_value_head = head,
                         .first_query = query,
                         .queries = std::min(most_queries, queries - query)});
      }
    }
    first_row += sequence.new_tokens;
  }
  // Longest first, so that no thread is left with a long one at the end.
  std::ranges::sort(tasks, std::greater(), [&](const AttentionTask& task) {
    return int64_t{task.queries} * (task.past_tokens + task.first_query / group + 1);
  });
  pool.run(std::ssize(tasks), [&](int64_t task, int32_t /*thread*/) { kernels.attend(tasks[task]); });
}

}  // namespace katydid
