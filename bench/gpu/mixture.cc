// Times the mixture-of-experts layer, from router logits to the summed output, at the shapes of a baseline.

#include "backends/cuda/mixture.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "bench/gpu/test_bench.h"

namespace katydid::bench {
namespace {

// BF16 rounds three times on the way. In FP8, sums that differ in their last bits can round to neighbouring
// codes.
constexpr double kBFloat16Tolerance = 0x3p-8;
constexpr double kFloat8Tolerance = 0x1p-5;

struct LayerShape {
  bool float8 = false;
  int32_t hidden = 0;
  int32_t intermediate = 0;  // one rank's share
  int32_t experts = 0;
  int32_t experts_per_token = 0;

  bool operator==(const LayerShape&) const = default;
};

// Tokens take consecutive runs of experts in turn, so that all are used evenly.
std::vector<float> balanced_logits(const LayerShape& shape, int32_t tokens, int64_t first_token) {
  std::vector<float> logits(size_t{1} * tokens * shape.experts);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int32_t choice = 0; choice < shape.experts_per_token; ++choice) {
      const int64_t expert = ((first_token + token) * shape.experts_per_token + choice) % shape.experts;
      logits[token * shape.experts + expert] = 4.0F + 0.125F * static_cast<float>(choice);
    }
  }
  return logits;
}

// The weights of one shape, and the reference's output for one input that goes to the first experts.
class Layer {
 public:
  Layer(TestBench& bench, const LayerShape& shape)
      : bench_(bench),
        shape_(shape),
        runner_(bench.device(), bench.gemm()),
        probe_(bench.random_input(DType::kBFloat16, 1, shape.hidden)) {
    do {
      weights_.push_back({bench.pack(gate_up(shape.experts, weights_.size())),
                          bench.pack(down(shape.experts, weights_.size()))});
    } while (std::ssize(weights_) <
             TestBench::sets_for(weights_[0].gate_up->bytes + weights_[0].down->bytes));
    work_out_expected();
  }

  const LayerShape& shape() const { return shape_; }

  double microseconds(int32_t tokens, const std::string& name) {
    // Each call goes on to other experts, so that a few tokens do not find their weights in L2.
    const int32_t rounds = std::clamp(shape_.experts / (tokens * shape_.experts_per_token), 1, 16);
    const auto sets = static_cast<int32_t>(weights_.size()) * rounds;
    std::vector<OwnedTensor> inputs;
    std::vector<OwnedTensor> logits;
    std::vector<OwnedTensor> outputs;
    for (int32_t set = 0; set < sets; ++set) {
      inputs.push_back(bench_.random_input(DType::kBFloat16, tokens, shape_.hidden));
      outputs.push_back(bench_.output(DType::kBFloat16, tokens, shape_.hidden));
      const Tensor& routed = logits.emplace_back(bench_.output(DType::kFloat32, tokens, shape_.experts));
      bench_.device().copy(routed.data,
                           balanced_logits(shape_, tokens, set / std::ssize(weights_) * tokens).data(),
                           routed.bytes());
    }
    // The last token that goes to the first experts.
    const int32_t probed = (tokens - 1) / shape_.experts * shape_.experts;
    bench_.device().copy(inputs[0].as<uint16_t>() + int64_t{probed} * shape_.hidden, probe_.data,
                         probe_.bytes());

    const auto op_of = [&](int32_t set) {
      const Weights& weights = weights_[set % weights_.size()];
      return layer_op(inputs[set], logits[set], *weights.gate_up, *weights.down, outputs[set]);
    };
    const Buffer scratch = cuda::allocate_device(cuda::MixtureRunner::scratch_bytes(op_of(0)));
    const double time = bench_.microseconds(sets, [&](int32_t call) {
      MixtureOfExperts op = op_of(call % sets);
      op.scratch = scratch.get();
      runner_.run(op, nullptr);
    });
    require_close(bench_.read_row(outputs[0], probed), expected_,
                  shape_.float8 ? kFloat8Tolerance : kBFloat16Tolerance, name);
    return time;
  }

 private:
  struct Weights {
    std::unique_ptr<Weight> gate_up;
    std::unique_ptr<Weight> down;
  };

  HostWeight gate_up(int32_t experts, uint64_t set) const {
    return random_weight(experts, 2 * shape_.intermediate, shape_.hidden, true, shape_.float8, 2 * set);
  }

  HostWeight down(int32_t experts, uint64_t set) const {
    return random_weight(experts, shape_.hidden, shape_.intermediate, false, shape_.float8, 2 * set + 1);
  }

