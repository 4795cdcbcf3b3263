#pragma once

#include <string_view>

// Tiny models that four ranks can divide: a config.json for TinyEngineTest's folder, and overrides of it.

namespace katydid::testing {

inline constexpr std::string_view kDivisibleModel = R"({
  "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 258, "hidden_size": 64,
  "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
  "head_dim": 64, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 257})";

inline constexpr std::string_view kDivisibleMixture = R"({
  "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8, "num_experts_per_tok": 2,
  "moe_intermediate_size": 128})";

inline constexpr std::string_view kDivisibleSparseModel = R"({
  "architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 3, "first_k_dense_replace": 2,
  "num_key_value_heads": 4, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
  "v_head_dim": 32, "index_topk": 12, "index_n_heads": 4, "index_head_dim": 32, "index_topk_pattern": "FSF",
  "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128})";

inline constexpr std::string_view kDivisibleHybrid = R"({
  "architectures": ["Qwen3_5MoeForCausalLM"], "layer_types": ["linear_attention", "full_attention"],
  "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 32,
  "linear_value_head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
  "shared_expert_intermediate_size": 128})";

}  // namespace katydid::testing
