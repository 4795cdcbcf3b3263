#pragma once

#include <cstdint>
#include <vector>

#include "tests/backends/rig.h"

// A latent attention layer with random weights, and random steps for it.

namespace katydid::testing {

// What the index cache holds for past tokens.
enum class IndexKeys : uint8_t {
  kRandom,
  kZero,
  kEqual,
  kFewValues,  // one key times a few powers of two
  kClustered,  // one key times some dozens of factors within 2^-10 of each other
  kRamp,       // one key times a factor that rises slowly with the position
  kSomeNan,
  kMostlyNan,
};

struct LatentCase {
  LatentShape shape;
  int32_t key_size = 128;
  int32_t value_size = 128;
  int32_t query_rank = 256;  // 0 is no query_up
  int32_t hidden = 384;
  int32_t page_size = 64;
  bool float8_weights = false;
  bool float8_output = false;
  RotaryPairs pairs = RotaryPairs::kNeighbours;
  RotaryPairs index_pairs = RotaryPairs::kHalves;
  bool given_selection = false;  // in place of an indexer
  IndexKeys keys = IndexKeys::kRandom;
  int32_t shared_pages = 0;  // all sequences begin with the same pages, this many
  bool replayed = false;     // warm_up comes first
  bool followed = false;     // by a layer that is the same but for having no indexer
  // Among thousands of random keys, one that is lost or counted twice hides in BF16's rounding. In a census
  // all weigh the same, a past latent has a single channel, and value_up only copies channels, so that each
  // output counts a handful of keys.
  bool census = false;

  bool has_indexer() const { return shape.top_k > 0 && !given_selection; }
};

struct Lengths {
  int32_t past_tokens = 0;
  int32_t new_tokens = 1;
};
using LatentStep = std::vector<Lengths>;

// The type of a 16-bit latent cache.
inline DType latent_cache_type(const Backend& backend) {
  return backend.is_gpu() ? DType::kBFloat16 : DType::kFloat16;
}

// Room for each of the steps.
Capacity latent_capacity(const LatentCase& test, const std::vector<LatentStep>& steps);

// An op with its weights, gains and table in the rig, the same numbers in every rig, and nothing of a step.
LatentAttention make_latent_layer(Rig& rig, const LatentCase& test, int32_t context);

// Rows for `projected` and for the indexer's input.
Matrix random_projected(const LatentCase& test, int32_t rows, uint64_t seed);
Matrix random_index_input(const LatentCase& test, int32_t rows, uint64_t seed);

// What an op changes besides its output, in host memory. Unused places are poisoned.
struct LatentState {
  std::vector<uint8_t> cache;
  std::vector<uint8_t> index_cache;
  std::vector<int32_t> selection;

  bool operator==(const LatentState&) const = default;
};

// A step whose past tokens were written straight into the caches, which keeps long contexts cheap.
struct LatentScene {
  struct Token {
    int32_t sequence;
    int32_t position;
  };

  LatentScene(const LatentCase& test, const LatentStep& step, DType cache_type, int32_t pages, uint64_t seed);

  // Some more than the step needs.
  static int32_t pages_for(const LatentCase& test, const LatentStep& step);

  Batch batch;
  std::vector<Token> tokens;
  std::vector<std::vector<int32_t>> slots;  // of each sequence's positions
  Matrix projected;
  Matrix index_input;
  LatentState state;
};

}  // namespace katydid::testing
