#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "models/model.h"
#include "models/parameters.h"

namespace katydid {

// One of the checkpoint's linear modules: "<name>.weight" and perhaps "<name>.bias".
struct LinearPart {
  std::string_view name;
  Extent outputs;           // of one section
  int32_t sections = 1;     // for a module that is stored fused, as q, k and v in one
  bool replicated = false;  // whole on every rank, however the other parts' outputs are divided
  RowRuns runs;             // for one that is only some of the module's outputs
};

// The parts of a module whose outputs are `runs` equal groups, each with its share of every part in turn.
std::vector<LinearPart> parts_in_turn(std::string_view name, const std::vector<Extent>& outputs,
                                      int32_t runs = 1);

// What a linear module does, as far as that bears on its precision.
enum class Role : uint8_t {
  kBody,
  kHead,    // FP8 only where a checkpoint has it so
  kRouter,  // likewise, and checkpoints are not expected to, whatever they list
  kWide,    // never FP8, however it is stored
};

struct LinearForm {
  Shard shard = Shard::kReplicated;
  bool bias = false;
  bool gated = false;       // two sections in all: gate, then up
  bool transposed = false;  // stored as [inputs, outputs]
  Role role = Role::kBody;
  const Matrix* same_type_as = nullptr;  // an earlier one, which is FP8 if and only if this is
};

// What each expert's three modules are called.
struct ExpertNames {
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

struct ExpertWeights {
  const Matrix* gate_up = nullptr;
  const Matrix* down = nullptr;
  const Vector* gate_up_bias = nullptr;  // optional
  const Vector* down_bias = nullptr;
};

struct VectorForm {
  Shard shard = Shard::kReplicated;
  Coding coding = Coding::kPlain;
  float dummy_mean = 0;  // as stored
};

struct Projection {
  const Matrix* weight = nullptr;
  const Vector* bias = nullptr;
};

struct Norm {
  NormKind kind = NormKind::kRootMeanSquare;
  const Vector* gain = nullptr;
  const Vector* bias = nullptr;
  float epsilon = 0;
};

// What a family declares its weights and state with, under a prefix of names. It reads no checkpoint and
// takes no memory: what it returns is filled by Parameters::load.
class Loader {
 public:
  // It declares the share of the facts' placement.
  Loader(Parameters& parameters, ModelFacts& facts);

  Loader at(std::string_view name) const;
  // As `at`, for the module that holds everything but the head. Checkpoints may leave its name out.
  Loader body(std::string_view name) const { return body(std::vector{name}); }
  // The first is its usual name, and they may use any of the others.
  Loader body(const std::vector<std::string_view>& names) const;
  // A loader for each of the numbered modules under `name`. The setting `key` counts them, and the
  // checkpoint may hold `unused` more.
  std::vector<Loader> layers(std::string_view name, const Config& config, std::string_view key,
                             int32_t fallback, int32_t unused = 0) const;
  // For the layer that predicts further tokens, if that is wanted.
  std::optional<Loader> for_prediction() const;
  // Lets the checkpoint hold tensors whose names end so: buffers that some versions of a trainer save.
  void ignore(std::string_view ending) const;
  // Lets it hold a module that text does not go through, such as a vision encoder.
  void ignore_module(std::string_view name) const;
  // Lets the checkpoint have `other` in place of `usual` within names.
  void also_named(std::string_view usual, std::string_view other) const;

  // Several modules with the same input become one weight, and so one op.
  Projection linear(const std::vector<LinearPart>& parts, const Extent& inputs, const LinearForm& form) const;
  // Gated MLPs, stored as numbered modules under `name` or fused as its gate_up_proj and down_proj.
  ExpertWeights experts(std::string_view name, const Extent& count, const Extent& intermediate,
                        const Extent& hidden, const ExpertNames& names) const;
  // The same as gpt-oss stores them: fused, with biases, with gates and ups in turn, and either as [inputs,
  // outputs] or in MXFP4.
  ExpertWeights interleaved_experts(std::string_view name, const Extent& count, const Extent& intermediate,
                                    const Extent& hidden) const;
  // The given rows of each of this rank's heads of a linear module, as experts that are never FP8.
  const Matrix* head_experts(const LinearPart& part, const Extent& inputs, const HeadRows& rows) const;
  // `tied_module` is the full name of a linear module that shares the table.
  const Matrix* embedding(std::string_view name, const Extent& rows, const Extent& columns, Shard shard,
                          std::string_view tied_module = {}) const;
  Norm rms_norm(std::string_view name, const Extent& size, double epsilon,
                Coding coding = Coding::kPlain) const;
  Norm layer_norm(std::string_view name, const Extent& size, double epsilon) const;
  // `name` is the tensor's own.
  const Vector* vector(std::string_view name, const Extent& size, const VectorForm& form) const;
  // The [channels, taps] of a convolution that keeps its channels apart.
  const Vector* filter(const std::vector<LinearPart>& channels, const Extent& taps) const;
  // The vector `tensor` of a router, which is added to its experts' scores.
  const Vector* selection_bias(std::string_view router, std::string_view tensor, const Extent& experts) const;
  const RotaryTable* rotary_table(Rope rope) const;

  // How many of these heads this rank computes.
  int32_t local_heads(const Extent& channels) const;
  // Declares a layer's cache of keys and values, and returns its index for Step::state.
  int32_t attention_state(const AttentionShape& shape, int32_t window) const;
  // Those of the cache of the attention module that this loader is at. They stay 1 unless that is FP8.
  const CacheScales* cache_scales() const;
  // As attention_state, for a latent layer's cache, for its indexer's, and for a recurrent layer's state.
  int32_t latent_state(const LatentShape& shape) const;
  int32_t index_state(const LatentShape& shape) const;
  int32_t recurrent_state(const DeltaShape& shape) const;
  // Declares how many of a layer's experts a token uses.
  void route_to(int32_t experts_per_token) const { facts_->experts_per_token = experts_per_token; }
  // Whether a language model needs its head.
  bool generates() const { return facts_->task == Task::kGenerate; }
  bool float8_cache() const { return parameters_->quantization.float8_cache; }

 private:
  Rank rank_for(Shard shard) const;
  // As `at`, with weights divided among the ranks of this rank's expert group.
  Loader at_experts(std::string_view name) const;
  Range own_experts(const Extent& count) const;
  // Takes a matrix with the sources of all the experts, and keeps this rank's.
  Matrix& add_experts(Matrix matrix, const Extent& count) const;
  Source source(std::string_view module, std::string_view tensor, const Extent& rows, Shard row_shard) const;
  Source linear_source(const LinearPart& part, const Extent& inputs, Shard shard) const;
  Matrix& add_matrix(Matrix matrix, Role role) const;
  const Vector* add_vector(std::vector<Source> sources, float dummy_mean, float dummy_spread = 1,
                           Coding coding = Coding::kPlain) const;
  int32_t add_state(const LayerState& state) const;

  Parameters* parameters_;
  ModelFacts* facts_;
  Rank rank_;           // among those that divide an MLP
  std::string prefix_;  // empty, or ends in a dot
  bool predicting_ = false;
};

}  // namespace katydid
