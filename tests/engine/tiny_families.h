#pragma once

#include <string_view>

// What --json-model-override-args makes of TinyEngineTest's Llama, for each kind of state that a layer keeps.

namespace katydid::testing {

inline constexpr std::string_view kPagedModel = "{}";

inline constexpr std::string_view kWindowModel = R"({
  "architectures": ["MistralForCausalLM"], "sliding_window": 21,
  "layer_types": ["sliding_attention", "full_attention"]})";

inline constexpr std::string_view kRecurrentModel = R"({
  "architectures": ["Qwen3_5ForCausalLM"], "layer_types": ["linear_attention", "full_attention"],
  "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
  "linear_value_head_dim": 32})";

// Sparse from the thirteenth token on, and with a layer that shares another's selection.
inline constexpr std::string_view kSparseModel = R"({
  "architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 3, "first_k_dense_replace": 2,
  "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "index_topk": 12,
  "index_n_heads": 4, "index_head_dim": 32, "index_topk_pattern": "FSF", "n_routed_experts": 8,
  "num_experts_per_tok": 2, "moe_intermediate_size": 32})";

}  // namespace katydid::testing