  MixtureOfExperts layer_op(const Tensor& input, const Tensor& logits, const Weight& gate_up,
                            const Weight& down, const Tensor& out) const {
    return {.input = input,
            .router_logits = logits,
            .routing = {.experts_per_token = shape_.experts_per_token, .normalize = true},
            .gate_up = &gate_up,
            .down = &down,
            .out = out};
  }

  // With normalised weights, the experts that are not chosen make no difference, so the reference leaves them
  // out.
  void work_out_expected() {
    const int32_t chosen = shape_.experts_per_token;
    std::vector<float> input = bench_.read_row(probe_, 0);
    std::vector<float> logits = balanced_logits(shape_, 1, 0);
    expected_.resize(shape_.hidden);
    with_reference([&](Backend& reference) {
      const Weights weights{reference.pack(gate_up(chosen, 0)), reference.pack(down(chosen, 0))};
      MixtureOfExperts op = layer_op({input.data(), DType::kFloat32, 1, shape_.hidden},
                                     {logits.data(), DType::kFloat32, 1, chosen}, *weights.gate_up,
                                     *weights.down, {expected_.data(), DType::kFloat32, 1, shape_.hidden});
      const Buffer scratch = reference.allocate(reference.scratch_bytes(op));
      op.scratch = scratch.get();
      reference.run(op);
    });
  }

  TestBench& bench_;
  LayerShape shape_;
  cuda::MixtureRunner runner_;
  OwnedTensor probe_;
  std::vector<Weights> weights_;
  std::vector<float> expected_;
};

LayerShape read_shape(const Baseline& baseline, const Baseline::Row& row) {
  const std::string& type = baseline.text(row, "moe_dtype");
  if (type != "bfloat16" && type != "fp8_block")
    baseline.refuse(row, "moe_dtype must be bfloat16 or fp8_block");
  const LayerShape shape{
      .float8 = type == "fp8_block",
      .hidden = baseline.count(row, "hidden_size"),
      .intermediate = baseline.count(row, "inter_size") / baseline.count(row, "moe_tp_size"),
      .experts = baseline.count(row, "num_experts"),
      .experts_per_token = baseline.count(row, "topk")};
  if (shape.experts > kMaxExperts || shape.experts_per_token > std::min(shape.experts, kMaxExpertsPerToken) ||
      shape.intermediate == 0) {
    baseline.refuse(row, "num_experts, topk or moe_tp_size is too large");
  }
  return shape;
}

double fastest_peer_ms(const Baseline& baseline, const Baseline::Row& row) {
  double fastest = INFINITY;
  for (const std::string& column : baseline.header()) {
    if (!column.ends_with("_ms") || baseline.text(row, column).empty()) continue;
    fastest = std::min(fastest, baseline.number(row, column));
  }
  if (std::isinf(fastest)) baseline.refuse(row, "no column ending in _ms holds a time");
  return fastest;
}

}  // namespace

void benchmark_mixture(const KernelOptions& options) {
  const Baseline baseline(options.baseline);
  const std::vector<Baseline::Row> rows = baseline.rows(options.filter);
  std::vector<std::string> header = baseline.header();
  header.emplace_back("katydid_ms");
  TestBench bench(options, header);
  RatioSummary summary;
  std::optional<Layer> layer;
  int32_t left_out = 0;
  for (Baseline::Row row : rows) {
    if (strcasestr(bench.device().name().c_str(), baseline.text(row, "gpu").c_str()) == nullptr ||
        baseline.text(row, "distribution") != "balanced" || baseline.count(row, "moe_ep_size") != 1) {
      ++left_out;
      continue;
    }
    const LayerShape shape = read_shape(baseline, row);
    const int32_t tokens = baseline.count(row, "num_tokens");
    const double peer = fastest_peer_ms(baseline, row);
    if (!layer || layer->shape() != shape) layer.emplace(bench, shape);
    const std::string group =
        formatted("{} {} x {}", baseline.text(row, "moe_dtype"), shape.hidden, shape.intermediate);
    const std::string name = formatted("{:<24}{:>6} tokens", group, tokens);
    const double ours = layer->microseconds(tokens, name) / 1000;
    row.cells.push_back(formatted("{:.5g}", ours));
    bench.record(row.cells);
    summary.add(group, peer / ours);
    summary.add("all", peer / ours);
    std::puts(formatted("{}{:>10.4f} ms  peer{:>10.4f}  {:.2f}x", name, ours, peer, peer / ours).c_str());
    std::fflush(stdout);
  }
  if (left_out > 0) {
    std::puts(formatted("Left out: {} rows for another GPU, skewed routing or expert parallelism", left_out)
                  .c_str());
  }
  std::fputs(summary.table().c_str(), stdout);
}

}  // namespace katydid::bench
