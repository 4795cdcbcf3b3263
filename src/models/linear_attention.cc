#include "models/linear_attention.h"

#include "base/format.h"

namespace katydid {
namespace {

Extent read_head_size(const Config& config, std::string_view key) {
  Extent size = read_extent(config, key, 128);
  if (size.size % 16 != 0 || size.size > 128)
    config.refuse(key, formatted("must be a multiple of 16 up to 128, not {}", size.size));
  return size;
}

// The queries, keys and values of a module that has them one after another.
std::vector<LinearPart> convolved_parts(std::string_view name, const DeltaHeads& heads) {
  return parts_in_turn(name, {heads.key_channels, heads.key_channels, heads.value_channels});
}

std::vector<LinearPart> projected_parts(const DeltaHeads& heads, DeltaInputs inputs) {
  if (inputs == DeltaInputs::kByKeyHead) {
    return parts_in_turn("in_proj_qkvz",
                         {heads.key_channels, heads.key_channels, heads.value_channels, heads.value_channels},
                         heads.key_heads());
  }
  std::vector<LinearPart> parts = convolved_parts("in_proj_qkv", heads);
  parts.push_back({"in_proj_z", heads.value_channels});
  return parts;
}

std::vector<LinearPart> rate_parts(const DeltaHeads& heads, DeltaInputs inputs) {
  if (inputs == DeltaInputs::kApart)
    return {{"in_proj_b", heads.value_heads}, {"in_proj_a", heads.value_heads}};
  return parts_in_turn("in_proj_ba", {heads.value_heads, heads.value_heads}, heads.key_heads());
}

class LinearAttention final : public StatefulSublayer {
 public:
  LinearAttention(const Loader& module, const DeltaHeads& heads, DeltaInputs inputs, const Extent& hidden,
                  double epsilon)
      : shape_{module.local_heads(heads.key_channels), module.local_heads(heads.value_channels),
               heads.key_channels.unit, heads.value_size.size, heads.taps.size},
        projected_(module.linear(projected_parts(heads, inputs), hidden, {.shard = Shard::kHeads})),
        rates_(
            module.linear(rate_parts(heads, inputs), hidden, {.shard = Shard::kHeads, .role = Role::kWide})),
        out_(module.linear({{"out_proj", hidden}}, heads.value_channels, {.shard = Shard::kHeadInput})),
        filter_(module.filter(convolved_parts("conv1d", heads), heads.taps)),
        decay_rate_(module.vector("A_log", heads.value_heads,
                                  {.shard = Shard::kHeads, .coding = Coding::kLogarithm})),
        decay_bias_(module.vector("dt_bias", heads.value_heads, {.shard = Shard::kHeads, .dummy_mean = -3})),
        norm_gain_(module.vector("norm.weight", heads.value_size, {.dummy_mean = 1})),
        epsilon_(static_cast<float>(epsilon)),
        state_(module.recurrent_state(shape_)) {}

  std::vector<const Matrix*> adaptable() const override {
    return {projected_.weight, rates_.weight, out_.weight};
  }

 private:
  // The rates are never FP8.
  DType own_input_type(const Step& step) const override { return step.activation_type(); }

  void forward_own(Step& step, const Tensor& input, const Tensor& out) const override {
    const GatedDelta op{.projected = step.take(input.rows, projected_.weight->outputs()),
                        .rates = step.take(input.rows, 2 * shape_.value_heads, DType::kFloat32),
                        .shape = shape_,
                        .filter = address_of(filter_),
                        .decay_rate = address_of(decay_rate_),
                        .decay_bias = address_of(decay_bias_),
                        .norm_gain = address_of(norm_gain_),
                        .norm_epsilon = epsilon_,
                        .states = step.state(state_),
                        .out = step.take(input.rows, shape_.value_heads * shape_.value_size)};
    project(step, rates_, input, op.rates);
    project(step, projected_, input, op.projected);
    step.run(op);
    project(step, out_, op.out, out);
  }

  DeltaShape shape_;
  Projection projected_;
  Projection rates_;
  Projection out_;
  const Vector* filter_;
  const Vector* decay_rate_;
  const Vector* decay_bias_;
  const Vector* norm_gain_;
  float epsilon_;
  int32_t state_;
};

}  // namespace

DeltaHeads read_delta_heads(const Config& config) {
  const Extent key_heads = read_extent(config, "linear_num_key_heads", 16);
  const Extent value_heads = read_extent(config, "linear_num_value_heads", 32);
  if (value_heads.size % key_heads.size != 0)
    config.refuse("linear_num_value_heads", formatted("must be a multiple of {}", key_heads.origin));
  const Extent taps = read_extent(config, "linear_conv_kernel_dim", 4);
  if (taps.size < 2 || taps.size > 4)
    config.refuse("linear_conv_kernel_dim", formatted("must be from 2 to 4, not {}", taps.size));
  const Extent value_size = read_head_size(config, "linear_value_head_dim");
  return {.key_channels = channels_of(config, key_heads, read_head_size(config, "linear_key_head_dim")),
          .value_channels = channels_of(config, value_heads, value_size),
          .value_heads = value_heads,
          .value_size = value_size,
          .taps = taps};
}

std::unique_ptr<Sublayer> linear_attention(const Loader& module, const DeltaHeads& heads, DeltaInputs inputs,
                                           const Extent& hidden, double epsilon) {
  return std::make_unique<LinearAttention>(module, heads, inputs, hidden, epsilon);
}

}  // namespace katydid
