#include "models/experts.h"

#include <utility>

#include "base/format.h"

namespace katydid {
namespace {

Tensor logits_of(Step& step, const Projection& projection, const Tensor& input) {
  const Tensor logits = step.take(input.rows, projection.weight->outputs(), DType::kFloat32);
  project(step, projection, input, logits);
  return logits;
}

class Mixture final : public Sublayer {
 public:
  explicit Mixture(MixtureParts parts) : parts_(std::move(parts)) {}

  DType input_type(const Step& step) const override { return step.activation_type(); }

  std::vector<const Matrix*> adaptable() const override {
    return parts_.shared ? parts_.shared->network->adaptable() : std::vector<const Matrix*>();
  }

  void forward(Step& step, const Tensor& input, const Tensor& out) const override {
    const Weight gate_up = step.outline(*parts_.experts.gate_up);
    const Weight down = step.outline(*parts_.experts.down);
    MixtureOfExperts op{.input = input,
                        .router_logits = logits_of(step, parts_.router, input),
                        .routing = parts_.routing,
                        .gate_up = &gate_up,
                        .down = &down,
                        .activation = parts_.activation,
                        .out = out,
                        .gate_up_bias = address_of(parts_.experts.gate_up_bias),
                        .down_bias = address_of(parts_.experts.down_bias),
                        .first_expert = parts_.experts.down->first_expert};
    op.routing.selection_bias = address_of(parts_.selection_bias);
    if (parts_.shared) {
      if (parts_.shared->gate.weight != nullptr) op.shared_gate = logits_of(step, parts_.shared->gate, input);
      op.shared_output = step.take(input.rows, input.columns);
      const Step::Scratch scratch(step);
      parts_.shared->network->forward(step, input, op.shared_output);
    }
    op.scratch = step.take_scratch(op);
    op.gate_up = parts_.experts.gate_up->packed.get();
    op.down = parts_.experts.down->packed.get();
    step.run(op);
  }

 private:
  MixtureParts parts_;
};

}  // namespace

std::string_view expert_count_key(const Config& config) {
  constexpr std::string_view kLocal = "num_local_experts";
  return config.has(kLocal) && !config.is_overridden("num_experts") ? kLocal : "num_experts";
}

ExpertSettings read_expert_settings(const Config& config, std::string_view count_key, int32_t default_count,
                                    int32_t default_per_token) {
  constexpr std::string_view kPerToken = "num_experts_per_tok";
  const Extent count = read_extent(config, count_key, default_count);
  if (count.size > kMaxExperts) config.refuse(count_key, formatted("must be at most {}", kMaxExperts));
  const int32_t per_token = config.size(kPerToken, default_per_token);
  if (per_token > kMaxExpertsPerToken)
    config.refuse(kPerToken, formatted("must be at most {}", kMaxExpertsPerToken));
  if (per_token > count.size)
    config.refuse(kPerToken, formatted("is {}, which is more than {}", per_token, count.origin));
  return {.count = count, .routing = {.experts_per_token = per_token}};
}

void read_expert_groups(const Config& config, int32_t default_groups, int32_t default_kept,
                        ExpertSettings& settings) {
  Routing& routing = settings.routing;
  routing.groups = config.size("n_group", default_groups);
  routing.kept_groups = config.size("topk_group", default_kept);
  const int32_t members = settings.count.size / routing.groups;
  if (routing.groups > kMaxExpertGroups)
    config.refuse("n_group", formatted("must be at most {}", kMaxExpertGroups));
  if (settings.count.size % routing.groups != 0)
    config.refuse("n_group",
                  formatted("is {}, which does not divide {}", routing.groups, settings.count.origin));
  if (routing.score == RouterScore::kSigmoid && routing.groups > 1 && members < 2)
    config.refuse("n_group", "must leave at least two experts in a group");
  if (routing.kept_groups > routing.groups)
    config.refuse("topk_group", formatted("is {}, which is more than n_group", routing.kept_groups));
  if (routing.kept_groups * members < routing.experts_per_token)
    config.refuse("topk_group", "keeps fewer experts than num_experts_per_tok");
}

MixtureParts routed_experts(const Loader& module, const ExpertSettings& settings, const Extent& hidden,
                            Activation activation, const ExpertNames& names) {
  module.route_to(settings.routing.experts_per_token);
  return {.router = module.linear({{"gate", settings.count}}, hidden, {.role = Role::kRouter}),
          .routing = settings.routing,
          .experts = module.experts("experts", settings.count, settings.intermediate, hidden, names),
          .activation = activation};
}

std::unique_ptr<Sublayer> mixture_of_experts(MixtureParts parts) {
  return std::make_unique<Mixture>(std::move(parts));
}

}  // namespace katydid
