// Times single kernels at the shapes of a baseline.

#include <algorithm>
#include <cstdio>
#include <optional>
#include <set>

#include "backends/cuda/hopper/gemm.h"
#include "backends/cuda/portable/rows.h"
#include "base/error.h"
#include "bench/gpu/attention.h"
#include "bench/gpu/gemm_case.h"
#include "bench/gpu/index_scores.h"
#include "bench/gpu/latent_heads.h"
#include "bench/gpu/test_bench.h"

namespace katydid::bench {
namespace {

std::string summary_group(const std::string& op, const GemmCase& shape) {
  if (shape.groups > 0 || shape.heads > 0) return op;
  const int32_t few = shape.float8 ? 128 : 64;
  return formatted("{}, m {} {}", op, shape.tokens <= few ? "<=" : ">", few);
}

// The data for one case, and the reference's answers for a sample of the first set's outputs.
class GemmTrial {
 public:
  GemmTrial(TestBench& bench, const GemmCase& shape) : bench_(bench), shape_(shape) {
    const int32_t experts = std::max({shape.groups, shape.heads, 1});
    const cuda::Gemm sizes = outline(shape);
    std::vector<RowGroup> groups;
    groups.reserve(experts);
    for (int32_t group = 0; group < experts; ++group)
      groups.push_back({group, group * shape.group_stride, shape.tokens});
    groups_ = cuda::allocate_device(groups.size() * sizeof(RowGroup));
    bench.device().copy(groups_.get(), groups.data(), groups.size() * sizeof(RowGroup));

    do {
      HostWeight weight =
          random_weight(experts, shape.rows, shape.columns, shape.gated, shape.float8, sets_.size());
      for (HostMatrix& part : weight.parts) part.float4 = shape.float4;
      weight.round_to = shape.codes;
      Set& set = sets_.emplace_back(Set{
          bench.pack(weight), bench.random_input(sizes.input.type, sizes.input.rows, sizes.input.columns)});
      set.out = bench.output(sizes.out.type, sizes.out.rows, sizes.out.columns);
      if (sets_.size() == 1) work_out_samples(weight);
    } while (std::ssize(sets_) < TestBench::sets_for(sets_[0].weight->bytes + sets_[0].input.bytes()));
  }

  cuda::Gemm gemm(int32_t call) const {
    const Set& set = sets_[call % sets_.size()];
    cuda::Gemm gemm = outline(shape_);
    gemm.input = set.input;
    gemm.weights = set.weight->matrices;
    gemm.out = set.out;
    if (gemm.grouped()) gemm.grouping.groups = static_cast<const RowGroup*>(groups_.get());
    return gemm;
  }

  double microseconds(const std::string& name, const std::function<void(const cuda::Gemm&)>& run,
                      bool briefly) const {
    const Tensor& out = sets_[0].out;
    bench_.poison(out);
    const double time =
        bench_.microseconds(std::ssize(sets_), [&](int32_t call) { run(gemm(call)); }, briefly);
    for (const Expected& sample : samples_) {
      const std::vector<float> actual = bench_.read_row(out, sample.token);
      require_close(std::span(actual).subspan(sample.first_output), sample.outputs,
                    out.type == DType::kFloat8 ? kRoundedToFloat8 : kRoundedToBFloat16, name);
    }
    return time;
  }

 private:
  struct Set {
    std::unique_ptr<cuda::PackedWeight> weight;
    OwnedTensor input;
    OwnedTensor out;
  };

  struct Expected {
    int32_t token;
    int32_t first_output;
    std::vector<float> outputs;
  };

  Activation activation() const { return shape_.gated ? Activation::kSilu : Activation::kNone; }

  // The far corner, where edges are, and two places at random. Each is one token by one scale block of
  // outputs.
  void work_out_samples(const HostWeight& whole) {
    const int32_t outputs = sets_[0].weight->outputs();
    for (uint64_t sample = 0; sample < 3; ++sample) {
      const auto pick = [&](uint64_t axis, int32_t count) {
        return sample == 0 ? count - 1 : static_cast<int32_t>(random_bits(sample, axis) % count);
      };
      const int32_t expert = pick(0, whole.experts);
      const int32_t head = shape_.heads > 0 ? expert : 0;
      Expected expected{(expert - head) * shape_.group_stride + pick(1, shape_.tokens),
                        pick(2, divide_up(outputs, kScaleBlock)) * kScaleBlock};
      expected.outputs.resize(std::min(kScaleBlock, outputs - expected.first_output));
      HostWeight slice{.gated = whole.gated, .quantize = whole.quantize, .round_to = whole.round_to};
      const size_t parts = whole.parts.size() / whole.experts;
      for (HostMatrix part : std::span(whole.parts).subspan(expert * parts, parts)) {
        part.first_index = expected.first_output * part.row_stride;
        part.rows = static_cast<int32_t>(expected.outputs.size());
        slice.parts.push_back(part);
      }
      std::vector<float> input = bench_.read_row(sets_[0].input, expected.token);
      with_reference([&](Backend& reference) {
        const std::unique_ptr<Weight> weight = reference.pack(slice);
        reference.run(
            Linear{{input.data() + ptrdiff_t{head} * shape_.columns, DType::kFloat32, 1, shape_.columns},
                   weight.get(),
                   nullptr,
                   activation(),
                   {expected.outputs.data(), DType::kFloat32, 1, weight->outputs()}});
      });
      expected.first_output += head * outputs;
      samples_.push_back(std::move(expected));
    }
  }

