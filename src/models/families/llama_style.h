#pragma once

#include <cstdint>
#include <functional>
#include <limits>

#include "models/layers.h"

namespace katydid {

// What a family assumes where its config is silent.
struct LlamaDefaults {
  int32_t vocabulary = 0;
  int32_t intermediate = 0;
  int32_t positions = 0;
  int32_t key_value_heads = 0;  // 0 is as many as there are query heads
  int32_t head_size = 0;        // 0 is the hidden size over the query heads
  int32_t hidden = 4096;
  int32_t layers = 32;
  int32_t query_heads = 32;
  double epsilon = 1e-6;
  RopeDefaults rope;
  std::string_view activation_key = "hidden_act";
  std::string_view activation = "silu";
  bool tied = false;
};

struct SlidingWindow {
  int32_t size = 0;  // 0 is none
  // The layers that slide, unless layer_types says.
  int32_t first_layer = 0;
  int32_t end_layer = std::numeric_limits<int32_t>::max();
  int32_t layer_step = 1;
  int32_t full_every = std::numeric_limits<int32_t>::max();  // the last of each so many does not slide
};

// Makes what a layer has in place of the usual MLP, or nothing if it has that.
using FeedForward = std::function<std::unique_ptr<Sublayer>(const Loader& layer, int32_t index,
                                                            const Extent& hidden, Activation activation)>;

// The ways in which the families that share Llama's layout and names differ.
struct LlamaStyle {
  LlamaDefaults defaults;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool query_key_norm = false;
  SlidingWindow window;
  FeedForward feed_forward;   // optional
  int32_t unused_layers = 0;  // that checkpoints may hold after the last
  bool sinks = false;
  bool fused_qkv = false;
  Coding gains = Coding::kPlain;
  std::vector<std::string_view> bodies = {"model"};  // see Loader::body
};

// What the config says of every layer, and the parts of one that follow from that.
struct LlamaSettings {
  LlamaSettings(const Config& config, LlamaStyle family_style);

  // Of the residual stream.
  Norm norm(const Loader& module, std::string_view name) const;
  // All but the rotary table and the window. By default `qkv` is as the style says.
  SelfAttentionParts attention(const Loader& module, const Heads& heads,
                               std::vector<LinearPart> qkv = {}) const;
  std::unique_ptr<Sublayer> feed_forward(const Loader& layer, int32_t index) const;
  // PredictionLayer::join.
  Projection join(const Loader& module, std::string_view name) const;

  LlamaStyle style;
  Extent hidden;
  Extent intermediate;
  Activation activation;
  double epsilon;
};

// RMS norms, grouped-query attention with RoPE, and gated MLPs.
Decoder build_llama_style(const Config& config, const Loader& root, const LlamaStyle& style);

// The same around attention of any kind, which is made from a layer's self_attn. Sets no context limit.
Decoder build_llama_layers(
    const Config& config, const Loader& root, const LlamaStyle& style,
    const std::function<std::unique_ptr<Sublayer>(const Loader& module, int32_t index)>& attention);

// The same around layers of any kind.
using AddLayer = std::function<void(const Loader& layer, int32_t index, std::vector<Block>& blocks)>;
Decoder build_llama_stack(const Config& config, const Loader& root, const LlamaSettings& settings,
                          const AddLayer& add_layer);

// The modules gate_proj, up_proj and down_proj.
std::unique_ptr<Sublayer> gated_mlp(const Loader& module, const Extent& hidden, const Extent& intermediate,
                                    Activation activation, bool bias = false);

Heads read_heads(const Config& config, const LlamaDefaults& defaults);
Rope read_rope(const Config& config, const Heads& heads, const LlamaDefaults& defaults);

// The setting sliding_window, which is off when null but on when missing.
int32_t read_window_size(const Config& config, int32_t fallback = 4096);
// 0 if it has none.
int32_t window_of_layer(const Config& config, const SlidingWindow& window, int32_t layer);

}  // namespace katydid
