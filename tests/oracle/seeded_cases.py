"""The small checkpoints that every backend is checked on. Between them they use each setting."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]  # config.json as it is written, so that both sides have to fill in the defaults
    storage: str = "BF16"
    shards: int = 1
    dropped_prefix: str = ""
    buffers: dict[str, list[int]] = field(default_factory=dict)  # stored tensors that are not weights


def llama_style(family: str, **settings: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": 251,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        **settings,
    }


def gpt2(**settings: Any) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": 251,
        "n_embd": 64,
        "n_layer": 2,
        "n_positions": 96,
        "bos_token_id": 0,
        "eos_token_id": 0,
        **settings,
    }


def yarn(**settings: Any) -> dict[str, Any]:
    return {"rope_type": "yarn", "original_max_position_embeddings": 32, **settings}


# Windows and original lengths are well below the longest sequence, which has 90 tokens.
CASES = {
    "llama_defaults": Case(
        llama_style("Llama"), buffers={"model.layers.0.self_attn.rotary_emb.inv_freq": [8]}
    ),
    "llama_biases": Case(
        llama_style(
            "Llama",
            attention_bias=True,
            mlp_bias=True,
            head_dim=64,
            num_key_value_heads=1,
            hidden_act="gelu",
            rms_norm_eps=0.05,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "default", "rope_theta": 300.0},
        ),
        storage="F32",
        shards=3,
    ),
    "llama_llama3": Case(
        llama_style(
            "Llama",
            head_dim=128,
            num_key_value_heads=2,
            rope_theta=500.0,
            rope_scaling={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 48,
            },
        ),
        shards=2,
    ),
    "llama_linear": Case(
        llama_style(
            "Llama", max_position_embeddings=32, rope_theta=200, rope_scaling={"type": "linear", "factor": 3}
        ),
        storage="F16",
    ),
    "llama_yarn_options": Case(
        llama_style(
            "Llama",
            head_dim=32,
            max_position_embeddings=128,
            rope_parameters=yarn(
                rope_theta=100.0,
                factor=4.0,
                beta_fast=3.0,
                beta_slow=0.5,
                truncate=False,
                attention_factor=0.9,
            ),
        )
    ),
    "llama_yarn_mscale": Case(
        llama_style(
            "Llama",
            max_position_embeddings=160,
            rope_parameters=yarn(rope_theta=100.0, factor=None, mscale=2.0, mscale_all_dim=0.5),
        )
    ),
    "mistral_window": Case(llama_style("Mistral", num_key_value_heads=2, head_dim=64, sliding_window=19)),
    "mistral_no_window": Case(
        llama_style("Mistral", hidden_size=128, num_attention_heads=16, sliding_window=None, rope_theta=1e3)
    ),
    "mistral_layer_types": Case(
        llama_style(
            "Mistral",
            num_key_value_heads=2,
            head_dim=16,
            sliding_window=8,
            layer_types=["full_attention", "sliding_attention"],
        )
    ),
    "qwen2_yarn": Case(
        llama_style(
            "Qwen2",
            num_key_value_heads=2,
            max_position_embeddings=32,
            sliding_window=8,
            use_sliding_window=False,
            max_window_layers=0,
            tie_word_embeddings=True,
            rope_theta=1e3,
            rope_scaling={"type": "yarn", "factor": 4.0},
        )
    ),
    "qwen2_window": Case(
        llama_style(
            "Qwen2",
            hidden_size=112,
            num_attention_heads=7,
            num_key_value_heads=1,
            use_sliding_window=True,
            sliding_window=16,
            max_window_layers=1,
        ),
        storage="F16",
    ),
    "qwen2_layer_types": Case(
        llama_style(
            "Qwen2",
            num_key_value_heads=None,
            use_sliding_window=True,
            sliding_window=33,
            layer_types=["sliding_attention", "full_attention"],
        )
    ),
    "qwen3_defaults": Case(llama_style("Qwen3", num_key_value_heads=2, tie_word_embeddings=True)),
    "qwen3_biases": Case(
        llama_style(
            "Qwen3",
            num_key_value_heads=1,
            head_dim=64,
            attention_bias=True,
            rms_norm_eps=0.05,
            use_sliding_window=True,
            sliding_window=40,
            max_window_layers=0,
            max_position_embeddings=128,
            rope_parameters=yarn(rope_theta=1e3, factor=4.0),
        )
    ),
    "gpt2_original": Case(
        gpt2(n_head=1),
        storage="F32",
        dropped_prefix="transformer.",
        buffers={"h.0.attn.bias": [1, 1, 96, 96], "h.1.attn.masked_bias": []},
    ),
    "gpt2_scaled_by_layer": Case(
        gpt2(
            n_head=4,
            n_inner=88,
            activation_function="relu",
            layer_norm_epsilon=0.05,
            scale_attn_by_inverse_layer_idx=True,
            tie_word_embeddings=False,
        ),
        storage="F16",
    ),
    "gpt2_unscaled": Case(gpt2(n_head=8, activation_function="gelu", scale_attn_weights=False)),
}

# Llama-3.1-8B with two of its 32 layers.
LARGE_CONFIG = llama_style(
    "Llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    max_position_embeddings=131072,
    rope_theta=500000.0,
    rope_scaling={
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
