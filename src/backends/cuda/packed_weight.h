#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/device.h"
#include "base/arithmetic.h"
#include "ops/weight.h"

namespace katydid::cuda {

// Kernels walk the inputs of a matrix in slabs of this many bytes a row: 64 BF16 or 128 FP8 elements.
inline constexpr int32_t kSlabBytes = 128;

// FP8 scales are kept for runs of this many rows, so that stacked parts and tiles need not start on the
// checkpoint's 128-row blocks.
inline constexpr int32_t kScaleRows = 16;

// An MXFP4 slab has as many inputs as a BF16 one, and is stored in pieces of whole rows (see float4.cuh).
inline constexpr int32_t kFloat4RowBytes = 34;
inline constexpr int32_t kFloat4Rows = 16;

// What a GEMM's arithmetic depends on: BF16, FP8 with scales for blocks, or MXFP4.
enum class WeightForm : uint8_t { kPlain, kBlockScaled, kMicroscaled };

KATYDID_SHARED constexpr int32_t slab_row_bytes(WeightForm form) {
  return form == WeightForm::kMicroscaled ? kFloat4RowBytes : kSlabBytes;
}

// Equal matrices stored as [matrix][slab][row][slab_row_bytes], the last slab padded with zeros. Any run of
// rows in a slab is then one piece of memory. Each expert has a matrix, or when gated two: gate, then up.
struct PackedMatrices {
  std::byte* data = nullptr;
  DType type = DType::kBFloat16;  // in which they are multiplied
  bool float4 = false;
  bool gated = false;
  int32_t matrices = 0;
  int32_t rows = 0;  // of one matrix, and so the outputs
  int32_t slabs = 0;
  int32_t equal_scale_rows = 0;     // FP8: aligned runs of this many rows share their block scales
  float* block_scales = nullptr;    // FP8: [matrix][rows / kScaleRows][slab]
  float* channel_scales = nullptr;  // MXFP4, and some FP8: [matrix][row], applied on top

  KATYDID_SHARED int32_t slab_columns() const { return kSlabBytes / static_cast<int32_t>(size_of(type)); }

  KATYDID_SHARED WeightForm form() const {
    if (float4) return WeightForm::kMicroscaled;
    return type == DType::kFloat8 ? WeightForm::kBlockScaled : WeightForm::kPlain;
  }
  KATYDID_SHARED int32_t stored_rows() const { return float4 ? round_up(rows, kFloat4Rows) : rows; }
  size_t element_bytes() const {
    return size_t{1} * matrices * slabs * stored_rows() * slab_row_bytes(form());
  }

  KATYDID_SHARED std::byte* slab_row(int32_t matrix, int32_t slab, int32_t row) const {
    return data + ((int64_t{matrix} * slabs + slab) * stored_rows() + row) * slab_row_bytes(form());
  }

  KATYDID_SHARED float* scales_of_row(int32_t matrix, int32_t row) const {
    return block_scales + (int64_t{matrix} * divide_up(rows, kScaleRows) + row / kScaleRows) * slabs;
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
  const Device& device_;
  Buffer staging_;
  std::unique_ptr<Uploader> uploader_;
};

}  // namespace katydid::cuda
