#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/instruction_set.h"
#include "base/dtype.h"
#include "ops/host/delta_sequence.h"
#include "ops/latent_ops.h"
#include "ops/ops.h"

// The line between code that divides work among threads, compiled once, and code that does arithmetic,
// compiled for each instruction set from kernels/.

namespace katydid {

// A weight is a run of panels, each [depth, 2 * lanes] in 16 bits: for every input channel, the weights of
// two vectors' worth of outputs. In BF16 the two vectors are interleaved, so that a shift widens one and a
// mask the other; in FP16 they lie side by side. A gated panel has a vector of gates and the matching vector
// of ups. Depth is padded with zeros to a multiple of kDepthStep, and the panels to an even number.
//
// In FP8 each 16 bits hold two neighbouring input channels of one output, the first in the low byte, and the
// vectors lie side by side. Every output has a scale for each run of kScaleBlock channels. In MXFP4 they
// hold four channels likewise, and a scale is a byte: the exponent of a float.
inline constexpr int32_t kDepthStep = 8;

// FP8 is widened by moving its bits into an FP16, which is then this many times too small.
inline constexpr float kFloat8Shortfall = 256;
// Likewise, MXFP4 by this power of two.
inline constexpr int32_t kFloat4ShortfallBits = 14;

// Where the processor multiplies BF16 itself, a word holds two neighbouring input channels of one output, the
// vectors lie side by side, and depth is padded to a multiple of this.
inline constexpr int32_t kPairedDepthStep = 32;

enum class PanelType : uint8_t { kBFloat16, kBFloat16Pairs, kFloat16, kFloat8, kFloat4, kCoded };

// A coded panel is a run of groups, each a header and then steps, with depth padded to whole blocks. The
// header has the scales, laid out as a channel of their type is, and then any zero points, interleaved in 16
// bits. A step has a word for each lane, in which the codes of the two vectors take turns: four channels of 4
// bits, or two of 8.
struct CodedPanels {
  CodeType type = CodeType::kNone;
  DType scale_type = DType::kBFloat16;
  bool zero_points = false;
  int32_t group_blocks = 0;
  int32_t header_bytes = 0;
};

struct Panels {
  const uint16_t* data = nullptr;
  PanelType type = PanelType::kBFloat16;
  int32_t depth = 0;
  int32_t count = 0;                  // of one expert; the next expert's follow
  int64_t stride = 0;                 // from one panel to the next
  const std::byte* scales = nullptr;  // [panels, blocks, 2 * lanes], each making up for the shortfall
  int64_t scale_stride = 0;           // in bytes, from one panel to the next
  CodedPanels coded;
};

inline constexpr int32_t kMaxTaskRows = 96;
inline constexpr int32_t kMaxTaskPanels = 8;
// One row has the room for sums to itself, and reads memory faster in long runs.
inline constexpr int32_t kMaxLoneRowPanels = 64;
// AMX loads a short last tile as if it were whole, and so reads this far beyond it at most.
inline constexpr int32_t kTileOverreadBytes = 2048;

// A rectangle of a Linear's output.
struct LinearTask {
  const Linear* op = nullptr;
  Panels panels;
  int32_t expert = 0;
  float* tiles = nullptr;  // the task's input rows, from tile_row
  int32_t row_floats = 0;  // the room that each has there
  int32_t tile_rows = 0;   // of every tile but perhaps the last
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_panel = 0;
  int32_t panel_count = 0;  // even
};

inline constexpr int32_t kMaxTaskQueries = 48;

// Some of the queries of one sequence that share a key-value head. They are numbered by token and then by
// head.
struct AttentionTask {
  const Attention* op = nullptr;
  const int32_t* pages = nullptr;
  int32_t page_size = 0;
  int32_t first_row = 0;  // of the sequence in the batch
  int32_t past_tokens = 0;
  int32_t new_tokens = 0;
  int32_t key_value_head = 0;
  int32_t first_query = 0;
  int32_t queries = 0;
};

struct LatentToken {
  const LatentAttention* op = nullptr;
  int32_t row = 0;
  int32_t position = 0;
  const int32_t* pages = nullptr;
  int32_t page_size = 0;
};

// Up to a panel's width of the heads of one token. Strides lead from one head to the next.
struct LatentTask {
  LatentToken token;
  const int32_t* selection = nullptr;  // null if the token sees all before it
  int32_t heads = 0;
  float* latents = nullptr;  // key_up_h * n_h, until the merge puts the sum of p_hj * c_j there
  int64_t latent_stride = 0;
  const float* rotary = nullptr;  // q_h, not yet rotated
  int64_t rotary_stride = 0;
};

// A task's keys go through in segments. Each leaves a partial result, [rank + kLatentPartialExtra, 2 *
// lanes]: the weighted sums, the largest scores, and the sums of the weights.
inline constexpr int32_t kMaxLatentSegments = 8;
inline constexpr int32_t kLatentPartialExtra = 2;

inline constexpr int32_t kMaxDeltaSize = 128;
inline constexpr int32_t kMaxDeltaTaps = 4;

// One value head of a DeltaSequence, which says what the rest mean.
struct DeltaTask {
  const GatedDelta* op = nullptr;
  int32_t head = 0;
  float* matrix = nullptr;
  const DeltaToken* tokens = nullptr;
  int32_t count = 0;
  int32_t kept = 0;
  int32_t settled = 0;
  int32_t first_row = 0;
};

// For one kind of panel. A tile holds some input rows, in a form that only these two functions know.
struct ProductKernels {
  int32_t max_tile_rows = 0;            // divides kMaxTaskRows
  int32_t input_bytes = sizeof(float);  // the room in a tile for each channel of a row
  // Fills one of the `rows` of a tile.
  void (*tile_row)(const Panels& panels, const float* input, int32_t columns, int32_t row, int32_t rows,
                   float* tile) = nullptr;
  void (*multiply)(const LinearTask& task) = nullptr;
};

struct Kernels {
  int32_t lanes;  // floats in a vector

