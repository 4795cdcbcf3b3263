"""The small checkpoints that every backend is checked on. Between them they use each setting."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Float8:
    """How some weights are stored as FP8."""

    scale_shape: list[str]  # of "rows", "down" and "across", which count blocks, and "1"
    type: str = "F32"  # of the scales
    names: str = r"(?<!weights)_proj|\.w([123k]|q_b)\."  # a regular expression that finds the weights
    suffix: str = "_scale"
    input_scales: bool = False


BLOCKS = Float8(["down", "across"], suffix="_scale_inv")


@dataclass(frozen=True)
class Case:
    config: dict[str, Any]  # config.json as it is written, so that both sides have to fill in the defaults
    storage: str = "BF16"
    shards: int = 1
    dropped_prefix: str = ""
    renamed: dict[str, str] = field(default_factory=dict)  # the first prefix that a name has is replaced
    buffers: dict[str, list[int]] = field(default_factory=dict)  # stored tensors that are not weights
    fused_experts: bool = False  # as save_pretrained writes them without save_original_format
    float8: list[Float8] = field(default_factory=list)  # the first that finds a weight has it
    modelopt_file: dict[str, Any] = field(default_factory=dict)  # hf_quant_config.json
    quantization: str = ""  # --quantization
    prompt: int = 82  # tokens in the longer of the two


def llama_style(family: str, **settings: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower().replace("moe", "_moe").replace("dsa", "_dsa").replace("seekv", "seek_v"),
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


def wide(family: str, **settings: Any) -> dict[str, Any]:
    """Wide enough for several blocks of scales, the last of them partial. A low theta keeps RoPE audible."""
    sizes = {"hidden_size": 160, "intermediate_size": 144, "num_key_value_heads": 2, "head_dim": 48}
    return llama_style(family, **sizes | {"rope_theta": 10.0} | settings)


def latent(family: str, **settings: Any) -> dict[str, Any]:
    sizes = {
        "num_key_value_heads": settings.get("num_attention_heads", 4),
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "rope_theta": 100.0,
    }
    return llama_style(family, **sizes | settings)


def sparse(family: str, **settings: Any) -> dict[str, Any]:
    return latent(family, **{"index_topk": 12, "index_n_heads": 8, "index_head_dim": 32} | settings)


def kernel_sized(family: str, **settings: Any) -> dict[str, Any]:
    """Heads and latents as the real models have them, since a GPU has kernels for just those."""
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    return latent(family, **sizes | settings)


def attention_block(config: dict[str, Any]) -> dict[str, Any]:
    """One layer of a latent model, with its attention at full size and little else."""
    dropped = ("auto_map", "layer_types", "indexer_types", "_token_id")
    kept = {key: value for key, value in config.items() if not key.endswith(dropped)}
    return kept | {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 1,
        "intermediate_size": 256,
        "vocab_size": 1024,
    }


def block_float8(**settings: Any) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        **settings,
    }


def compressed_tensors(ignore: list[str], *groups: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    float8 = {"type": "float", "num_bits": 8, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ignore,
        "config_groups": {
            f"group_{index}": {"targets": [target], "weights": float8 | weights, "input_activations": float8}
            for index, (target, weights) in enumerate(groups)
        },
    }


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
    "mixtral_defaults": Case(llama_style("Mixtral", num_key_value_heads=2, intermediate_size=40)),
    "mixtral_fused": Case(
        llama_style(
            "Mixtral",
            num_key_value_heads=1,
            num_local_experts=3,
            num_experts_per_tok=1,
            sliding_window=21,
            rope_theta=1e3,
        ),
        fused_experts=True,
    ),
    "qwen2_moe_shared": Case(
        llama_style(
            "Qwen2Moe",
            num_key_value_heads=2,
            num_experts=6,
            moe_intermediate_size=24,
            shared_expert_intermediate_size=72,
            rope_theta=1e3,
        ),
        shards=2,
    ),
    "qwen2_moe_window": Case(
        llama_style(
            "Qwen2Moe",
            num_hidden_layers=3,
            num_key_value_heads=1,
            num_experts=5,
            num_experts_per_tok=2,
            moe_intermediate_size=32,
            shared_expert_intermediate_size=32,
            norm_topk_prob=True,
            mlp_only_layers=[1],
            qkv_bias=False,
            use_sliding_window=True,
            sliding_window=12,
            max_window_layers=2,
            rope_theta=1e3,
        ),
        storage="F16",
    ),
    "qwen3_moe_normalized": Case(
        llama_style("Qwen3Moe", num_experts=12, moe_intermediate_size=24, norm_topk_prob=True, rope_theta=1e3)
    ),
    "qwen3_moe_sparse_step": Case(
        llama_style(
            "Qwen3Moe",
            num_hidden_layers=4,
            head_dim=32,
            num_local_experts=7,
            num_experts_per_tok=3,
            moe_intermediate_size=48,
            decoder_sparse_step=2,
            mlp_only_layers=[3],
            attention_bias=True,
            use_sliding_window=True,
            sliding_window=30,
            rope_theta=1e3,
        ),
        fused_experts=True,
    ),
    "fp8_block_qwen3_moe": Case(
        wide(
            "Qwen3Moe",
            head_dim=128,
            num_attention_heads=2,
            num_key_value_heads=1,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=144,
            norm_topk_prob=True,
            mlp_only_layers=[0],
            quantization_config=block_float8(modules_to_not_convert=["lm_head", "model.layers.1.mlp.gate"]),
        ),
        float8=[BLOCKS],
        shards=2,
    ),
    "fp8_block_fused": Case(
        wide(
            "Mixtral",
            intermediate_size=128,
            num_local_experts=3,
            quantization_config=block_float8(ignored_layers=["o_proj"]),
        ),
        fused_experts=True,
        float8=[replace(BLOCKS, names="[^o]_proj", type="BF16")],
    ),
    "fp8_tensor": Case(
        wide("Qwen2", quantization_config={"quant_method": "fp8", "activation_scheme": "static"}),
        float8=[Float8([], input_scales=True)],
        buffers={"model.layers.0.self_attn.kv_scale": []},
    ),
    "fp8_compressed_channel": Case(
        wide(
            "Qwen2Moe",
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=48,
            shared_expert_intermediate_size=144,
            quantization_config=compressed_tensors(
                ["lm_head", "re:.*gate$"], ("Linear", {"strategy": "channel"})
            ),
        ),
        float8=[Float8(["rows", "1"], "BF16")],
    ),
    # An FP8 head, and an FP8 down_proj after 16-bit gate_proj and up_proj.
    "fp8_compressed_groups": Case(
        wide(
            "Llama",
            quantization_config=compressed_tensors(
                [r"re:model\.layers\.0\.mlp\.(gate|up)"],
                ("Linear", {"strategy": "tensor"}),
                ("re:.*self_attn", {"strategy": "block", "block_structure": [128, 128]}),
            ),
        ),
        float8=[
            Float8(["down", "across"], "F16", "self_attn"),
            Float8(["1"], "F16", r"lm_head|down_proj|1\.mlp", input_scales=True),
        ],
    ),
    "fp8_modelopt_tensor": Case(
        wide("Mixtral", intermediate_size=48, num_local_experts=4),
        modelopt_file={
            "quantization": {
                "quant_algo": "FP8",
                "kv_cache_quant_algo": "FP8",
                "exclude_modules": ["lm_head", "*.gate", "model.layers.1.self_attn*"],
            }
        },
        float8=[Float8([], names=r"0\.self_attn|experts", input_scales=True)],
        buffers={
            "model.layers.0.self_attn.k_proj.k_scale": [],
            "model.layers.0.self_attn.v_proj.v_scale": [],
        },
    ),
    "fp8_modelopt_channel": Case(
        wide(
            "Qwen3",
            quantization_config={
                "quant_method": "modelopt",
                "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN",
                "ignore": ["lm_head"],
            },
        ),
        float8=[Float8(["rows"])],
    ),
    "fp8_at_load_qwen2_moe": Case(
        wide(
            "Qwen2Moe",
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=48,
            shared_expert_intermediate_size=144,
        ),
        quantization="fp8",
    ),
    "fp8_at_load_gpt2": Case(gpt2(n_embd=144, n_head=3, n_inner=176), quantization="fp8"),
    # As DeepSeek-V2-Lite is.
    "deepseek_v2_greedy": Case(
        latent(
            "DeepseekV2",
            q_lora_rank=None,
            max_position_embeddings=128,
            rope_scaling=yarn(factor=4.0, mscale=0.707, mscale_all_dim=0.707),
        )
    ),
    "deepseek_v2_groups": Case(
        latent(
            "DeepseekV2",
            topk_method="group_limited_greedy",
            n_routed_experts=12,
            num_experts_per_tok=3,
            n_group=4,
            topk_group=2,
            routed_scaling_factor=4.0,
            n_shared_experts=1,
        )
    ),
    "deepseek_v3_yarn": Case(
        latent(
            "DeepseekV3",
            n_routed_experts=12,
            num_experts_per_tok=3,
            n_group=4,
            topk_group=2,
            max_position_embeddings=256,
            rope_scaling=yarn(factor=8.0, mscale=0.5, mscale_all_dim=1.0),
        ),
        buffers={"model.layers.2.eh_proj.weight": [64, 128], "model.layers.2.enorm.weight": [64]},
    ),
    "deepseek_v3_halves": Case(
        latent(
            "DeepseekV3",
            q_lora_rank=None,
            rope_interleave=False,
            norm_topk_prob=False,
            n_group=1,
            topk_group=1,
            n_shared_experts=2,
        ),
        fused_experts=True,
    ),
    "deepseek_v32_yarn": Case(
        sparse(
            "DeepseekV32",
            n_group=2,
            topk_group=1,
            max_position_embeddings=128,
            rope_scaling=yarn(factor=4.0, mscale=1.0, mscale_all_dim=1.0),
        )
    ),
    "glm_shared_indexers": Case(
        sparse(
            "GlmMoeDsa",
            num_hidden_layers=4,
            indexer_types=["full", "shared", "full", "shared"],
            mlp_layer_types=["dense", "dense", "sparse", "dense"],
        )
    ),
    "glm_kernel_sizes": Case(
        kernel_sized(
            "GlmMoeDsa",
            num_hidden_layers=2,
            first_k_dense_replace=2,
            qk_nope_head_dim=192,
            v_head_dim=256,
            index_topk=64,
            index_topk_freq=4,
            index_skip_topk_offset=1,
        ),
        prompt=132,
    ),
    "fp8_deepseek_v32_kernel_sizes": Case(
        kernel_sized(
            "DeepseekV32", index_topk=64, rope_theta=10.0, quantization_config=block_float8(scale_fmt="ue8m0")
        ),
        float8=[BLOCKS],
        prompt=132,
    ),
    "fp8_at_load_deepseek_v3": Case(
        kernel_sized("DeepseekV3", num_attention_heads=16, rope_theta=10.0), quantization="fp8"
    ),
    # The heads of kv_b_proj straddle blocks of scales, and kv_a_proj_with_mqa ends within one.
    "fp8_block_glm": Case(
        sparse(
            "GlmMoeDsa",
            hidden_size=160,
            intermediate_size=144,
            q_lora_rank=144,
            kv_lora_rank=144,
            qk_nope_head_dim=32,
            qk_rope_head_dim=32,
            v_head_dim=64,
            index_head_dim=64,
            n_routed_experts=4,
            rope_theta=10.0,
            quantization_config=block_float8(),
        ),
        float8=[BLOCKS],
    ),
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
