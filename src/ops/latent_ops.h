#pragma once

#include <cstdint>

#include "base/tensor.h"
#include "ops/weight.h"

// Multi-head latent attention, dense or sparse. The conventions of ops/ops.h apply.
//
// A token's cache slot is page * page_size + position % page_size.

namespace katydid {

// Which channels rotate together, for i below rotary_size / 2.
enum class RotaryPairs : uint8_t {
  kNeighbours,  // 2i and 2i + 1
  kHalves,      // i and i + rotary_size / 2
};

inline constexpr int32_t kMaxLatentRank = 512;
inline constexpr int32_t kMaxLatentRotarySize = 64;
inline constexpr int32_t kMaxIndexHeads = 64;
inline constexpr int32_t kMaxIndexSize = 128;

// What all of a model's latent layers have in common.
struct LatentShape {
  int32_t heads = 0;
  int32_t rank = 0;           // of the cached latent: a multiple of 16
  int32_t rotary_size = 0;    // a multiple of 16
  bool float8_cache = false;  // only at kMaxLatentRank, whose four scales keep slots aligned
  int32_t top_k = 0;          // a query sees at most this many tokens; 0 is all, and needs no indexer
  int32_t index_heads = 0;
  int32_t index_size = 0;  // a power of two, no less than rotary_size

  // A slot holds the latent and then the rotated key, in 16 bits at least as precise as BF16. In an FP8 cache
  // it holds the latent as Quantize leaves it, the FP32 scales, and the rotated key in BF16.
  KATYDID_SHARED size_t cache_bytes_per_token() const {
    return size_t{2} * rotary_size +
           (float8_cache ? rank + rank / kScaleBlock * sizeof(float) : size_t{2} * rank);
  }
  // A page of the index cache holds its tokens' FP8 keys and then their FP32 scales.
  KATYDID_SHARED size_t index_bytes_per_token() const { return index_size + sizeof(float); }
  bool operator==(const LatentShape&) const = default;
};

// Chooses the tokens that a query attends to. For the token at position t:
// 1. (k, w) = key_and_weights * input, and the heads u_g = query * the normalised query latent.
// 2. k is layer-normalised. The first rotary_size channels of k and of each u_g are rotated.
// 3. Each is multiplied by the Sylvester Hadamard matrix over sqrt(index_size), rounded to BF16, and brought
//    to FP8 with its own IndexScale (ops/quantization_math.h). The key is stored in the cache.
// 4. The score of position j <= t is the sum over g of
//    w_g * max(0, u_g . k_j) / sqrt(index_size * index_heads).
// 5. The top_k best are selected. A tie goes to the lower position, and a NaN ranks lowest.
// Where t < top_k every token would be selected, and only the key is needed.
struct Indexer {
  Tensor input;                             // [token_rows, hidden]
  const Weight* key_and_weights = nullptr;  // [index_size + index_heads, hidden], never FP8
  // [index_heads * index_size, query rank]; FP8 if and only if query_up is
  const Weight* query = nullptr;
  const float* key_gain = nullptr;  // [index_size]
  const float* key_bias = nullptr;  // [index_size]
  float norm_epsilon = 0;
  RotaryPairs pairs = RotaryPairs::kHalves;
  void* cache = nullptr;  // pages * page_size * index_bytes_per_token() bytes

  bool present() const { return key_and_weights != nullptr; }
};

// Everything between a latent layer's first projection and its last. For each token:
// 1. `projected` holds a query part, the latent c, and a key r of rotary_size channels.
// 2. With query_up, the query part is RMS-normalised and multiplied by it, quantised on the way as Quantize
//    does if it takes FP8 input. Either way the result is, for each head, n_h of key_up->columns channels and
//    then q_h of rotary_size.
// 3. c is RMS-normalised, r and each q_h are rotated, and c and r are stored in the cache.
// 4. The indexer, if present, writes `selection`.
// 5. p_h = softmax(scale * ((key_up_h * n_h) . c_j + q_h . r_j)) over the visible positions j: those in the
//    token's row of `selection` if its position is top_k or more, and otherwise all up to its own.
// 6. out_h = value_up_h * the sum of p_hj * c_j
// Cache places beyond a sequence's length hold arbitrary bits. Key and value sizes are multiples of 16.
struct LatentAttention {
  Tensor projected;  // [token_rows, query part + rank + rotary_size]
  LatentShape shape;
  const float* query_gain = nullptr;   // [query rank], with query_up
  const Weight* query_up = nullptr;    // [heads * (key size + rotary_size), query rank], optional
  const float* latent_gain = nullptr;  // [rank]
  float norm_epsilon = 0;
  const Weight* key_up = nullptr;       // an expert for each head: [rank, key size], never FP8
  const Weight* value_up = nullptr;     // likewise: [value size, rank]
  const float* rotary_table = nullptr;  // [context, rotary_size / 2, 2]: cosine then sine
  RotaryPairs pairs = RotaryPairs::kNeighbours;
  float scale = 0;
  void* cache = nullptr;  // pages * page_size * cache_bytes_per_token() bytes
  Indexer indexer;        // optional, and only with top_k and query_up
  // [token_rows, top_k] cache slots in rising order of position, when there is a top_k. Rows of positions
  // below top_k are neither written nor read. A layer with no indexer reads what an earlier one left.
  int32_t* selection = nullptr;
  void* scratch =
      nullptr;  // Backend::scratch_bytes(op) bytes with arbitrary contents, aligned as tensors are
  Tensor out;   // [token_rows, heads * value size], of the activation type or FP8
};

}  // namespace katydid
