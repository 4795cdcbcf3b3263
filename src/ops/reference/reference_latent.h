#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/latent_ops.h"

// The stages of LatentAttention for one token, so that a few tokens of a large step can be checked alone.
//
// Everything is in host memory. An op's tensors are FP32 and its weights were packed by the reference
// backend; each stage reads only the fields that its step of the contract names. `cache_type` is that of a
// 16-bit latent cache: BF16 as on a GPU, or FP16 as on the CPU.

namespace katydid {

// Steps 1 and 3: the normalised latent and then the rotated key, before rounding.
std::vector<float> latent_entry(const LatentAttention& op, int32_t row, int32_t position);
void store_latent_entry(const LatentShape& shape, DType cache_type, std::span<const float> entry, void* cache,
                        int64_t slot);
std::vector<float> load_latent_entry(const LatentShape& shape, DType cache_type, const void* cache,
                                     int64_t slot);

// A key or query of the indexer, which stands for its FP8 elements times its scale.
struct IndexVector {
  std::vector<uint8_t> bits;
  float scale = 0;
};

struct IndexQueries {
  std::vector<IndexVector> heads;
  std::vector<float> weights;  // w_g
};

// The indexer's steps 1 to 3. `index_key_values` stops short of rounding.
std::vector<float> index_key_values(const LatentAttention& op, int32_t row, int32_t position);
IndexVector to_index_vector(std::span<const float> values);
IndexQueries index_queries(const LatentAttention& op, int32_t row, int32_t position);
void store_index_key(const LatentShape& shape, const IndexVector& key, void* cache, int32_t page_size,
                     int64_t slot);
IndexVector load_index_key(const LatentShape& shape, const void* cache, int32_t page_size, int64_t slot);

// Its step 4, for the keys in these slots.
std::vector<float> index_scores(const LatentShape& shape, const IndexQueries& queries, const void* cache,
                                int32_t page_size, std::span<const int32_t> slots);

// Its step 5: where the best are in `scores`, in rising order.
std::vector<int32_t> best_positions(std::span<const float> scores, int32_t top_k);

// Steps 2 and 3, and the product with key_up. For each head, key_up_h * n_h and then the rotated q_h.
std::vector<float> absorbed_queries(const LatentAttention& op, int32_t row, int32_t position);

// Step 5 and the sum in step 6, over these slots of op.cache: [heads, rank].
std::vector<float> attend_to_slots(const LatentAttention& op, DType cache_type,
                                   std::span<const float> queries, std::span<const int32_t> slots);

// The product with value_up: a row of `out`.
std::vector<float> expand_values(const LatentAttention& op, std::span<const float> attended);

// The slots of a sequence's first `count` positions.
std::vector<int32_t> slots_of(const int32_t* pages, int32_t page_size, int32_t count);

// The whole op is `cache_latent_token` for every token of a step, and then `attend_latent_token` for each.
void cache_latent_token(const LatentAttention& op, DType cache_type, int32_t row, int32_t position,
                        const int32_t* pages, int32_t page_size);
void attend_latent_token(const LatentAttention& op, DType cache_type, int32_t row, int32_t position,
                         const int32_t* pages, int32_t page_size);

}  // namespace katydid
