#pragma once

// The backend's kernels, on the tensors and streams of another program. docs/ops.md is their contract. Each
// checks its arguments, queues its work and returns; none reads device memory.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cuda/library/argument.h"

namespace katydid::cuda::library {

class Caller {
 public:
  virtual ~Caller() = default;

  virtual int32_t device() const = 0;
  virtual void* stream() const = 0;
  // Whether workspace() would have to allocate, which memory that we keep for the stream can spare it.
  virtual bool allocates_workspace() const = 0;
  // Asked at most once. The memory starts on 16 bytes and holds anything, and what this call queues has it to
  // itself.
  virtual void* workspace(size_t bytes) = 0;
};

// BF16 values, or FP8 ones with their scales.
struct Operand {
  Argument values;
  Argument scales;
};

void quantize(Caller& caller, const Argument& input, const Operand& out, bool power_of_two_scales);

struct Product {
  Operand input;
  Operand weights;
  Argument out;
  // At most one of these makes it a grouped product.
  Argument m_indices;
  Argument masked_m;
  std::optional<int64_t> expected_m;
};

void multiply(Caller& caller, const Product& op);

struct Mixture {
  Argument input;
  Operand gate_up;
  Operand down;
  Argument topk_ids;
  Argument topk_weights;
  Argument out;
};

void mix_experts(Caller& caller, const Mixture& op);

// Whose tokens a tensor's rows are, and where their keys lie.
struct PagedBatch {
  Argument block_table;
  Argument cache_seqlens;
  Argument cu_seqlens_q;  // optional
};

struct PagedAttention {
  Argument queries;
  Argument keys;
  Argument values;
  PagedBatch batch;
  Argument out;
  std::optional<double> softmax_scale;
  std::optional<int64_t> window;
  Argument sinks;  // optional
  double key_scale = 1;
  double value_scale = 1;
};

void attend(Caller& caller, const PagedAttention& op);

struct LatentQueries {
  Argument queries;
  Argument cache;
  Argument out;
  double softmax_scale = 0;
};

void attend_to_latents(Caller& caller, const LatentQueries& op, const PagedBatch& batch);
void attend_to_chosen_latents(Caller& caller, const LatentQueries& op, const Argument& indices);

struct IndexQueries {
  Argument queries;
  Argument weights;
  Argument cache;
  PagedBatch batch;
  Argument out;
};

void score_keys(Caller& caller, const IndexQueries& op);

struct KeyChoice {
  Argument scores;
  PagedBatch batch;  // whose block table is optional
  int64_t page_size = 0;
  Argument out;
};

void choose_keys(Caller& caller, const KeyChoice& op);

// A tensor with a value for each row, or else one number for all.
struct Setting {
  Argument values;
  double number = 0;
};

struct Sampling {
  Argument logits;
  Argument seeds;
  Setting positions;
  Setting temperature;
  Setting top_k;
  Setting top_p;
  Setting min_p;
  Argument out;
};

void sample(Caller& caller, const Sampling& op);

}  // namespace katydid::cuda::library
