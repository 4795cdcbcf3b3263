#include "backends/cpu/schedule.h"

#include <vector>

#include "backends/cpu/packing.h"
#include "base/error.h"

namespace katydid {
namespace {

// Enough that threads finish close together.
constexpr int32_t kTasksPerThread = 8;
constexpr int64_t kStreamedTaskBytes = 512 << 10;

// The size of the fewest near-equal pieces of `total` that are no larger than `limit`.
int32_t even_share(int32_t total, int32_t limit) { return divide_up(total, divide_up(total, limit)); }

const ProductKernels& products_for(const Kernels& kernels, PanelType type) {
  if (type == PanelType::kCoded) return kernels.codes;
  return type == PanelType::kBFloat16Pairs ? kernels.pairs : kernels.floats;
}

// Even, and for a lone row a multiple of four where that leaves every thread a task.
int32_t panels_for_each_task(std::span<const LinearTask> strips, int32_t threads) {
  const int32_t count = strips.front().panels.count;
  const int64_t all_panels = std::ssize(strips) * count;
  if (std::ranges::any_of(strips, [](const LinearTask& strip) { return strip.tile_rows > 1; }))
    return static_cast<int32_t>(
        2 * std::clamp<int64_t>(all_panels / 2 / kTasksPerThread / threads, 1, kMaxTaskPanels / 2));
  // Every task starts with nothing fetched, so these are long, and the same number for each thread.
  const int64_t panel_bytes = strips.front().panels.stride * int64_t{sizeof(uint16_t)};
  const int64_t longest = std::clamp<int64_t>(kStreamedTaskBytes / panel_bytes, 4, kMaxLoneRowPanels);
  const int64_t share = divide_up(all_panels, round_up(divide_up(all_panels, longest), int64_t{threads}));
  return static_cast<int32_t>(round_up(share, int64_t{share > 2 ? 4 : 2}));
}

// Orders `count` tasks as if each thread took them in turn from a run of its own. Neighbours that ran at once
// would take each other's output lines, by way of the processor's prefetcher.
int32_t dealt(int32_t index, int32_t count, int32_t threads) {
  const int32_t run = index % threads;
  return run * (count / threads) + std::min(run, count % threads) + index / threads;
}

// Takes strips, which are tasks that as yet span no panels, and whose tiles all fit in the scratch at once.
void multiply_slab(const Multiplier& multiplier, std::span<const LinearTask> strips, const int32_t* sources) {
  const Tensor& input = strips.front().op->input;
  const Panels& panels = strips.front().panels;
  const auto strip_count = static_cast<int32_t>(strips.size());
  const ProductKernels& kernels = products_for(multiplier.kernels, panels.type);
  int32_t most_tiles = 0;
  int32_t all_rows = 0;
  for (const LinearTask& strip : strips) {
    most_tiles = std::max(most_tiles, divide_up(strip.rows, strip.tile_rows));
    all_rows += strip.rows;
  }
  const int32_t tile_count = strip_count * most_tiles;
  for_each_row(multiplier.pool, tile_count, divide_up(int64_t{all_rows} * panels.depth, tile_count),
               [&](int32_t tile) {
                 const LinearTask& strip = strips[tile / most_tiles];
                 const int64_t first = int64_t{tile % most_tiles} * strip.tile_rows;
                 const int32_t rows = std::min(strip.tile_rows, static_cast<int32_t>(strip.rows - first));
                 float* out = strip.tiles + first * strip.row_floats;
                 for (int32_t index = 0; index < rows; ++index) {
                   const int64_t row = strip.first_row + first + index;
                   const float* values =
                       input.as<float>() + (sources != nullptr ? sources[row] : row) * input.columns;
                   kernels.tile_row(panels, values, input.columns, index, rows, out);
                 }
               });

  const int32_t task_panels = panels_for_each_task(strips, multiplier.pool.threads());
  const int32_t column_tasks = divide_up(panels.count, task_panels);
  multiplier.pool.run(int64_t{strip_count} * column_tasks, [&](int64_t index, int32_t /*thread*/) {
    LinearTask task = strips[index / column_tasks];
    task.first_panel =
        dealt(static_cast<int32_t>(index % column_tasks), column_tasks, multiplier.pool.threads()) *
        task_panels;
    task.panel_count = std::min(task_panels, panels.count - task.first_panel);
    kernels.multiply(task);
  });
}

}  // namespace

void run_linear(const Multiplier& multiplier, const Linear& op, std::span<const RowGroup> groups,
                const int32_t* sources) {
  const Panels& panels = static_cast<const CpuWeight*>(op.weight)->panels;
  const ProductKernels& kernels = products_for(multiplier.kernels, panels.type);
  const int32_t row_floats = panels.depth / int32_t{sizeof(float)} * kernels.input_bytes;
  const auto room = static_cast<int32_t>(multiplier.tiles.size() / row_floats);
  KATYDID_CHECK(room > 0);
  std::vector<LinearTask> strips;
  int64_t used_rows = 0;
  for (const RowGroup& group : groups) {
    if (group.rows == 0) continue;
    const int32_t tile_rows = even_share(group.rows, std::min(room, kernels.max_tile_rows));
    const int32_t strip_rows =
        even_share(divide_up(group.rows, tile_rows), std::min(room, kMaxTaskRows) / tile_rows) * tile_rows;
    for (int32_t row = 0; row < group.rows; row += strip_rows) {
      const int32_t rows = std::min(strip_rows, group.rows - row);
      if (used_rows + rows > room) {
        multiply_slab(multiplier, strips, sources);
        strips.clear();
        used_rows = 0;
      }
      strips.push_back({.op = &op,
                        .panels = panels,
                        .expert = group.expert,
                        .tiles = multiplier.tiles.data() + used_rows * row_floats,
                        .row_floats = row_floats,
                        .tile_rows = tile_rows,
                        .first_row = group.first_row + row,
                        .rows = rows});
      used_rows += rows;
    }
  }
  if (!strips.empty()) multiply_slab(multiplier, strips, sources);
}

void run_attention(const Attention& op, const Batch& batch, std::span<const TokenRow> rows, int32_t page_size,
                   const Kernels& kernels, ThreadPool& pool) {
  // Each element of a key goes to a place of its own, which is seldom in the processor's caches.
  for_each_row(pool, op.qkv.rows, int64_t{8} * op.qkv.columns, [&](int32_t row) {
    kernels.cache_token(op, row, rows[row].position, rows[row].pages_of(op), page_size);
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
                         .pages = rows[first_row].pages_of(op),
                         .page_size = page_size,
                         .first_row = first_row,
                         .past_tokens = sequence.past_tokens,
                         .new_tokens = sequence.new_tokens,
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

void run_delta(const GatedDelta& op, std::span<const DeltaSequence> sequences, const Kernels& kernels,
               ThreadPool& pool) {
  std::vector<const DeltaSequence*> longest_first;
  for (const DeltaSequence& sequence : sequences) longest_first.push_back(&sequence);
  std::ranges::sort(longest_first, std::greater(), &DeltaSequence::count);
  const int32_t heads = op.shape.value_heads;
  pool.run(std::ssize(sequences) * heads, [&](int64_t index, int32_t /*thread*/) {
    const DeltaSequence& sequence = *longest_first[index / heads];
    const auto head = static_cast<int32_t>(index % heads);
    kernels.run_delta({.op = &op,
                       .head = head,
                       .matrix = sequence.start_matrix(head),
                       .tokens = sequence.tokens(),
                       .count = sequence.count(),
                       .kept = sequence.kept(),
                       .settled = sequence.settled(),
                       .first_row = sequence.first_row()});
  });
}

}  // namespace katydid
