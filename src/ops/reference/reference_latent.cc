#include "ops/reference/reference_latent.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops/host/float8.h"
#include "ops/host/host_backend.h"
#include "ops/reference/reference_rows.h"

namespace katydid {
namespace {

std::vector<float> copy_of(std::span<const float> values) { return {values.begin(), values.end()}; }

// Four sums, since one would make every addition wait for the last.
double dot(const float* left, const float* right, int32_t count) {
  double sums[4] = {};
  for (int32_t i = 0; i < count; i += 4) {
    for (int32_t j = 0; j < 4; ++j) sums[j] += double{left[i + j]} * right[i + j];
  }
  return sums[0] + sums[1] + sums[2] + sums[3];
}

void rotate(const LatentAttention& op, RotaryPairs pairs, int64_t position, float* channels) {
  const int64_t half = op.shape.rotary_size / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float* angle = op.rotary_table + (position * half + i) * 2;
    if (pairs == RotaryPairs::kHalves) {
      rotate_pair(angle, channels[i], channels[i + half]);
    } else {
      rotate_pair(angle, channels[2 * i], channels[2 * i + 1]);
    }
  }
}

// Normalised, if there is a query_up.
std::vector<float> query_part(const LatentAttention& op, int32_t row) {
  std::vector<float> part =
      copy_of(row_of(op.projected, row).first(op.projected.columns - op.shape.rank - op.shape.rotary_size));
  if (op.query_up != nullptr) {
    normalise(part, NormKind::kRootMeanSquare, op.norm_epsilon, op.query_gain, nullptr, part);
  }
  return part;
}

// Some of the outputs of the indexer's key_and_weights.
std::vector<float> project_index_input(const Indexer& indexer, int32_t row, int32_t first, int32_t count) {
  std::vector<float> out(count);
  for (int32_t i = 0; i < count; ++i) {
    out[i] = project({.weight = indexer.key_and_weights}, 0, row_of(indexer.input, row), first + i);
  }
  return out;
}

std::vector<float> rotate_and_mix(const LatentAttention& op, int32_t position, std::vector<float> values) {
  rotate(op, op.indexer.pairs, position, values.data());
  std::vector<float> mixed(values.size());
  for (size_t row = 0; row < values.size(); ++row) {
    double sum = 0;
    for (size_t column = 0; column < values.size(); ++column) {
      sum += std::popcount(row & column) % 2 == 0 ? values[column] : -values[column];
    }
    mixed[row] = static_cast<float>(sum / std::sqrt(values.size()));
  }
  return mixed;
}

std::vector<float> widened(const std::vector<uint8_t>& bits) {
  std::vector<float> values(bits.size());
  std::ranges::transform(bits, values.begin(), widen_float8);
  return values;
}

// Where the parts of a slot are, in bytes from the start of a cache.
struct Offsets {
  size_t elements;
  size_t scales;
};

Offsets latent_offsets(const LatentShape& shape, int64_t slot) {
  const size_t start = slot * shape.cache_bytes_per_token();
  return {start, start + shape.rank};
}

Offsets index_offsets(const LatentShape& shape, int32_t page_size, int64_t slot) {
  const size_t page = slot / page_size * page_size * shape.index_bytes_per_token();
  const size_t place = slot % page_size;
  return {page + place * shape.index_size,
          page + size_t{1} * page_size * shape.index_size + place * sizeof(float)};
}

}  // namespace

std::vector<float> latent_entry(const LatentAttention& op, int32_t row, int32_t position) {
  std::vector<float> entry = copy_of(row_of(op.projected, row).last(op.shape.rank + op.shape.rotary_size));
  const std::span latent = std::span(entry).first(op.shape.rank);
  normalise(latent, NormKind::kRootMeanSquare, op.norm_epsilon, op.latent_gain, nullptr, latent);
  rotate(op, op.pairs, position, &entry[op.shape.rank]);
  return entry;
}

void store_latent_entry(const LatentShape& shape, DType cache_type, std::span<const float> entry, void* cache,
                        int64_t slot) {
  const Offsets offsets = latent_offsets(shape, slot);
  auto* bytes = static_cast<uint8_t*>(cache);
  auto* halves = reinterpret_cast<uint16_t*>(bytes + offsets.elements);
  if (shape.float8_cache) {
    auto* scales = reinterpret_cast<float*>(bytes + offsets.scales);
    for (int32_t column = 0; column < shape.rank; column += kScaleBlock) {
      *scales++ = quantize_block(&entry[column], kScaleBlock, bytes + offsets.elements + column);
    }
    halves = reinterpret_cast<uint16_t*>(scales);
    entry = entry.subspan(shape.rank);
    cache_type = DType::kBFloat16;
  }
  for (const float value : entry) *halves++ = narrow_for_cache(cache_type, value);
}

