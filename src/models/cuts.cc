#include "models/cuts.h"

#include <algorithm>
#include <span>

#include "base/tensor.h"
#include "models/stored_codes.h"

namespace katydid {
namespace {

[[noreturn]] void refuse_cut(const Extent& extent, int32_t ranks, const std::string& reason) {
  refuse_layout("{} cannot be divided among {} ranks, as {}", extent.origin, ranks, reason);
}

void check_blocks(const Extent& extent, int32_t ranks, Range part) {
  if (fits_blocks(part, kScaleBlock)) return;
  refuse_cut(extent, ranks,
             formatted("a cut would fall inside a block of {} that shares an FP8 scale", kScaleBlock));
}

void check_input_cut(const Matrix& matrix, const Source& source, bool stored_blocks, bool stored_codes) {
  const Extent& inputs = *source.columns;
  const int32_t size = source.kept_columns.size;
  const auto require_multiple = [&](bool holds, int32_t multiple, std::string_view format) {
    if (holds) return;
    refuse_cut(inputs, source.ranks,
               formatted("{} weights need a multiple of {} on each, and not {}", format, multiple, size));
  };
  for (int32_t rank = 0; stored_blocks && rank < source.ranks; ++rank)
    check_blocks(inputs, source.ranks, {rank * size, size});
  if (matrix.float4) require_multiple(size % kFloat4Block == 0, kFloat4Block, "MXFP4");
  if (stored_codes)
    require_multiple(can_cut_codes(matrix.codes, size), block_of(matrix.codes.type), "quantised");
}

void check_output_cut(const Matrix& matrix, Source source, bool stored_blocks) {
  for (int32_t rank = 0; rank < source.ranks; ++rank) {
    source.kept_rows = share_of(source.rows, source.shard, {rank, source.ranks});
    const std::vector<Range> runs = source.kept_runs();
    for (const Range rows : runs) {
      if (stored_blocks) check_blocks(source.rows, source.ranks, rows);
      if (rows.size % kFloat8StackingRows == 0 || matrix.sources.size() * runs.size() == 1) continue;
      refuse_cut(
          source.rows, source.ranks,
          formatted("FP8 weights need a multiple of {} on each, and not {}", kFloat8StackingRows, rows.size));
    }
  }
}

}  // namespace

bool cuts_scattered_groups(const Matrix& matrix, const Quantization& quantization) {
  const Source& source = matrix.sources.front();
  if (source.ranks == 1 || !cuts_inputs(source.shard) || matrix.experts > 1) return false;
  const Scheme* scheme = quantization.scheme_of(source.module);
  return scheme != nullptr && scheme->codes && scheme->codes->reordered;
}

bool is_widened_for_cut(const Matrix& matrix, const Parameters& parameters) {
  if (!cuts_scattered_groups(matrix, parameters.quantization)) return false;
  const Source& second = matrix.sources.front();
  if (second.shard != Shard::kInput || parameters.matrices.empty()) return true;
  const Matrix& first = parameters.matrices.back();
  // Rows that share FP8 scales cannot be parted.
  return first.float8 || first.never_float8 || std::ranges::any_of(first.sources, [&](const Source& source) {
           return source.shard != Shard::kOutput || source.rows.size != second.columns->size ||
                  source.runs.period > 0;
         });
}

void check_cuts(const Matrix& matrix, const Quantization& quantization) {
  if (matrix.never_float8) return;
  const bool stored_blocks = matrix.float8 == ScaleLayout::kBlock && !quantization.at_load;
  const bool stored_codes = matrix.codes.present() && quantization.bits_at_load == 0;
  for (const Source& source : std::span(matrix.sources).first(matrix.sources.size() / matrix.experts)) {
    if (source.ranks == 1) continue;
    if (cuts_inputs(source.shard)) {
      check_input_cut(matrix, source, stored_blocks, stored_codes);
    } else if (matrix.float8) {
      check_output_cut(matrix, source, stored_blocks);
    }
  }
}

void check_summed_width(int32_t hidden) {
  if (hidden % 8 != 0)
    refuse_layout("several ranks need a hidden size that is a multiple of 8, and not {}", hidden);
}

}  // namespace katydid
