#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/quantization.h"
#include "models/rope.h"
#include "models/shard.h"
#include "ops/backend.h"
#include "ops/host/codes.h"

namespace katydid {

class Safetensors;
struct Matches;

// Where an expert's matrix lies in a tensor that holds them all: [experts, parts * rows, columns].
struct FusedPlace {
  std::string name;
  int32_t expert = 0;
  int32_t experts = 1;
  int32_t part = 0;
  int32_t parts = 1;
  // The parts take turns by rows. The tensor is then transposed, or else MXFP4 in <name>_blocks and
  // <name>_scales.
  bool interleaved = false;
};

// Where a source's rows lie in a tensor that has others too: in `count` equal runs, each of which starts
// `first` rows into a `period`.
struct RowRuns {
  int32_t count = 1;
  int32_t first = 0;
  int32_t period = 0;  // 0 if there are no others
};

// A tensor that the config calls for, and the part of it that this rank keeps.
struct Source {
  std::string name;
  std::string tied_name;  // another name for the same values, under which they may be stored too, or instead
  Extent rows;            // of one section
  std::optional<Extent> columns;  // a vector has none
  int32_t sections = 1;           // equal blocks of rows, each divided among ranks by itself
  bool transposed = false;        // stored as [columns, rows]
  Range kept_rows;                // of each section
  Range kept_columns{0, 1};
  std::string module;        // set for a linear module's weight, the one kind that may be stored quantised
  FusedPlace fused;          // where else it may be stored
  RowRuns runs;              // only with one section
  bool convolution = false;  // stored as [rows, 1, columns]
  Shard shard = Shard::kReplicated;
  int32_t ranks = 1;  // that divide it

  int32_t stored_rows() const { return runs.period > 0 ? runs.count * runs.period : rows.size * sections; }
  // Those of the stored rows that this rank keeps, in order.
  std::vector<Range> kept_runs() const;
};

// The same rows of every head of a weight. Each head becomes an expert.
struct HeadRows {
  Range rows;
  bool transposed = false;
};

// How a matrix was given to the backend.
enum class PackedFormat : uint8_t { kWide, kFloat8, kFloat8ByRow, kFloat4 };

// Layers point to these from the start; Parameters::load fills them.

struct Matrix {
  std::vector<Source> sources;  // stacked by rows, one expert after another
  bool gated = false;
  int32_t experts = 1;
  bool feeds_residual = false;
  // Its scales, if the config or --quantization makes it FP8. Stored tensors overrule the config.
  std::optional<ScaleLayout> float8;
  bool float4 = false;                   // likewise
  CodeForm codes;                        // likewise
  const Matrix* same_type_as = nullptr;  // an earlier one, which is FP8 if and only if this is
  bool never_float8 = false;             // so sources that are quantised are widened at load
  std::optional<HeadRows> head_rows;     // all that is kept of its one source
  // Of routed experts: how many the router has, the first that this rank holds, and the others' sources.
  int32_t routed_experts = 0;
  int32_t first_expert = 0;
  std::vector<Source> elsewhere;
  // Its columns are sorted by their groups (act-order), and `column_order` has the input's column for each.
  bool reordered = false;
  Buffer column_order{nullptr, nullptr};
  bool predicts = false;  // it belongs to the prediction layer
  // Where it has room for adapters: the op that follows its Linear, and that applies any gate in its place.
  const AddLowRank* low_rank = nullptr;
  std::unique_ptr<Weight> packed;
  PackedFormat packed_format = PackedFormat::kWide;
  CodeLayout packed_codes;

  int32_t rows() const;  // of one expert
  int32_t columns() const;
  int32_t outputs() const { return gated ? rows() / 2 : rows(); }
  bool packed_gated() const { return gated && low_rank == nullptr; }
  // Whether it has a row for each token, as an embedding or a head does.
  bool spans_vocabulary() const { return sources.front().shard == Shard::kVocabulary; }
};

// FP32 values in a backend's memory.
struct Floats {
  Buffer memory{nullptr, nullptr};
};

inline const float* address_of(const Floats* optional) {
  return optional != nullptr ? static_cast<const float*>(optional->memory.get()) : nullptr;
}

// How a checkpoint holds the values that an op takes.
enum class Coding : uint8_t {
  kPlain,
  kLessOne,
  kLogarithm,
  kInterleaved,  // the two halves of each row take turns
};

struct Vector : Floats {
  std::vector<Source> sources;  // end to end, row by row
  float dummy_mean = 0;
  float dummy_spread = 1;
  Coding coding = Coding::kPlain;
};

struct RotaryTable : Floats {
  Rope rope;
};

// What the keys and values in an FP8 cache are multiplied by.
struct CacheScales {
  float key = 1;
  float value = 1;
};

struct Float8Cache {
  std::string prefix;  // of the names in its attention module
  CacheScales scales;
};

// Tensors named "<prefix><index>.", as many as a setting says.
struct LayerStack {
  std::string prefix;
  Extent count;
  bool shortened_on_purpose = false;  // so the checkpoint may hold more
  int32_t unused = 0;                 // how many more it may hold in any case
};

// Everything that a model reads from a checkpoint or works out at load. A Loader makes the entries.
struct Parameters {
  std::string config_source;
  Quantization quantization;
  bool with_prediction = false;
  bool quiet = false;                      // leaves it to another rank to log what all would
  std::vector<std::string> body_prefixes;  // a checkpoint may have any of them, or none, in place of another
  std::vector<std::string> ignored_prefixes;
  std::vector<std::string> ignored_endings;
  std::vector<std::pair<std::string, std::string>> other_names;  // parts of names, and what may replace each
  std::vector<LayerStack> stacks;
  // Deques, because their elements never move.
  std::deque<Matrix> matrices;
  std::deque<Vector> vectors;
  std::deque<RotaryTable> rotary_tables;
  std::deque<Float8Cache> float8_caches;

  // The weights that each token is multiplied by, on average, in the matrices that count. The embedding is
  // only looked up, and the head sees few of a step's tokens.
  int64_t active_weights(int32_t experts_per_token, bool (*counts)(const Matrix&) = nullptr) const;
  bool awaits_float8() const;  // whether a matrix that is not yet packed will be FP8
  size_t bytes(int32_t context) const;
  // With no tensors, the weights are dummies that keep activations near 1.
  void load(Safetensors* tensors, Backend& backend, int32_t context);
  // All of `load` but the rotary tables. A second time, it writes where the first did.
  void fill(const std::optional<Matches>& found, Backend& backend);
  // Throws unless every matrix would take the form that it has now.
  void check_same_formats(const Matches& matches) const;
};

// Whether the backend multiplies FP8 weights by FP8 activations.
bool takes_float8_input(Backend& backend);

}  // namespace katydid
