#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>

#include "backends/cuda/code_pieces.h"
#include "backends/cuda/device.h"
#include "base/arithmetic.h"
#include "ops/weight.h"

namespace katydid {
class ThreadPool;
}

namespace katydid::cuda {

// Kernels walk the inputs of a matrix in slabs of this many bytes a row: 64 BF16 or 128 FP8 elements.
inline constexpr int32_t kSlabBytes = 128;

// FP8 scales are kept for runs of this many rows, so that stacked parts and tiles need not start on the
// checkpoint's 128-row blocks.
inline constexpr int32_t kScaleRows = 16;

// What a GEMM's arithmetic depends on: BF16, FP8 with scales for blocks, or codes of some type. A coded slab
// has as many inputs as a BF16 one, and is stored in pieces of whole rows (see code_pieces.h).
enum class WeightForm : uint8_t { kPlain, kBlockScaled, kInt8, kInt4, kFloat4 };

KATYDID_SHARED constexpr bool is_coded(WeightForm form) { return form >= WeightForm::kInt8; }

// Calls `use` with the form as a constant.
template <typename Use>
auto with_coded_form(WeightForm form, Use use) {
  if (form == WeightForm::kInt8) return use(std::integral_constant<WeightForm, WeightForm::kInt8>{});
  if (form == WeightForm::kInt4) return use(std::integral_constant<WeightForm, WeightForm::kInt4>{});
  return use(std::integral_constant<WeightForm, WeightForm::kFloat4>{});
}

KATYDID_SHARED constexpr int32_t most_row_bytes(WeightForm form) {
  if (!is_coded(form)) return kSlabBytes;
  if (form == WeightForm::kFloat4) return PieceFormat{CodeType::kFloat4, 4}.row_bytes();
  return PieceFormat{form == WeightForm::kInt8 ? CodeType::kInt8 : CodeType::kInt4, 2, true}.row_bytes();
}

// Equal matrices stored as [matrix][slab][row][row_bytes], the last slab padded with zeros. Any run of
// rows in a slab is then one piece of memory. Each expert has a matrix, or when gated two: gate, then up.
struct PackedMatrices {
  std::byte* data = nullptr;
  DType type = DType::kBFloat16;  // in which they are multiplied
  PieceFormat pieces;
  bool gated = false;
  // They are not packed after all, but a checkpoint's BF16 or FP8 [matrix][row][slab][kSlabBytes], with a
  // block scale for every kScaleBlock rows.
  bool row_major = false;
  int32_t matrices = 0;
  int32_t rows = 0;  // of one matrix, and so the outputs
  int32_t slabs = 0;
  int32_t equal_scale_rows = 0;     // FP8: aligned runs of this many rows share their block scales
  float* block_scales = nullptr;    // FP8: [matrix][rows / kScaleRows][slab]
  float* channel_scales = nullptr;  // codes, and some FP8: [matrix][row], applied on top

  KATYDID_SHARED int32_t slab_columns() const { return kSlabBytes / static_cast<int32_t>(size_of(type)); }

  KATYDID_SHARED bool coded() const { return pieces.type != CodeType::kNone; }
  KATYDID_SHARED WeightForm form() const {
    if (!coded()) return type == DType::kFloat8 ? WeightForm::kBlockScaled : WeightForm::kPlain;
    if (pieces.type == CodeType::kFloat4) return WeightForm::kFloat4;
    return pieces.type == CodeType::kInt8 ? WeightForm::kInt8 : WeightForm::kInt4;
  }
  KATYDID_SHARED int32_t row_bytes() const { return coded() ? pieces.row_bytes() : kSlabBytes; }
  KATYDID_SHARED int32_t stored_rows() const { return coded() ? round_up(rows, kPieceRows) : rows; }
  size_t element_bytes() const { return size_t{1} * matrices * slabs * stored_rows() * row_bytes(); }

  KATYDID_SHARED std::byte* slab_row(int32_t matrix, int32_t slab, int32_t row) const {
    const int32_t place = slab * (row_major ? 1 : stored_rows()) + row * (row_major ? slabs : 1);
    return data + (int64_t{matrix} * slabs * stored_rows() + place) * row_bytes();
  }

  KATYDID_SHARED float* scales_of_row(int32_t matrix, int32_t row) const {
    static_assert(kScaleBlock == 1 << 7 && kScaleRows == 1 << 4);
    const int32_t shift = row_major ? 7 : 4;
    return block_scales + (int64_t{matrix} * (((rows - 1) >> shift) + 1) + (row >> shift)) * slabs;
  }
};

struct PackedWeight final : Weight {
  Buffer memory{nullptr, nullptr};
  PackedMatrices matrices;

  static const PackedMatrices& of(const Weight& weight) {
    return static_cast<const PackedWeight&>(weight).matrices;
  }
};

class Uploader;

// Brings weights from the host into the packed form, a piece at a time through one buffer on the device. It
// only queues that work, so that the next weight is read while the last one travels.
class WeightPacker {
 public:
  explicit WeightPacker(const Device& device);
  ~WeightPacker();

  std::unique_ptr<PackedWeight> pack(const HostWeight& weight);
  // Writes the values of a weight that was packed from a source of the same form.
  void fill(const HostWeight& weight, PackedWeight& packed);

 private:
  void fill_elements(const HostWeight& weight, PackedWeight& packed);
  void fill_codes(const HostWeight& weight, const PackedMatrices& matrices);

  const Device& device_;
  Buffer staging_;
  std::unique_ptr<Uploader> uploader_;
  std::unique_ptr<ThreadPool> threads_;  // started by the first coded weight
};

}  // namespace katydid::cuda
