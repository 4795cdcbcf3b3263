#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "backends/cpu/kernels.h"
#include "backends/cpu/kernels/cache.h"
#include "backends/cpu/kernels/rows.h"
#include "backends/cpu/kernels/simd.h"

// A running softmax over blocks of positions. Blocks start at multiples of their size, and a position that a
// query cannot see adds an exact zero, so a query goes through the same roundings whichever others share its
// task.

namespace katydid::KATYDID_SIMD {

inline constexpr int32_t kBlockPositions = 128;
inline constexpr int32_t kBlockTiles = kBlockPositions / kTilePlaces;
inline constexpr int32_t kScoreWidth = 2 * kLanes;
inline constexpr int32_t kMaxQueryRows = kMaxTileRows < 8 ? kMaxTileRows : 8;

// A range of positions.
struct Span {
  int32_t begin;
  int32_t end;

  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  Span from(int32_t origin) const { return {begin - origin, end - origin}; }
  Span widened(int32_t multiple) const { return {begin / multiple * multiple, round_up(end, multiple)}; }
};

// Where a block's keys and values are. Decoding waits on memory, so scoring fetches the block's values, and
// adding those up fetches the next block's keys, or in FP8 its whole tiles, which are as long.
struct Block {
  const uint16_t* key_tiles[kBlockTiles];  // each can be read, even beyond the positions asked for
  const uint16_t* values[kBlockPositions];
  const uint16_t* next_keys[kBlockPositions];  // in pieces as long as a value
  alignas(kCacheLine) uint16_t gathered_keys[kBlockPositions * kMaxHeadSize];
  // FP8 tiles are widened once, for all the queries of a task.
  alignas(kCacheLine) uint16_t widened_tiles[2 * kBlockPositions * kMaxHeadSize];

  void locate(const CacheView& cache, int32_t head_size, int32_t start, Span wanted) {
    const int32_t places = cache.tile_places();
    const Span here = wanted.within({start, start + kBlockPositions});
    for (int32_t position = here.begin & -places; position < here.end; position += places) {
      uint16_t* tile = tile_at(cache, head_size, position);
      if (cache.float8()) widen_float8_tile(cache.tile<uint8_t>(position), 2 * places * head_size, tile);
      const uint16_t* value = tile + cache.value_offset(position);
      const uint16_t* next = cache.tile<uint16_t>(std::min(position + kBlockPositions, wanted.end - 1));
      for (int32_t place = position - start; place < position - start + places;
           ++place, value += head_size, next += head_size) {
        values[place] = value;
        next_keys[place] = next;
      }
    }
    if (places < kTilePlaces) return gather_keys(cache, head_size, start, here);
    for (int32_t tile = 0; tile < kBlockTiles; ++tile) {
      key_tiles[tile] =
          tile_at(cache, head_size, std::clamp(start + tile * kTilePlaces, here.begin, here.end - 1));
    }
  }

  // No earlier block has fetched the first one's keys. Its tiles lie apart, so taking them in turn has memory
  // work on all at once.
  [[gnu::always_inline]] static void fetch(const CacheView& cache, int32_t head_size, Span here) {
    if (cache.tile_places() < kTilePlaces) return;
    const char* tiles[kBlockTiles];
    int32_t count = 0;
    for (int32_t position = here.begin & -kTilePlaces; position < here.end; position += kTilePlaces)
      tiles[count++] = cache.tile<char>(position);
    for (int32_t line = 0; line < 2 * kTilePlaces * head_size; line += kCacheLine) {
      for (int32_t tile = 0; tile < count; ++tile) __builtin_prefetch(tiles[tile] + line);
    }
  }

  uint16_t* tile_at(const CacheView& cache, int32_t head_size, int32_t position) {
    if (!cache.float8()) return cache.tile<uint16_t>(position);
    return widened_tiles + (position & (kBlockPositions - cache.tile_places())) * 2 * head_size;
  }