  // To FP16 or BF16. `count` is a multiple of 16.
  void (*narrow)(const float* values, int32_t count, DType type, uint16_t* out);

  ProductKernels floats;
  ProductKernels codes;
  ProductKernels pairs;  // empty where BF16 is widened, like the other floats

  void (*add_norm)(const AddNorm& op, int32_t row);
  // sums += factor * values
  void (*add_scaled)(const float* values, int32_t count, float factor, float* sums);

  // For one row of AddLowRank. The factors of successive ranks lie `stride` apart, and `ups` is optional.
  void (*shrink_row)(const float* input, int32_t columns, const float* factors, int64_t stride, int32_t rank,
                     float* shrunk);
  void (*expand_row)(const float* shrunk, int32_t rank, const float* factors, int64_t stride, int32_t columns,
                     float* sums);
  void (*activate_row)(Activation activation, const float* sums, const float* ups, int32_t columns,
                       float* out);

  // Steps 1 to 3 of Attention for one row, and the rest for some queries.
  void (*cache_token)(const Attention& op, int32_t row, int32_t position, const int32_t* pages,
                      int32_t page_size);
  void (*attend)(const AttentionTask& task);

  // What LatentAttention stores for a token. `projection` is (k, w).
  void (*cache_latent)(const LatentToken& token);
  void (*cache_index_key)(const LatentToken& token, const float* projection);
  // Turns the indexer's u_g, which it overwrites, and w into panels of [index_size + 1, 2 * lanes]: lanes
  // hold heads, and the last row their weights.
  void (*make_index_panels)(const LatentToken& token, float* heads, const float* weights, float* panels);
  // Writes scores[position] for the positions from `begin` up to `end`.
  void (*score_index_keys)(const LatentToken& token, const float* panels, int32_t begin, int32_t end,
                           float* scores);
  void (*attend_latent)(const LatentTask& task, int32_t begin, int32_t end, float* partial);
  void (*merge_latent)(const LatentTask& task, const float* partials, int32_t count);

  void (*run_delta)(const DeltaTask& task);

  // NaN if any value is.
  float (*largest)(const float* values, int32_t count);
  // Lists the indices of the values that reach `floor`, in order, and returns their number.
  int32_t (*select_at_least)(const float* values, int32_t count, float floor, int32_t* indices);
  // Writes each exp((value - largest) / temperature), and returns their sum.
  double (*exponentiate)(const float* values, int32_t count, float largest, float temperature, float* out);

  // Where `pairs` rounds its inputs, slower kernels that do not.
  ProductKernels exact_pairs;
};

// Throws where this build or this processor lacks the instructions.
Kernels kernels_for(InstructionSet instructions);

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_vnni {
extern const Kernels kKernels;
}
// These add to those of avx512_vnni.
namespace avx512_bf16 {
extern const ProductKernels kPairs;
extern const ProductKernels kExactPairs;
extern const ProductKernels kAmxPairs;
extern const ProductKernels kAmxCodes;
}  // namespace avx512_bf16
namespace neon {
extern const Kernels kKernels;
}
namespace neon_dot {
extern const Kernels kKernels;
}

}  // namespace katydid