std::vector<float> load_latent_entry(const LatentShape& shape, DType cache_type, const void* cache,
                                     int64_t slot) {
  const Offsets offsets = latent_offsets(shape, slot);
  const auto* bytes = static_cast<const uint8_t*>(cache);
  const auto* halves = reinterpret_cast<const uint16_t*>(bytes + offsets.elements);
  std::vector<float> entry(shape.rank + shape.rotary_size);
  size_t column = 0;
  if (shape.float8_cache) {
    const auto* scales = reinterpret_cast<const float*>(bytes + offsets.scales);
    for (; column < static_cast<size_t>(shape.rank); ++column) {
      entry[column] = widen_float8(bytes[offsets.elements + column]) * scales[column / kScaleBlock];
    }
    halves = reinterpret_cast<const uint16_t*>(scales + shape.rank / kScaleBlock);
    cache_type = DType::kBFloat16;
  }
  for (; column < entry.size(); ++column) entry[column] = widen_from_cache(cache_type, *halves++);
  return entry;
}

std::vector<float> index_key_values(const LatentAttention& op, int32_t row, int32_t position) {
  const Indexer& indexer = op.indexer;
  std::vector<float> key = project_index_input(indexer, row, 0, op.shape.index_size);
  normalise(key, NormKind::kLayer, indexer.norm_epsilon, indexer.key_gain, indexer.key_bias, key);
  return rotate_and_mix(op, position, std::move(key));
}

IndexVector to_index_vector(std::span<const float> values) {
  IndexVector vector{.bits = std::vector<uint8_t>(values.size())};
  vector.scale =
      quantize_index_vector(values.data(), static_cast<int32_t>(values.size()), vector.bits.data());
  return vector;
}

IndexQueries index_queries(const LatentAttention& op, int32_t row, int32_t position) {
  const size_t size = op.shape.index_size;
  const std::vector<float> heads = apply_expert({.weight = op.indexer.query}, 0, query_part(op, row));
  IndexQueries queries{.weights =
                           project_index_input(op.indexer, row, op.shape.index_size, op.shape.index_heads)};
  for (size_t first = 0; first < heads.size(); first += size) {
    queries.heads.push_back(
        to_index_vector(rotate_and_mix(op, position, copy_of(std::span(heads).subspan(first, size)))));
  }
  return queries;
}

void store_index_key(const LatentShape& shape, const IndexVector& key, void* cache, int32_t page_size,
                     int64_t slot) {
  const Offsets offsets = index_offsets(shape, page_size, slot);
  std::ranges::copy(key.bits, static_cast<uint8_t*>(cache) + offsets.elements);
  std::memcpy(static_cast<uint8_t*>(cache) + offsets.scales, &key.scale, sizeof key.scale);
}

IndexVector load_index_key(const LatentShape& shape, const void* cache, int32_t page_size, int64_t slot) {
  const Offsets offsets = index_offsets(shape, page_size, slot);
  const auto* bytes = static_cast<const uint8_t*>(cache);
  return {.bits = {bytes + offsets.elements, bytes + offsets.elements + shape.index_size},
          .scale = load_element(bytes + offsets.scales, DType::kFloat32, 0)};
}

std::vector<float> index_scores(const LatentShape& shape, const IndexQueries& queries, const void* cache,
                                int32_t page_size, std::span<const int32_t> slots) {
  std::vector<std::vector<float>> heads;
  heads.reserve(queries.heads.size());
  for (const IndexVector& head : queries.heads) heads.push_back(widened(head.bits));
  std::vector<float> scores;
  scores.reserve(slots.size());
  for (const int32_t slot : slots) {
    const IndexVector key = load_index_key(shape, cache, page_size, slot);
    const std::vector<float> values = widened(key.bits);
    double sum = 0;
    for (size_t head = 0; head < heads.size(); ++head) {
      const double product = dot(heads[head].data(), values.data(), shape.index_size);
      sum += double{queries.weights[head]} * queries.heads[head].scale * (product < 0 ? 0 : product);
    }
    scores.push_back(static_cast<float>(sum * key.scale / std::sqrt(shape.index_size * shape.index_heads)));
  }
  return scores;
}

