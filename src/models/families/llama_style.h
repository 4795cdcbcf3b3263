#pragma once

#include <cstdint>

#include "models/layers.h"

namespace katydid {

// What a family assumes where its config is silent.
struct LlamaDefaults {
  int32_t vocabulary = 0;
  int32_t intermediate = 0;
  int32_t positions = 0;
  int32_t key_value_heads = 0;  // 0 is as many as there are query heads
  int32_t head_size = 0;        // 0 is the hidden size over the query heads
};

struct SlidingWindow {
  int32_t size = 0;         // 0 is none
  int32_t first_layer = 0;  // unless layer_types says which layers slide
};

// The ways in which the families that share Llama's layout and names differ.
struct LlamaStyle {
  LlamaDefaults defaults;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool query_key_norm = false;
  SlidingWindow window;
};

// RMS norms, grouped-query attention with RoPE, and gated MLPs.
Decoder build_llama_style(const Config& config, const Loader& root, const LlamaStyle& style);

// The setting sliding_window, which is off when null but on when missing.
int32_t read_window_size(const Config& config);

}  // namespace katydid