  // Small pages are first copied into whole tiles.
  void gather_keys(const CacheView& cache, int32_t head_size, int32_t start, Span here) {
    const Span used = here.from(start).widened(kScoreWidth);
    const Span whole = used.widened(kTilePlaces);
    std::memset(gathered_keys + whole.begin * head_size, 0,
                sizeof(uint16_t) * (whole.end - whole.begin) * head_size);
    for (int32_t tile = 0; tile < kBlockTiles; ++tile) {
      key_tiles[tile] = gathered_keys + tile * kTilePlaces * head_size;
    }
    const int32_t stride = cache.tile_places();
    for (int32_t place = here.begin - start; place < here.end - start; ++place) {
      const uint16_t* key = tile_at(cache, head_size, start + place) + cache.key_offset(place);
      uint16_t* out = gathered_keys + place / kTilePlaces * kTilePlaces * head_size + place % kTilePlaces;
      for (int32_t i = 0; i < head_size; ++i) out[i * kTilePlaces] = key[i * stride];
    }
  }
};

// The scores of kRows queries for the kScoreWidth places of a block from `place` on. Queries are
// [head_size / 2, kRows, 2].
template <int32_t kRows>
[[gnu::noinline]] void score(const float* queries, int32_t head_size, const Block& block, int32_t place,
                             float* scores) {
  const auto keys_at = [&](int32_t at) { return block.key_tiles[at / kTilePlaces] + at % kTilePlaces; };
  const uint16_t* keys[2] = {keys_at(place), keys_at(place + kLanes)};
  const int64_t key_elements = int64_t{head_size} * kTilePlaces;
  Floats sums[kRows][2];
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) sums[i / 2][i % 2] = Floats{};
  for (int64_t offset = 0; offset < key_elements; offset += 2 * kTilePlaces, queries += 2 * kRows) {
    __builtin_prefetch(keys[0] + key_elements + offset);
    if (kLanes == kTilePlaces) __builtin_prefetch(keys[1] + key_elements + offset);
#pragma GCC unroll 2
    for (int32_t half = 0; half < 2; ++half) {
      const Floats first = load_float16(keys[0] + offset + half * kTilePlaces);
      const Floats second = load_float16(keys[1] + offset + half * kTilePlaces);
#pragma GCC unroll 8
      for (int32_t row = 0; row < kRows; ++row)
        add_products(sums[row], queries[2 * row + half], first, second);
    }
  }
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) {
    store(scores + i / 2 * kBlockPositions + place + i % 2 * kLanes, sums[i / 2][i % 2]);
  }
}

// What a query has gathered so far, relative to exp(largest).
struct Running {
  Floats total;
  Floats sums[kMaxHeadSize / kLanes];
  float largest;
  float decay;  // what the sums must still be multiplied by for the current block
  Span visible;
};

// Turns a query's scores over `places` into weights.
inline void weigh(Running& query, Span visible, Span places, float* scores) {
  const bool partly_hidden = visible.begin > places.begin || visible.end < places.end;
  Floats best = broadcast(query.largest);
  for (int32_t place = places.begin; place < places.end; place += kLanes) {
    if (partly_hidden) {
      const Integers lanes = lane_numbers() + place;
      const Integers seen = (lanes >= visible.begin) & (lanes < visible.end);
      store(scores + place, seen ? load(scores + place) : broadcast(-INFINITY));
    }
    best = maximum(load(scores + place), best);
  }
  const float largest = largest_lane(best);
  query.decay = largest == query.largest ? 1 : exp_nonpositive(broadcast(query.largest - largest))[0];
  query.largest = largest;
  Floats total = query.total * query.decay;
  for (int32_t place = places.begin; place < places.end; place += kLanes) {
    const Floats weights = exp_nonpositive(load(scores + place) - largest);
    store(scores + place, weights);
    total += weights;
  }
  query.total = total;
}

// Adds the weighted values to the sums of kRows queries, for `channels` of each value, two vectors at most.
template <int32_t kRows, bool kWholeVectors>
[[gnu::noinline]] void add_values(const float* weights, const Block& block, Span places,
                                  int32_t first_channel, int32_t channels, Running* queries) {
  const int32_t vector = first_channel / kLanes;
  Floats sums[kRows][2];
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i)
    sums[i / 2][i % 2] = queries[i / 2].sums[vector + i % 2] * queries[i / 2].decay;
  for (int64_t place = places.begin; place < places.end; ++place) {
    __builtin_prefetch(block.next_keys[place] + first_channel);
    const uint16_t* value = block.values[place] + first_channel;
    Floats first;
    Floats second;
    if constexpr (kWholeVectors) {
      first = load_float16(value);
      second = load_float16(value + kLanes);
    } else {
      widen_halves(bits_as<Shorts>(load_up_to(value, channels / 2)), first, second);
    }
#pragma GCC unroll 8
    for (int32_t row = 0; row < kRows; ++row)
      add_products(sums[row], weights[row * kBlockPositions + place], first, second);
  }
#pragma GCC unroll 16
  for (int32_t i = 0; i < 2 * kRows; ++i) queries[i / 2].sums[vector + i % 2] = sums[i / 2][i % 2];
}

