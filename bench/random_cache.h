#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/batch.h"
#include "ops/latent_ops.h"

// Seeded contents for the caches of latent attention, and batches that read them.

namespace katydid::bench {

inline constexpr int32_t kPageSize = 64;
// A large latent cache repeats this many pages. It is prime, so a wrong address seldom finds the right
// values.
inline constexpr int32_t kDistinctPages = 61;

// Nearly normal, with variance 1.
float random_normal(uint64_t seed, uint64_t index);

// kDistinctPages pages of normal latents and keys. `cache_type` is that of a 16-bit cache.
std::vector<std::byte> random_latent_pages(const LatentShape& shape, DType cache_type);

// Pages of normal index keys, no two alike, since equal keys would tie.
std::vector<std::byte> random_index_pages(const LatentShape& shape, int32_t pages);

// Equal sequences of token 0, which between them hold pages 0, 1, 2 and so on in a shuffled order.
Batch shuffled_batch(int32_t sequences, int32_t past_tokens, int32_t new_tokens, uint32_t seed = 1);

}  // namespace katydid::bench
