#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/adapter_ops.h"
#include "ops/batch.h"
#include "ops/collective_ops.h"
#include "ops/communicator.h"
#include "ops/expert_ops.h"
#include "ops/latent_ops.h"
#include "ops/ops.h"
#include "ops/recurrent_ops.h"
#include "ops/weight.h"

namespace katydid {

// Memory of a backend, aligned to 256 bytes, with arbitrary contents. Must not outlive its backend.
using Buffer = std::unique_ptr<void, void (*)(void*)>;

struct MemoryInfo {
  size_t total_bytes = 0;
  size_t free_bytes = 0;
};

// The largest step that a backend must be ready for.
struct Capacity {
  int32_t tokens = 0;      // in one step
  int32_t slots = 0;       // also the most sequences in one step; at most `tokens`
  int32_t logit_rows = 0;  // at least `slots`
  int32_t context = 0;     // tokens in one sequence
  int32_t page_size = 0;   // a power of two
  int32_t vocabulary = 0;
  std::vector<AttentionShape> attention_shapes;  // each distinct one
  std::optional<LatentShape> latent_shape;
  int32_t delivered_size = 0;  // the columns of a Deliver
  std::optional<DeltaShape> delta_shape;
  bool window_pages = false;  // whether every sequence brings BatchSequence::window_pages
  int32_t draft_tokens = 0;   // the most that one sequence verifies in a step; at most kMaxDraftTokens
  // A Forward can issue several programs, by StepShape::program: 0 is the model's, and the rest a drafter's.
  int32_t programs = 1;
  int32_t reduced_size = 0;  // the most columns that are summed over ranks; 0 for a model on one rank
  int32_t attention_groups = 1;
  int32_t attention_group = 0;  // the backend's own: all that differs from rank to rank
  int32_t adapter_slots = 0;
};

// Issues one step's ops. Given the same shape it must issue the same ops on the same addresses, since a
// backend may record it once and replay the recording.
using Forward = std::function<void(const StepShape&)>;

// A device that runs ops. One thread at a time may use it, though not always the same thread.
class Backend {
 public:
  virtual ~Backend() = default;

  // At start. Running out of memory throws an Error that gives the size asked for.

  virtual std::string description() const = 0;  // "NVIDIA H200", "CPU (AVX2, 8 threads)"
  virtual bool is_gpu() const = 0;
  virtual DType activation_type() const = 0;
  virtual MemoryInfo memory() const = 0;
  virtual Buffer allocate(size_t bytes) = 0;
  // Both wait for earlier work and for the copy.
  virtual void upload(void* destination, const void* source, size_t bytes) = 0;
  virtual void download(void* destination, const void* source, size_t bytes) = 0;
  // The host memory is not needed after this returns.
  virtual std::unique_ptr<Weight> pack(const HostWeight& weight) = 0;
  // Gives a weight new values at its old addresses, so that recorded steps stay valid. The source is like the
  // first in its shape, in whether it is FP8, and in the layout of its scales. No step may await `collect`.
  virtual void repack(const HostWeight& source, Weight& weight) = 0;
  // The memory that `reserve` and `warm_up` will take.
  virtual size_t scratch_bytes(const Capacity& capacity) const = 0;
  // The size of the op's `scratch`. Reads only the op's sizes and its weights' public fields, and never
  // shrinks as rows grow.
  virtual size_t scratch_bytes(const MixtureOfExperts& op) const = 0;
  virtual size_t scratch_bytes(const LatentAttention& op) const = 0;
  virtual size_t scratch_bytes(const AddLowRank& op) const = 0;
  // Makes this one of several ranks, all of which call it together, before `reserve`. From then on they make
  // the calls from `reserve` to `collect` together too, with the same batches. The communicator must outlive
  // the backend.
  virtual void join(Communicator& ranks) = 0;
  // Comes before any step or op. A later call replaces the earlier one.
  virtual void reserve(const Capacity& capacity) = 0;
  // Lets the backend record `forward` for the shapes that it wants to replay. Leaves the cache untouched.
  virtual void warm_up(const Forward& /*forward*/) {}

  // For each step. None of these allocates device memory.

  // Runs a step, or on a GPU queues it. Steps run in order, and at most two may await `collect`.
  virtual void launch(const Batch& batch, const Forward& forward) = 0;
  // A mask depends on the token before it, which `launch` need not wait for. So a step with masks stops short
  // of sampling until this gives them, end to end. That must come before the next `launch`, with every
  // earlier step collected and the batch still as it was.
  virtual void supply_masks(std::span<const uint32_t> masks) = 0;
  // Waits for the oldest step not yet collected.
  virtual StepResult collect() = 0;

  // Only within a Forward. None of these waits for a GPU.

  virtual void run(const Embed& op) = 0;
  virtual void run(const AddNorm& op) = 0;
  virtual void run(const Quantize& op) = 0;
  virtual void run(const Linear& op) = 0;
  virtual void run(const AddLowRank& op) = 0;
  virtual void run(const GroupedLinear& op) = 0;
  virtual void run(const MixtureOfExperts& op) = 0;
  virtual void run(const Attention& op) = 0;
  virtual void run(const LatentAttention& op) = 0;
  virtual void run(const GatedDelta& op) = 0;
  virtual void run(const CopyRows& op) = 0;
  virtual void run(const GatherLogitRows& op) = 0;
  virtual void run(const AllReduce& op) = 0;
  virtual void run(const AllGather& op) = 0;
  virtual void run(const Sample& op) = 0;
  virtual void run(const Deliver& op) = 0;
};

}  // namespace katydid
