#include "bench/random_cache.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "base/random.h"
#include "ops/quantization_math.h"
#include "ops/reference/reference_latent.h"

namespace katydid::bench {

float random_normal(uint64_t seed, uint64_t index) {
  return random_signed(seed, 3 * index) + random_signed(seed, 3 * index + 1) +
         random_signed(seed, 3 * index + 2);
}

std::vector<std::byte> random_latent_pages(const LatentShape& shape, DType cache_type) {
  constexpr int32_t kSlots = kDistinctPages * kPageSize;
  std::vector<std::byte> pages(kSlots * shape.cache_bytes_per_token());
  std::vector<float> entry(shape.rank + shape.rotary_size);
  uint64_t drawn = 0;
  for (int32_t slot = 0; slot < kSlots; ++slot) {
    for (float& value : entry) value = random_normal(6, drawn++);
    store_latent_entry(shape, cache_type, entry, pages.data(), slot);
  }
  return pages;
}

std::vector<std::byte> random_index_pages(const LatentShape& shape, int32_t pages) {
  // Quantising millions of keys would take seconds. Each is instead pieced together from quantised noise.
  constexpr size_t kNoise = size_t{1} << 16;
  constexpr size_t kPiece = 16;
  const IndexScale scale(3.0F);
  std::vector<uint8_t> noise(kNoise + kPiece);
  for (size_t index = 0; index < noise.size(); ++index)
    noise[index] = narrow_to_float8(random_normal(7, index) * scale.multiplier);

  std::vector<std::byte> cache(size_t{1} * pages * kPageSize * shape.index_bytes_per_token());
  IndexVector key{std::vector<uint8_t>(shape.index_size), scale.scale};
  uint64_t drawn = 0;
  for (int64_t slot = 0; slot < int64_t{pages} * kPageSize; ++slot) {
    for (size_t first = 0; first < key.bits.size(); first += kPiece)
      std::memcpy(&key.bits[first], &noise[random_bits(8, drawn++) % kNoise], kPiece);
    store_index_key(shape, key, cache.data(), kPageSize, slot);
  }
  return cache;
}

Batch shuffled_batch(int32_t sequences, int32_t past_tokens, int32_t new_tokens, uint32_t seed) {
  const int32_t pages = divide_up(past_tokens + new_tokens, kPageSize);
  Batch batch{.tokens = std::vector<int32_t>(size_t{1} * sequences * new_tokens),
              .pages = std::vector<int32_t>(size_t{1} * sequences * pages)};
  for (int32_t sequence = 0; sequence < sequences; ++sequence)
    batch.sequences.push_back({past_tokens, new_tokens, sequence * pages});
  std::iota(batch.pages.begin(), batch.pages.end(), 0);
  std::shuffle(batch.pages.begin(), batch.pages.end(), std::minstd_rand(seed));
  return batch;
}

}  // namespace katydid::bench
