#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/rope.h"
#include "models/shard.h"
#include "ops/backend.h"

namespace katydid {

class Safetensors;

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
};

// Layers point to these from the start; Parameters::load fills them.

struct Matrix {
  std::vector<Source> sources;  // stacked by rows
  bool gated = false;
  std::unique_ptr<Weight> packed;

  int32_t outputs() const;
};

// FP32 values in a backend's memory.
struct Floats {
  Buffer memory{nullptr, nullptr};
};

inline const float* address_of(const Floats* optional) {
  return optional != nullptr ? static_cast<const float*>(optional->memory.get()) : nullptr;
}

struct Vector : Floats {
  std::vector<Source> sources;  // end to end
  float dummy_mean = 0;
};

struct RotaryTable : Floats {
  Rope rope;
};

// Tensors named "<prefix><index>.", as many as a setting says.
struct LayerStack {
  std::string prefix;
  Extent count;
  bool shortened_on_purpose = false;  // so the checkpoint may hold more
};

// Everything that a model reads from a checkpoint or works out at load. A Loader makes the entries.
struct Parameters {
  std::string config_source;
  std::string optional_prefix;  // some checkpoints leave it off their names
  std::vector<std::string> ignored_endings;
  std::vector<LayerStack> stacks;
  // Deques, because their elements never move.
  std::deque<Matrix> matrices;
  std::deque<Vector> vectors;
  std::deque<RotaryTable> rotary_tables;

  size_t bytes(int32_t context) const;
  // With no tensors, the weights are dummies that keep activations near 1.
  void load(Safetensors* tensors, Backend& backend, int32_t context);
};

}  // namespace katydid
