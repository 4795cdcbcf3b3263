#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/layer_state.h"
#include "base/placement.h"
#include "katydid/engine.h"
#include "models/drafts/draft_facts.h"
#include "models/pooling.h"
#include "ops/backend.h"

namespace katydid {

class AdapterSlots;
class Config;
class DraftNetwork;
class Safetensors;
class Step;
struct AdapterRoom;
struct Decoder;
struct DraftSource;
struct Parameters;
struct Quantization;

// What the config alone says of a model.
struct ModelFacts {
  std::string architecture;  // "LlamaForCausalLM"
  std::string model_type;    // "llama"
  // Heads, states and weights below are this rank's share. Only that of the vocabulary differs between ranks.
  Placement placement;
  int32_t hidden = 0;  // the widest residual stream, a draft network's included
  int32_t vocabulary = 0;
  int32_t context_limit = 0;      // the longest sequence that the config promises
  bool context_is_fixed = false;  // positions are learned, so `load` refuses a longer context
  std::optional<int32_t>
      default_context;  // where a longer context would change the answers of short sequences
  std::vector<AttentionShape> attention_shapes;  // each distinct one
  std::optional<LatentShape> latent_shape;
  std::optional<DeltaShape> delta_shape;
  // In the order of the layers, each of which may keep several. A recurrent state's size is without drafts.
  std::vector<LayerState> states;
  std::optional<DraftFacts> draft;  // its shapes and states are among those above

  int32_t adapter_slots = 0;
  int32_t experts_per_token = 0;
  // The weights that each token of a step is multiplied by, and the part of those that is to be FP8.
  int64_t active_weights = 0;
  int64_t active_float8_weights = 0;

  Task task = Task::kGenerate;
  // The rest is for models that do not generate.
  bool bidirectional = false;  // so a prompt must go through whole, in one step
  PoolingSettings pooling;     // with `pooling` settled
  int32_t pooled_size = 0;
  int32_t token_types = 0;
  bool sigmoid_scores = false;

  // Each is of all layers together.
  size_t state_bytes_per_token() const;
  size_t window_bytes_per_token() const;  // the part of that which layers with a window keep
  size_t recurrent_state_bytes(int32_t draft_tokens) const;
};

// How much each layer keeps, by the kind of its state.
struct CacheSizes {
  int32_t pages = 0;
  int32_t window_pages = 0;  // with Capacity::window_pages; otherwise those layers have `pages` too
  int32_t recurrent_states = 0;
};

// A model is made in two stages, so that memory can be planned before any is taken: the constructor reads
// the config and declares the weights, and `load` brings them to a backend, which must outlive the model.
class Model {
 public:
  // Refuses an unknown architecture, and any setting that it cannot honour.
  Model(const Config& config, const Quantization& quantization, const PoolingSettings& pooling = {},
        const DraftSource* draft = nullptr, const Placement& placement = {});
  // Quantised as the config alone says.
  explicit Model(const Config& config);
  ~Model();

  // Lets the model run with LoRA adapters. It comes before anything is planned or loaded.
  void make_room_for_adapters(const AdapterRoom& room);
  // Null without that.
  AdapterSlots* adapter_slots() const { return adapter_slots_.get(); }

  const ModelFacts& facts() const { return facts_; }
  // The memory that `load` takes, leaving aside a backend's padding. After `load`, what it did take.
  size_t weight_bytes(int32_t context) const;
  // The memory that a ModelRunner takes for activations and logits. A draft network's hidden states take a
  // further row for each page.
  size_t activation_bytes(const Capacity& capacity, Backend& backend) const;

  // Checks every tensor against the config, then packs them; with no tensors it makes dummy weights. The
  // tensors are not needed afterwards. `context` is the longest sequence that will be run.
  void load(Safetensors* tensors, Backend& backend, int32_t context, Safetensors* draft_tensors = nullptr);

  // Whether the two configs call for the same arithmetic, whatever the weights. Neither may be loaded.
  bool computes_as(const Model& other, Backend& backend) const;
  // Checks that the tensors can take the place of those loaded, and returns what puts them there. The check
  // is safe while steps run. The tensors must outlive the result.
  std::function<void()> prepare_reload(Safetensors& tensors, Backend& backend);

 private:
  friend class LatentLayers;
  friend class ModelRunner;

  // `hidden_states` is the memory that HiddenRows numbers, and has this many pages' rows.
  Tensor forward(Step& step, const HiddenRows& rows, void* hidden_states, int32_t pages) const;
  size_t hidden_state_bytes(const HiddenRows& rows, int32_t pages, const Backend& backend) const;

  ModelFacts facts_;
  std::unique_ptr<Parameters> parameters_;
  std::unique_ptr<Decoder> decoder_;
  std::unique_ptr<DraftNetwork> draft_;  // optional
  std::shared_ptr<AdapterSlots> adapter_slots_;
  int32_t loaded_context_ = 0;
};

// Owns the memory that a loaded model's steps work in, and issues their ops. Call Backend::reserve with the
// same capacity before the first step.
class ModelRunner {
 public:
  // Takes activation_bytes, and the cache.
  ModelRunner(const Model& model, Backend& backend, const Capacity& capacity, const CacheSizes& sizes);

  // A Forward: everything from Embed to Sample or Deliver. With no logit rows it stops after the last layer.
  void forward(const StepShape& shape) const;
  // The same without that last op. The FP32 logits, [logit_rows, vocabulary], or the pooled rows, last until
  // the next step.
  Tensor forward_to_logits(const StepShape& shape) const;

  // The memory of one of ModelFacts::states.
  void* state(size_t index) const { return states_[index].get(); }

 private:
  const Model& model_;
  Backend& backend_;
  StepShape largest_;
  HiddenRows hidden_rows_;
  int32_t pages_;
  Buffer arena_;
  Buffer hidden_states_{nullptr, nullptr};
  std::vector<Buffer> states_;
};

}  // namespace katydid
