#include "models/loader.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "models/cuts.h"
#include "models/settings.h"
#include "models/stored_codes.h"

namespace katydid {
namespace {

constexpr int32_t kMaxLayers = 1024;

Shard row_shard_of(Shard shard) { return cuts_inputs(shard) ? Shard::kReplicated : shard; }

Rank rank_in_group(const Placement& placement, int32_t groups) {
  const int32_t members = placement.layout.ranks / groups;
  return {placement.rank % members, members};
}

// What --quantization int8 or int4 makes of a weight. The embedding and the head suffer most from four bits,
// so they get eight.
CodeForm codes_at_load(const Quantization& quantization, Role role) {
  if (quantization.bits_at_load == 0 || (role != Role::kBody && role != Role::kHead)) return {};
  const CodeType type =
      quantization.bits_at_load == 4 && role == Role::kBody ? CodeType::kInt4 : CodeType::kInt8;
  return {type, block_of(type)};
}

// Whether the config gives codes to some of a weight's parts and leaves the others in 16 bits, as AWQ
// checkpoints of DeepSeek do with a latent's first projection. Experts are too large to be widened for that.
bool is_partly_coded(const Matrix& matrix, const Quantization& quantization) {
  if (matrix.experts > 1) return false;
  size_t coded = 0;
  for (const Source& source : matrix.sources) {
    const Scheme* scheme = quantization.scheme_of(source.module);
    if (scheme != nullptr && !scheme->codes) return false;
    if (scheme != nullptr) ++coded;
  }
  return coded > 0 && coded < matrix.sources.size();
}

}  // namespace

std::vector<LinearPart> parts_in_turn(std::string_view name, const std::vector<Extent>& outputs,
                                      int32_t runs) {
  std::vector<LinearPart> parts;
  int32_t period = 0;
  for (const Extent& extent : outputs) {
    parts.push_back({.name = name, .outputs = extent, .runs = {.count = runs, .first = period}});
    period += extent.size / runs;
  }
  for (LinearPart& part : parts) part.runs.period = period;
  return parts;
}

Loader::Loader(Parameters& parameters, ModelFacts& facts)
    : parameters_(&parameters), facts_(&facts), rank_(rank_in_group(facts.placement, 1)) {
  parameters.quiet = rank_.index != 0;
}

Loader Loader::at(std::string_view name) const {
  Loader inner = *this;
  inner.prefix_ += formatted("{}.", name);
  return inner;
}

Loader Loader::body(const std::vector<std::string_view>& names) const {
  for (const std::string_view name : names) parameters_->body_prefixes.push_back(at(name).prefix_);
  return at(names.front());
}

std::vector<Loader> Loader::layers(std::string_view name, const Config& config, std::string_view key,
                                   int32_t fallback, int32_t unused) const {
  const Extent count = read_extent(config, key, fallback);
  if (count.size > kMaxLayers) config.refuse(key, formatted("must be at most {}", kMaxLayers));
  const Loader stack = at(name);
  parameters_->stacks.push_back({stack.prefix_, count, config.is_overridden(key), unused});
  std::vector<Loader> loaders;
  loaders.reserve(count.size);
  for (int32_t index = 0; index < count.size; ++index) loaders.push_back(stack.at(std::to_string(index)));
  return loaders;
}

std::optional<Loader> Loader::for_prediction() const {
  if (!parameters_->with_prediction) return std::nullopt;
  Loader inner = *this;
  inner.predicting_ = true;
  return inner;
}

void Loader::ignore(std::string_view ending) const { parameters_->ignored_endings.emplace_back(ending); }

void Loader::ignore_module(std::string_view name) const {
  parameters_->ignored_prefixes.push_back(at(name).prefix_);
}

void Loader::also_named(std::string_view usual, std::string_view other) const {
  parameters_->other_names.emplace_back(usual, other);
}

Projection Loader::linear(const std::vector<LinearPart>& parts, const Extent& inputs,
                          const LinearForm& form) const {
  const bool by_input = cuts_inputs(form.shard);
  std::vector<Source> weights;
  std::vector<Source> biases;
  for (const LinearPart& part : parts) {
    const Shard shard = part.replicated ? Shard::kReplicated : form.shard;
    weights.emplace_back(linear_source(part, inputs, shard)).transposed = form.transposed;
    biases.emplace_back(source(part.name, "bias", part.outputs, row_shard_of(shard))).sections =
        part.sections;
    biases.back().runs = part.runs;
  }
  const Matrix& matrix = add_matrix({.sources = std::move(weights),
                                     .gated = form.gated,
                                     .feeds_residual = by_input,
                                     .same_type_as = form.same_type_as},
                                    form.role);
  if (!form.bias) return {&matrix};
  const Vector* bias = add_vector(std::move(biases), 0);
  // The ranks' partial sums will be added together, so only one of them may include the bias.
  return {&matrix, by_input && rank_for(form.shard).index != 0 ? nullptr : bias};
}

ExpertWeights Loader::experts(std::string_view name, const Extent& count, const Extent& intermediate,
                              const Extent& hidden, const ExpertNames& names) const {
  const Loader all = at_experts(name);
  Matrix gate_up{.gated = true, .experts = count.size};
  Matrix down{.experts = count.size, .feeds_residual = true};
  for (int32_t index = 0; index < count.size; ++index) {
    const Loader expert = all.at(std::to_string(index));
    for (const int32_t part : {0, 1}) {
      const LinearPart module{part == 0 ? names.gate : names.up, intermediate};
      gate_up.sources.emplace_back(expert.linear_source(module, hidden, Shard::kOutput)).fused = {
          all.prefix_ + "gate_up_proj", index, count.size, part, 2};
    }
    down.sources.emplace_back(expert.linear_source({names.down, hidden}, intermediate, Shard::kInput))
        .fused = {all.prefix_ + "down_proj", index, count.size};
  }
  const Matrix* first = down.same_type_as = &add_experts(std::move(gate_up), count);
  return {first, &add_experts(std::move(down), count)};
}

ExpertWeights Loader::interleaved_experts(std::string_view name, const Extent& count,
                                          const Extent& intermediate, const Extent& hidden) const {
  const Loader all = at_experts(name);
  const bool float4 = parameters_->quantization.float4();
  for (const Extent* inputs : {&hidden, &intermediate}) {
    if (float4 && inputs->size % kFloat4Block != 0)
      fail("{}: {} must be a multiple of {} for mxfp4", parameters_->config_source, inputs->origin,
           kFloat4Block);
  }
  const auto stack = [&](std::string_view tensor, int32_t parts, const Extent& outputs, const Extent& inputs,
                         Shard shard) {
    Matrix matrix{.gated = parts == 2,
                  .experts = count.size,
                  .feeds_residual = shard == Shard::kInput,
                  .float4 = float4};
    for (int32_t index = 0; index < count.size * parts; ++index) {
      Source& source = matrix.sources.emplace_back(all.linear_source({tensor, outputs}, inputs, shard));
      source.fused = {source.module, index / parts, count.size, index % parts, parts, true};
      source.name = formatted("{}[{}]", source.module, index);
      source.transposed = true;
    }
    return &add_experts(std::move(matrix), count);
  };
  const auto biases = [&](std::string_view tensor, const Extent& outputs, Shard shard, Coding coding) {
    Source all_biases = source(name, tensor, count, Shard::kReplicated);
    all_biases.columns = outputs;
    all_biases.kept_rows = own_experts(count);
    all_biases.kept_columns = share_of(outputs, shard, all.rank_);
    return add_vector({std::move(all_biases)}, 0, 1, coding);
  };
  ExpertWeights weights{
      stack("gate_up_proj", 2, intermediate, hidden, Shard::kOutput),
      stack("down_proj", 1, hidden, intermediate, Shard::kInput),
      biases("gate_up_proj_bias", {2 * intermediate.size, "twice " + intermediate.origin, 2}, Shard::kOutput,
             Coding::kInterleaved),
      biases("down_proj_bias", hidden, Shard::kReplicated, Coding::kPlain)};
  if (all.rank_.index != 0) weights.down_bias = nullptr;
  return weights;
}

const Matrix* Loader::head_experts(const LinearPart& part, const Extent& inputs, const HeadRows& rows) const {
  return &add_matrix({.sources = {linear_source(part, inputs, Shard::kHeads)},
                      .experts = local_heads(part.outputs),
                      .head_rows = rows},
                     Role::kWide);
}

const Matrix* Loader::embedding(std::string_view name, const Extent& rows, const Extent& columns, Shard shard,
                                std::string_view tied_module) const {
  Source table = source(name, "weight", rows, shard);
  table.columns = columns;
  table.kept_columns = {0, columns.size};
  if (!tied_module.empty()) table.tied_name = formatted("{}.weight", tied_module);
  const CodeForm codes =
      shard == Shard::kVocabulary ? codes_at_load(parameters_->quantization, Role::kHead) : CodeForm{};
  return &parameters_->matrices.emplace_back(Matrix{.sources = {std::move(table)}, .codes = codes});
}

Norm Loader::rms_norm(std::string_view name, const Extent& size, double epsilon, Coding coding) const {
  const VectorForm form{.coding = coding, .dummy_mean = coding == Coding::kLessOne ? 0.0F : 1.0F};
  return {.gain = at(name).vector("weight", size, form), .epsilon = static_cast<float>(epsilon)};
}

Norm Loader::layer_norm(std::string_view name, const Extent& size, double epsilon) const {
  Norm norm = rms_norm(name, size, epsilon);
  norm.kind = NormKind::kLayer;
  norm.bias = add_vector({source(name, "bias", size, Shard::kReplicated)}, 0);
  return norm;
}

const Vector* Loader::vector(std::string_view name, const Extent& size, const VectorForm& form) const {
  const Source values{.name = formatted("{}{}", prefix_, name),
                      .rows = size,
                      .kept_rows = share_of(size, form.shard, rank_for(form.shard))};
  return add_vector({values}, form.dummy_mean, 1, form.coding);
}

const Vector* Loader::filter(const std::vector<LinearPart>& channels, const Extent& taps) const {
  std::vector<Source> sources;
  for (const LinearPart& part : channels) {
    Source& weight = sources.emplace_back(linear_source(part, taps, Shard::kHeads));
    weight.module.clear();
    weight.convolution = true;
  }
  return add_vector(std::move(sources), 0);
}

const Vector* Loader::selection_bias(std::string_view router, std::string_view tensor,
                                     const Extent& experts) const {
  // A trained bias evens out the experts' load, and a random one would skew it.
  return add_vector({source(router, tensor, experts, Shard::kReplicated)}, 0, 0);
}

const RotaryTable* Loader::rotary_table(Rope rope) const {
  if (!rope.long_frequencies.empty())
    facts_->default_context = std::min(rope.short_context, rope.context_limit);
  return &parameters_->rotary_tables.emplace_back(RotaryTable{{}, std::move(rope)});
}

int32_t Loader::local_heads(const Extent& channels) const {
  return share_of(channels, Shard::kHeads, rank_for(Shard::kHeads)).size / channels.unit;
}

int32_t Loader::attention_state(const AttentionShape& shape, int32_t window) const {
  std::vector<AttentionShape>& shapes = facts_->attention_shapes;
  if (std::find(shapes.begin(), shapes.end(), shape) == shapes.end()) shapes.push_back(shape);
  return add_state({.kind = window > 0 ? StateKind::kSlidingWindow : StateKind::kPagedKeyValue,
                    .bytes_per_token = shape.cache_bytes_per_token(),
                    .window = window});
}

const CacheScales* Loader::cache_scales() const {
  static constexpr CacheScales kUnscaled;
  return float8_cache() ? &parameters_->float8_caches.emplace_back(Float8Cache{prefix_}).scales : &kUnscaled;
}

int32_t Loader::latent_state(const LatentShape& shape) const {
  facts_->latent_shape = shape;
  return add_state({.kind = StateKind::kLatent, .bytes_per_token = shape.cache_bytes_per_token()});
}

int32_t Loader::index_state(const LatentShape& shape) const {
  return add_state({.kind = StateKind::kIndex, .bytes_per_token = shape.index_bytes_per_token()});
}

int32_t Loader::recurrent_state(const DeltaShape& shape) const {
  facts_->delta_shape = shape;
  return add_state({.kind = StateKind::kRecurrent});
}

int32_t Loader::add_state(const LayerState& state) const {
  facts_->states.push_back(state);
  return static_cast<int32_t>(facts_->states.size()) - 1;
}

Rank Loader::rank_for(Shard shard) const {
  if (shard == Shard::kReplicated) return {};
  if (shard != Shard::kHeads && shard != Shard::kHeadInput) return rank_;
  return rank_in_group(facts_->placement, facts_->placement.layout.attention_groups);
}

Loader Loader::at_experts(std::string_view name) const {
  Loader inner = at(name);
  inner.rank_ = rank_in_group(facts_->placement, facts_->placement.layout.expert_groups);
  return inner;
}

Range Loader::own_experts(const Extent& count) const {
  const int32_t groups = facts_->placement.layout.expert_groups;
  if (count.size % groups != 0) refuse_layout("{} cannot be divided into {} groups", count.origin, groups);
  return {count.size / groups * facts_->placement.expert_group(), count.size / groups};
}

Matrix& Loader::add_experts(Matrix matrix, const Extent& count) const {
  const Range own = own_experts(count);
  // The first of all the experts settles the form, so that every rank plans the same.
  Matrix& added = add_matrix(std::move(matrix), Role::kBody);
  if (added.reordered) {
    fail("{}: act-order (desc_act or actorder) is not supported for experts, each of which has its own order",
         parameters_->config_source);
  }
  const int64_t parts = std::ssize(added.sources) / count.size;
  added.elsewhere = std::move(added.sources);
  const auto first = added.elsewhere.begin() + own.first * parts;
  const auto end = first + own.size * parts;
  added.sources.assign(std::make_move_iterator(first), std::make_move_iterator(end));
  added.elsewhere.erase(first, end);
  added.elsewhere.shrink_to_fit();
  added.routed_experts = count.size;
  added.first_expert = own.first;
  added.experts = own.size;
  return added;
}

Source Loader::source(std::string_view module, std::string_view tensor, const Extent& rows,
                      Shard row_shard) const {
  return {.name = formatted("{}{}.{}", prefix_, module, tensor),
          .rows = rows,
          .kept_rows = share_of(rows, row_shard, rank_for(row_shard)),
          .shard = row_shard,
          .ranks = rank_for(row_shard).count};
}

Source Loader::linear_source(const LinearPart& part, const Extent& inputs, Shard shard) const {
  Source weight = source(part.name, "weight", part.outputs, row_shard_of(shard));
  weight.module = formatted("{}{}", prefix_, part.name);
  weight.sections = part.sections;
  weight.runs = part.runs;
  weight.columns = inputs;
  weight.kept_columns = share_of(inputs, cuts_inputs(shard) ? shard : Shard::kReplicated, rank_for(shard));
  weight.shard = shard;
  weight.ranks = rank_for(shard).count;
  return weight;
}

Matrix& Loader::add_matrix(Matrix matrix, Role role) const {
  const Quantization& quantization = parameters_->quantization;
  const Source& first = matrix.sources.front();
  if (is_partly_coded(matrix, quantization) || is_widened_for_cut(matrix, *parameters_)) role = Role::kWide;
  matrix.predicts = predicting_;
  matrix.codes = codes_at_load(quantization, role);
  if (const Scheme* scheme = quantization.scheme_of(first.module);
      scheme != nullptr && scheme->codes && (role == Role::kBody || role == Role::kHead)) {
    matrix.codes = code_form_of(*scheme->codes, first.columns->size, first.kept_columns.size);
    matrix.reordered = scheme->codes->reordered && !cuts_scattered_groups(matrix, quantization);
  }
  if (role == Role::kWide) {
    matrix.never_float8 = true;
  } else if (matrix.same_type_as != nullptr) {
    matrix.float8 = matrix.same_type_as->float8;
  } else if (quantization.at_load) {
    if (role == Role::kBody) matrix.float8 = ScaleLayout::kBlock;
  } else if (role != Role::kRouter && !first.transposed) {
    matrix.float8 = quantization.layout_of(first.module);
  }
  check_cuts(matrix, quantization);
  if (matrix.reordered && matrix.columns() % 8 != 0)
    fail("{}: {} must be a multiple of 8 for act-order", parameters_->config_source, first.columns->origin);
  return parameters_->matrices.emplace_back(std::move(matrix));
}

const Vector* Loader::add_vector(std::vector<Source> sources, float dummy_mean, float dummy_spread,
                                 Coding coding) const {
  return &parameters_->vectors.emplace_back(Vector{{}, std::move(sources), dummy_mean, dummy_spread, coding});
}

}  // namespace katydid
