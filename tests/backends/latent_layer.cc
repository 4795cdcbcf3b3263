#include "tests/backends/latent_layer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/reference/reference_latent.h"

namespace katydid::testing {
namespace {

constexpr uint8_t kPoison = 0xFF;
// Uniform values within this of zero have a deviation of one.
constexpr float kUnit = 1.732F;

// Powers of two; see random_projected.
float query_gain(int64_t column) { return std::exp2(static_cast<float>(random_bits(5, column) % 3) - 1); }

int32_t length_of(const Lengths& lengths) { return lengths.past_tokens + lengths.new_tokens; }

int32_t own_pages(const LatentCase& test, const Lengths& lengths) {
  return divide_up(length_of(lengths), test.page_size) - test.shared_pages;
}

// Each output has about this deviation for inputs of deviation one.
const Weight* pack_random(Rig& rig, WeightRecipe recipe, uint64_t seed, float deviation) {
  recipe.scale_octaves = 0.5;
  return rig.pack(
      RandomWeight(recipe, seed, deviation * kUnit / std::sqrt(static_cast<float>(recipe.columns))));
}

// The heads take the channels of the latent in turn.
const Weight* pack_copier(Rig& rig, const LatentCase& test) {
  const int32_t rank = test.shape.rank;
  const int64_t rows = int64_t{test.shape.heads} * test.value_size;
  std::vector<uint16_t> elements(rows * rank);
  for (int64_t row = 0; row < rows; ++row) elements[row * rank + row % rank] = narrow_to_bfloat16(1);
  HostWeight weight{.experts = test.shape.heads};
  for (int64_t row = 0; row < rows; row += test.value_size) {
    weight.parts.push_back({&elements[row * rank], DType::kBFloat16, test.value_size, rank, rank});
  }
  return rig.pack(weight);
}

void fill_latents(const LatentCase& test, DType cache_type, const std::vector<int32_t>& slots,
                  std::vector<uint8_t>& cache) {
  const LatentShape& shape = test.shape;
  // Copying from a pool is much faster than drawing every entry.
  const auto pooled = static_cast<int32_t>(std::min<size_t>(slots.size(), 1021));
  const size_t bytes = shape.cache_bytes_per_token();
  std::vector<uint8_t> pool(pooled * bytes);
  for (int32_t index = 0; index < pooled; ++index) {
    Matrix entry = random_matrix(1, shape.rank + shape.rotary_size, index, kUnit);
    // Sets the scales of an FP8 entry apart.
    for (int32_t i = 0; i < shape.rank; ++i)
      entry.values[i] *= 1 + 0.4F * random_signed(index, i / kScaleBlock);
    for (int32_t i = 0; test.census && i < shape.rank; ++i) entry.values[i] = i == index % shape.rank ? 2 : 0;
    store_latent_entry(shape, cache_type, entry.values, pool.data(), index);
  }
  for (const int32_t slot : slots)
    std::memcpy(&cache[slot * bytes], &pool[random_bits(1, slot) % pooled * bytes], bytes);
}

class KeyMaker {
 public:
  explicit KeyMaker(const LatentCase& test) : test_(test) {
    for (const float value : random_matrix(1, kPlaces + kMaxIndexSize, 3, kUnit).values) {
      pools_[0].push_back(narrow_to_float8(value * 256));
      pools_[1].push_back(narrow_to_float8(value * 128));
    }
  }

  IndexVector make(int32_t position, uint64_t draw) const {
    const size_t size = test_.shape.index_size;
    switch (test_.keys) {
      case IndexKeys::kRandom:
        break;
      case IndexKeys::kZero:
        return to_index_vector(std::vector<float>(size));
      case IndexKeys::kEqual:
        return key(0, 1);
      case IndexKeys::kFewValues:
        return key(0, std::exp2(static_cast<float>(draw % 3)));
      case IndexKeys::kClustered:
        return key(0, 1 + static_cast<float>(draw % 37) * 0x1p-16F);
      case IndexKeys::kRamp:
        return key(0, 1 + static_cast<float>(position) * 0x1p-16F);
      case IndexKeys::kSomeNan:
      case IndexKeys::kMostlyNan:
        if ((draw % 50 == 0) == (test_.keys == IndexKeys::kSomeNan)) {
          return to_index_vector(std::vector<float>(size, NAN));
        }
    }
    return key(draw >> 8, 1);
  }