std::vector<int32_t> best_positions(std::span<const float> scores, int32_t top_k) {
  std::vector<int32_t> positions(scores.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::ranges::stable_sort(positions, [&](int32_t left, int32_t right) {
    return std::isnan(scores[right]) ? !std::isnan(scores[left]) : scores[left] > scores[right];
  });
  positions.resize(std::min<size_t>(top_k, positions.size()));
  std::ranges::sort(positions);
  return positions;
}

std::vector<float> absorbed_queries(const LatentAttention& op, int32_t row, int32_t position) {
  std::vector<float> heads = query_part(op, row);
  if (op.query_up != nullptr) heads = apply_expert({.weight = op.query_up}, 0, std::move(heads));
  const size_t key_size = op.key_up->columns;
  const size_t head_size = key_size + op.shape.rotary_size;
  std::vector<float> queries;
  for (int32_t index = 0; index < op.shape.heads; ++index) {
    const std::span head = std::span(heads).subspan(index * head_size, head_size);
    rotate(op, op.pairs, position, &head[key_size]);
    const std::vector<float> absorbed =
        apply_expert({.weight = op.key_up}, index, copy_of(head.first(key_size)));
    queries.insert(queries.end(), absorbed.begin(), absorbed.end());
    queries.insert(queries.end(), &head[key_size], head.data() + head_size);
  }
  return queries;
}

std::vector<float> attend_to_slots(const LatentAttention& op, DType cache_type,
                                   std::span<const float> queries, std::span<const int32_t> slots) {
  const int32_t width = op.shape.rank + op.shape.rotary_size;
  std::vector<std::vector<float>> entries;
  entries.reserve(slots.size());
  for (const int32_t slot : slots) entries.push_back(load_latent_entry(op.shape, cache_type, op.cache, slot));

  std::vector<float> attended;
  std::vector<double> scores(slots.size());
  for (int64_t head = 0; head < op.shape.heads; ++head) {
    for (size_t j = 0; j < slots.size(); ++j) {
      scores[j] = op.scale * dot(&queries[head * width], entries[j].data(), width);
    }
    const double largest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(op.shape.rank);
    for (size_t j = 0; j < slots.size(); ++j) {
      const double weight = std::exp(scores[j] - largest);
      total += weight;
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += weight * entries[j][i];
    }
    for (const double sum : sums) attended.push_back(static_cast<float>(sum / total));
  }
  return attended;
}

std::vector<float> expand_values(const LatentAttention& op, std::span<const float> attended) {
  const size_t rank = op.shape.rank;
  std::vector<float> out;
  for (int32_t head = 0; head < op.shape.heads; ++head) {
    const std::vector<float> values =
        apply_expert({.weight = op.value_up}, head, copy_of(attended.subspan(head * rank, rank)));
    out.insert(out.end(), values.begin(), values.end());
  }
  return out;
}

std::vector<int32_t> slots_of(const int32_t* pages, int32_t page_size, int32_t count) {
  std::vector<int32_t> slots(count);
  for (int32_t position = 0; position < count; ++position)
    slots[position] = slot_at(pages, page_size, position);
  return slots;
}

void cache_latent_token(const LatentAttention& op, DType cache_type, int32_t row, int32_t position,
                        const int32_t* pages, int32_t page_size) {
  const int32_t slot = slot_at(pages, page_size, position);
  store_latent_entry(op.shape, cache_type, latent_entry(op, row, position), op.cache, slot);
  if (!op.indexer.present()) return;
  store_index_key(op.shape, to_index_vector(index_key_values(op, row, position)), op.indexer.cache, page_size,
                  slot);
}

void attend_latent_token(const LatentAttention& op, DType cache_type, int32_t row, int32_t position,
                         const int32_t* pages, int32_t page_size) {
  const int32_t top_k = op.shape.top_k;
  std::vector<int32_t> slots = slots_of(pages, page_size, position + 1);
  if (top_k > 0 && position >= top_k) {
    int32_t* selection = op.selection + int64_t{row} * top_k;
    if (op.indexer.present()) {
      const std::vector<float> scores =
          index_scores(op.shape, index_queries(op, row, position), op.indexer.cache, page_size, slots);
      std::ranges::transform(best_positions(scores, top_k), selection, [&](int32_t j) { return slots[j]; });
    }
    slots.assign(selection, selection + top_k);
  }
  const std::vector<float> attended =
      attend_to_slots(op, cache_type, absorbed_queries(op, row, position), slots);
  std::ranges::copy(expand_values(op, attended), row_of(op.out, row).begin());
}

}  // namespace katydid
