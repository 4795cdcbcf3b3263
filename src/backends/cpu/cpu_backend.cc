#include "backends/cpu/cpu_backend.h"

#include <algorithm>

#include "backends/cpu/kernels.h"
#include "backends/cpu/latent_attention.h"
#include "backends/cpu/low_rank.h"
#include "backends/cpu/mixture.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/row_sampler.h"
#include "backends/cpu/schedule.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/thread_pool.h"
#include "ops/host/host_backend.h"
#include "ops/op_check.h"

namespace katydid {
namespace {

constexpr int32_t kMaxThreads = 1024;
// Holds a Linear's rearranged inputs: some hundreds of rows of even the widest.
constexpr size_t kTileBytes = size_t{16} << 20;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(InstructionSet instructions, int32_t threads)
      : instructions_(instructions), kernels_(kernels_for(instructions)), pool_(threads) {}

  std::string description() const override {
    return formatted("CPU ({}, {} thread{})", name_of(instructions_), pool_.threads(),
                     pool_.threads() == 1 ? "" : "s");
  }

  std::unique_ptr<Weight> pack(const HostWeight& source) override {
    auto weight = std::make_unique<CpuWeight>();
    describe(source, *weight);
    pack_panels(source, kernels_, pool_, arena_, *weight);
    return weight;
  }

  void repack(const HostWeight& source, Weight& weight) override {
    check_replacement(source, weight);
    pack_panels(source, kernels_, pool_, arena_, static_cast<CpuWeight&>(weight));
  }

  size_t scratch_bytes(const Capacity& capacity) const override {
    return kTileBytes + index_score_bytes(capacity) +
           pool_.threads() * RowSampler::scratch_bytes(capacity.vocabulary);
  }

  size_t scratch_bytes(const MixtureOfExperts& op) const override { return mixture_scratch_bytes(op); }

  size_t scratch_bytes(const LatentAttention& op) const override {
    return latent_scratch_bytes(op, kernels_);
  }

  size_t scratch_bytes(const AddLowRank& op) const override { return low_rank_scratch_bytes(op); }

  void reserve(const Capacity& capacity) override {
    HostBackend::reserve(capacity);
    scratch_ = allocate_huge_pages(scratch_bytes(capacity));
  }

 private:
  Multiplier multiplier() {
    return {kernels_,
            pool_,
            {static_cast<float*>(scratch_.get()), (kTileBytes - kTileOverreadBytes) / sizeof(float)}};
  }

  void compute(const Embed& op) override {
    const int32_t hidden = op.out.columns;
    // Each element of a row lies in another part of its panel, which makes it dearer than most.
    for_each_row(pool_, op.out.rows, int64_t{8} * hidden, [&](int32_t row) {
      float* out = op.out.as<float>() + int64_t{row} * hidden;
      std::fill_n(out, hidden, 0.0F);
      const auto add = [&](const Weight* table, int32_t index) {
        if (table != nullptr) static_cast<const CpuWeight*>(table)->add_row_to(index, out);
      };
      const TokenRow& token = token_rows()[row];
      const int32_t entry = token.token - op.first_token;
      if (entry >= 0 && entry < op.table->rows) add(op.table, entry);
      if (op.scale != 1) std::for_each_n(out, hidden, [&](float& value) { value *= op.scale; });
      add(op.position_table, token.position);
      add(op.type_table, token.type);
    });
  }

  void compute(const AddNorm& op) override {
    for_each_row(pool_, op.out.rows, op.out.columns, [&](int32_t row) { kernels_.add_norm(op, row); });
  }

  void compute(const Linear& op, std::span<const RowGroup> groups) override {
    run_linear(multiplier(), op, groups);
  }

  void compute(const AddLowRank& op, std::span<const int32_t> slots) override {
    run_low_rank(op, slots, kernels_, pool_);
  }

  void compute(const MixtureOfExperts& op) override { run_mixture(multiplier(), op); }

  void compute(const Attention& op) override {
    run_attention(op, group_batch(), group_rows(), capacity().page_size, kernels_, pool_);
  }

  void compute(const LatentAttention& op) override {
    auto* scores = reinterpret_cast<float*>(static_cast<std::byte*>(scratch_.get()) + kTileBytes);
    run_latent_attention(multiplier(), op, group_rows(), capacity(), scores);
  }

  void compute(const GatedDelta& op, std::span<const DeltaSequence> sequences) override {
    run_delta(op, sequences, kernels_, pool_);
  }

  void compute(const Sample& op, StepResult& result) override {
    const int32_t vocabulary = op.logits.columns;
    std::byte* scratch = static_cast<std::byte*>(scratch_.get()) + kTileBytes + index_score_bytes(capacity());
    pool_.run(op.logits.rows, [&](int64_t index, int32_t thread) {
      RowSampler sampler(kernels_, vocabulary, scratch + thread * RowSampler::scratch_bytes(vocabulary));
      const SamplingRow& row = batch().sampling[index];
      result.chosen[index] = sampler.sample(row, slot_of(row), context_of(row),
                                            op.logits.as<float>() + index * vocabulary, result.top[index]);
    });
  }

  InstructionSet instructions_;
  const Kernels kernels_;
  WeightArena arena_;
  std::shared_ptr<void> scratch_;
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  const InstructionSet instructions =
      options.instructions ? *options.instructions : default_instruction_set();
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail("the number of threads must be from 1 to {}, or 0 for every core, not {}", kMaxThreads,
         options.threads);
  }
  return std::make_unique<CpuBackend>(instructions, options.threads > 0 ? options.threads : usable_cores());
}

}  // namespace katydid