// Takes as many queries as fit in registers through the block that begins at position `start`.
inline void attend_block(const float* tile, Running* queries, int32_t rows, int32_t head_size,
                         const Block& block, int32_t start) {
  const Span seen = {queries[0].visible.begin, queries[rows - 1].visible.end};
  const Span places = seen.from(start).within({0, kBlockPositions});
  if (places.begin >= places.end) return;
  const Span scored = places.widened(kScoreWidth);
  alignas(kCacheLine) float scores[kMaxQueryRows * kBlockPositions];
  with_constant<kMaxQueryRows>(rows, [&]<int32_t kRows> {
    for (int32_t place = scored.begin; place < scored.end; place += kScoreWidth) {
      score<kRows>(tile, head_size, block, place, scores);
    }
  });
  for (int32_t row = 0; row < rows; ++row) {
    weigh(queries[row], queries[row].visible.from(start), scored, scores + row * kBlockPositions);
  }
  with_constant<kMaxQueryRows>(rows, [&]<int32_t kRows> {
    int32_t channel = 0;
    for (; channel + 2 * kLanes <= head_size; channel += 2 * kLanes) {
      add_values<kRows, true>(scores, block, places, channel, 2 * kLanes, queries);
    }
    if (channel < head_size)
      add_values<kRows, false>(scores, block, places, channel, head_size - channel, queries);
  });
}

// `gates` is optional.
inline void write_result(const Running& query, int32_t head_size, float value_scale, const float* gates,
                         float* out) {
  const float total = sum_of_lanes(query.total);
  for (int32_t i = 0; i < head_size; i += kLanes) {
    Floats result = query.sums[i / kLanes] / total * value_scale;
    if (gates != nullptr) result *= sigmoid(load_up_to(gates + i, head_size - i));
    store_up_to(out + i, result, head_size - i);
  }
}

inline void attend(const AttentionTask& task) {
  const Attention& op = *task.op;
  const int32_t size = op.shape.head_size;
  const int32_t group = op.shape.query_heads / op.shape.key_value_heads;
  const int32_t tile_rows = divide_up(task.queries, divide_up(task.queries, kMaxQueryRows));
  const auto head_in = [&](const Tensor& tensor, int32_t index) {
    const int32_t query = task.first_query + index;
    return row_of(tensor, task.first_row + query / group) +
           (task.key_value_head * group + query % group) * size;
  };

  const float shortfall = op.shape.float8_cache ? kFloat8Shortfall : 1;
  const float query_scale = op.scale * op.key_scale * shortfall;

  Running queries[kMaxTaskQueries];
  float tiles[kMaxTaskQueries * kMaxHeadSize];
  for (int32_t index = 0; index < task.queries; ++index) {
    const int32_t end =
        task.past_tokens + (op.bidirectional ? task.new_tokens : (task.first_query + index) / group + 1);
    Running& query = queries[index];
    query.visible = {op.window > 0 && end > op.window ? end - op.window : 0, end};
    query.largest = -FLT_MAX;  // finite, so that a block with nothing visible gives zeros and not NaN
    query.total = Floats{};
    if (op.sinks != nullptr) {
      const float sink = op.sinks[task.key_value_head * group + (task.first_query + index) % group];
      query.largest = std::max(sink, query.largest);
      query.total[0] = 1;
    }
    std::memset(query.sums, 0, sizeof(float) * round_up(size, 2 * kLanes));

    const int32_t tile_start = index - index % tile_rows;
    const int32_t rows = std::min(tile_rows, task.queries - tile_start);
    const float* head = head_in(op.qkv, index);
    float* out = tiles + tile_start * size + 2 * (index - tile_start);
    for (int32_t channel = 0; channel < size; channel += 2) {
      out[channel * rows] = head[channel] * query_scale;
      out[channel * rows + 1] = head[channel + 1] * query_scale;
    }
  }

  const CacheView cache(op, task.pages, task.page_size, task.key_value_head);
  const Span wanted = {queries[0].visible.begin, queries[task.queries - 1].visible.end};
  Block block;
  const int32_t first = wanted.widened(kBlockPositions).begin;
  if (task.new_tokens < kTilePlaces)
    Block::fetch(cache, size, wanted.within({first, first + kBlockPositions}));
  for (int32_t start = first; start < wanted.end; start += kBlockPositions) {
    block.locate(cache, size, start, wanted);
    for (int32_t index = 0; index < task.queries; index += tile_rows) {
      attend_block(tiles + index * size, queries + index, std::min(tile_rows, task.queries - index), size,
                   block, start);
    }
  }
  for (int32_t index = 0; index < task.queries; ++index) {
    const float* gates = op.gates.data != nullptr ? head_in(op.gates, index) : nullptr;
    write_result(queries[index], size, op.value_scale * shortfall, gates, head_in(op.out, index));
  }
}

}  // namespace katydid::KATYDID_SIMD