  TestBench& bench_;
  GemmCase shape_;
  Buffer groups_{nullptr, nullptr};
  std::vector<Set> sets_;
  std::vector<Expected> samples_;
};

void time_all_tilings(TestBench& bench, const GemmTrial& trial, const std::string& op,
                      const std::string& shape) {
  if (!bench.device().hopper()) fail("--all-tilings is for the Hopper kernels");
  if constexpr (KATYDID_HOPPER) {
    const cuda::hopper::Machine machine(bench.device());
    std::string facts =
        formatted("bytes_per_microsecond={}", static_cast<int32_t>(machine.bytes_per_microsecond));
    for (int32_t cluster = 1; cluster <= cuda::kMostSplits; ++cluster)
      facts += formatted(" cluster{}={}", cluster, machine.resident_blocks[cluster]);
    const OwnedTensor small = bench.output(DType::kBFloat16, 1, kScaleBlock);
    for (const cuda::hopper::Tiling& tiling : cuda::hopper::possible_tilings(machine, trial.gemm(0))) {
      // Calls in a row overlap each other, which hides what few blocks cost where a norm comes between.
      const auto time = [&](bool apart) {
        const auto run = [&](const cuda::Gemm& gemm) {
          cuda::hopper::run_gemm(bench.device(), gemm, tiling);
          if (apart) cuda::portable::run_convert(bench.device(), small, small);
        };
        return formatted("{:.2f}",
                         trial.microseconds(formatted("{} {} {}", op, shape, tiling.name()), run, true));
      };
      bench.record({op, shape, time(false), time(true), tiling.name(), facts});
    }
  }
}

// The microseconds of a row of attention or the indexer, or nothing for any other op.
std::optional<double> time_attention_op(TestBench& bench, const Baseline& baseline, const Baseline::Row& row,
                                        const std::string& name) {
  const std::string& op = baseline.text(row, "op");
  const auto size = [&](const std::string& key) { return size_in(baseline, row, key); };
  if (op == "indexer_logits" || op == "indexer_topk") {
    const IndexCase shape{size("batch"), size("context"), size("heads")};
    return (op == "indexer_logits" ? time_index_scores : time_index_top_k)(bench, shape, name);
  }
  if (op == "gqa_decode" || op == "gqa_prefill") {
    const auto has = [&](const std::string& key) { return baseline.sizes(row, "shape").contains(key); };
    const int32_t all_queries = op == "gqa_decode" ? 1 : size("context");
    return time_attention(bench,
                          {.batch = size("batch"),
                           .context = size("context"),
                           .queries = has("queries") ? size("queries") : all_queries,
                           .shape = {size("heads"), size("kv_heads"), size("dim"), has("fp8")},
                           .deterministic = has("deterministic")},
                          name);
  }
  const bool prefill = op == "sparse_mla_prefill_bf16";
  if (!prefill && op != "mla_decode_bf16" && op != "sparse_mla_decode_fp8") return std::nullopt;
  return time_latent_heads(bench,
                           {.batch = prefill ? 1 : size("batch"),
                            .queries = prefill ? size("queries") : 1,
                            .context = size("context"),
                            .heads = size("heads"),
                            .top_k = op.starts_with("sparse") ? size("topk") : 0,
                            .float8_cache = op.ends_with("fp8")},
                           name);
}

}  // namespace

void benchmark_kernels(const KernelOptions& options) {
  const Baseline baseline(options.baseline);
  const std::vector<Baseline::Row> rows = baseline.rows(options.filter);
  std::vector<std::string> header = {"op", "shape", "us"};
  if (options.all_tilings) header.insert(header.end(), {"apart_us", "tiling", "machine"});
  TestBench bench(options, header);
  RatioSummary summary;
  std::set<std::string> unknown;
  for (const Baseline::Row& row : rows) {
    const std::string& op = baseline.text(row, "op");
    const std::string& shape = baseline.text(row, "shape");
    const std::string name = formatted("{} {}", op, shape);
    const std::optional<GemmCase> gemm_case = read_case(baseline, row);
    std::optional<double> ours;
    if (gemm_case) {
      const GemmTrial trial(bench, *gemm_case);
      ours = trial.microseconds(name, [&](const cuda::Gemm& gemm) { bench.gemm().run(gemm); }, false);
      if (options.all_tilings) time_all_tilings(bench, trial, op, shape);
    } else if (options.all_tilings) {
      continue;
    } else {
      ours = time_attention_op(bench, baseline, row, name);
    }
    if (!ours) {
      unknown.insert(op);
      continue;
    }
    const double peer = baseline.number(row, "us");
    if (!options.all_tilings) bench.record({op, shape, formatted("{:.2f}", *ours)});
    summary.add(gemm_case ? summary_group(op, *gemm_case) : op, peer / *ours);
    std::puts(
        formatted("{:<24}{:<48}{:>9.1f} us  peer{:>9.1f}  {:.2f}x", op, shape, *ours, peer, peer / *ours)
            .c_str());
    std::fflush(stdout);
  }
  for (const std::string& op : unknown)
    std::puts(formatted("Left out: there is no benchmark of {}", op).c_str());
  std::fputs(summary.table().c_str(), stdout);
}

}  // namespace katydid::bench