 private:
  static constexpr int32_t kPlaces = 1 << 16;

  IndexVector key(uint64_t draw, float factor) const {
    const uint8_t* start = &pools_[draw % 2][draw / 2 % kPlaces];
    return {{start, start + test_.shape.index_size}, factor / (draw % 2 == 0 ? 256.0F : 128.0F)};
  }

  const LatentCase& test_;
  std::vector<uint8_t> pools_[2];  // the same values under two scales
};

}  // namespace

Capacity latent_capacity(const LatentCase& test, const std::vector<LatentStep>& steps) {
  Capacity capacity{.page_size = test.page_size, .vocabulary = 64, .latent_shape = test.shape};
  for (const LatentStep& step : steps) {
    int32_t tokens = 0;
    for (const Lengths& lengths : step) {
      tokens += lengths.new_tokens;
      capacity.context = std::max(capacity.context, length_of(lengths));
    }
    capacity.tokens = std::max(capacity.tokens, tokens);
    capacity.slots = std::max(capacity.slots, static_cast<int32_t>(step.size()));
  }
  capacity.logit_rows = capacity.slots;
  return capacity;
}

LatentAttention make_latent_layer(Rig& rig, const LatentCase& test, int32_t context) {
  const LatentShape& shape = test.shape;
  // Scores get a deviation of about two, so that single keys matter however many there are. The latent has a
  // little more than half of the variance. The epsilons are large enough to be noticed.
  LatentAttention op{.shape = shape,
                     .latent_gain = rig.vector(random_matrix(1, shape.rank, 1, 0.5, 1.125)),
                     .norm_epsilon = 0.05F,
                     .rotary_table = rig.vector(random_rotary_table(context, shape.rotary_size)),
                     .pairs = test.pairs,
                     .scale = 1.2F / std::sqrt(static_cast<float>(shape.rotary_size))};
  op.key_up = pack_random(rig, {.part_rows = {shape.rank}, .columns = test.key_size, .experts = shape.heads},
                          2, 1.5F / std::sqrt(static_cast<float>(shape.rank)) / op.scale);
  op.value_up =
      test.census
          ? pack_copier(rig, test)
          : pack_random(rig, {.part_rows = {test.value_size}, .columns = shape.rank, .experts = shape.heads},
                        3, 1);
  if (test.census) op.scale /= 1024;
  if (test.query_rank == 0) return op;

  Matrix gains{1, test.query_rank, {}};
  for (int32_t column = 0; column < test.query_rank; ++column) gains.values.push_back(query_gain(column));
  op.query_gain = rig.vector(gains);
  const auto from_query_latent = [&](int32_t rows, uint64_t seed) {
    const DType type = test.float8_weights ? DType::kFloat8 : DType::kBFloat16;
    return pack_random(rig, {.part_rows = {rows}, .columns = test.query_rank, .type = type}, seed, 1.5);
  };
  op.query_up = from_query_latent(shape.heads * (test.key_size + shape.rotary_size), 4);
  if (!test.has_indexer()) return op;

  op.indexer = {.key_and_weights = pack_random(
                    rig, {.part_rows = {shape.index_size, shape.index_heads}, .columns = test.hidden}, 5, 1),
                .query = from_query_latent(shape.index_heads * shape.index_size, 6),
                .key_gain = rig.vector(random_matrix(1, shape.index_size, 7, 0.5, 1)),
                .key_bias = rig.vector(random_matrix(1, shape.index_size, 8, 0.5)),
                .norm_epsilon = 0.5,
                .pairs = test.index_pairs};
  return op;
}

Matrix random_projected(const LatentCase& test, int32_t rows, uint64_t seed) {
  const LatentShape& shape = test.shape;
  const int32_t query_part =
      test.query_rank > 0 ? test.query_rank : shape.heads * (test.key_size + shape.rotary_size);
  Matrix projected = random_matrix(rows, query_part + shape.rank + shape.rotary_size, seed, kUnit);
  for (int64_t row = 0; row < rows; ++row) {
    float* values = &projected.values[row * projected.columns];
    const float size = std::exp2(static_cast<float>(row % 3) - 3);
    // Times its gain, each block of the query latent is exact in FP8. No earlier rounding can then tip an
    // element to its neighbour, which would cost far more than any rounding that follows.
    for (int32_t i = 0; i < test.query_rank; ++i) {
      const float exact = i % kScaleBlock == row % 8 ? 448 : widen_float8(narrow_to_float8(values[i] * 256));
      values[i] = exact / 256 * size / query_gain(i);
    }
    for (int32_t i = 0; i < shape.rank; ++i) values[query_part + i] *= size;
  }
  return projected;
}

Matrix random_index_input(const LatentCase& test, int32_t rows, uint64_t seed) {
  return random_matrix(rows, test.hidden, ~seed, kUnit);
}

int32_t LatentScene::pages_for(const LatentCase& test, const LatentStep& step) {
  int32_t pages = 2 + test.shared_pages;
  for (const Lengths& lengths : step) pages += own_pages(test, lengths);
  return pages;
}

LatentScene::LatentScene(const LatentCase& test, const LatentStep& step, DType cache_type, int32_t pages,
                         uint64_t seed) {
  const LatentShape& shape = test.shape;
  // A padding row would most likely touch page 0, so that one stays poisoned.
  std::vector<int32_t> pool = shuffled_indices(pages, seed);
  std::erase(pool, 0);
  auto next_page = pool.begin() + test.shared_pages;

  const size_t places = size_t{1} * pages * test.page_size;
  state.cache.assign(places * shape.cache_bytes_per_token(), kPoison);
  if (test.has_indexer()) state.index_cache.assign(places * shape.index_bytes_per_token(), kPoison);
  const KeyMaker keys(test);
  std::vector<int32_t> past_slots;
  for (int32_t sequence = 0; sequence < std::ssize(step); ++sequence) {
    const auto [past_tokens, new_tokens] = step[sequence];
    std::vector<int32_t> table(pool.begin(), pool.begin() + test.shared_pages);
    for (int32_t i = 0; i < own_pages(test, step[sequence]); ++i) table.push_back(*next_page++);
    add_sequence(batch, past_tokens, std::vector<int32_t>(new_tokens), table, test.page_size);
    const std::vector<int32_t>& own =
        slots.emplace_back(slots_of(table.data(), test.page_size, past_tokens + new_tokens));
    for (int32_t i = 0; i < new_tokens; ++i) tokens.push_back({sequence, past_tokens + i});
    past_slots.insert(past_slots.end(), own.begin(), own.begin() + past_tokens);
    for (int32_t position = 0; test.has_indexer() && position < past_tokens; ++position) {
      store_index_key(shape, keys.make(position, random_bits(seed, own[position])), state.index_cache.data(),
                      test.page_size, own[position]);
    }
  }
  fill_latents(test, cache_type, past_slots, state.cache);

  const auto rows = static_cast<int32_t>(tokens.size());
  projected = random_projected(test, rows, seed);
  index_input = random_index_input(test, rows, seed);
  state.selection.assign(tokens.size() * shape.top_k, -1);
  for (int64_t row = 0; test.given_selection && row < rows; ++row) {
    if (tokens[row].position < shape.top_k) continue;
    std::vector<int32_t> chosen = shuffled_indices(tokens[row].position + 1, seed + row);
    chosen.resize(shape.top_k);
    std::ranges::sort(chosen);
    std::ranges::transform(chosen, &state.selection[row * shape.top_k],
                           [&](int32_t position) { return slots[tokens[row].sequence][position]; });
  }
}

}  // namespace katydid::testing
