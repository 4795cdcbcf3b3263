"""Seeded checkpoints of the families that mix kinds of layer, and of Phi-3."""

from dataclasses import replace
from typing import Any

from seeded_cases import BLOCKS, Case, block_float8, llama_style, yarn

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
QWEN_BODY = {"model.": "model.language_model."}
QWEN_EXTRAS = {"model.visual.pos_embed.weight": [4, 8], "mtp.fc.weight": [8, 16]}
KERNEL_SIZED_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
# The gates of attention, with its norms, would otherwise hide a wrong theta.
LOW_THETA = {"rope_type": "default", "rope_theta": 4.0}


def qwen(family: str, model_type: str, **settings: Any) -> dict[str, Any]:
    sizes = {
        "model_type": model_type,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "layer_types": [LINEAR, FULL],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "rope_parameters": LOW_THETA,
    }
    if family != "Qwen3_5":
        sizes |= {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 48,
        }
    config = llama_style(family, **sizes | settings)
    return {key: value for key, value in config.items() if value is not None}


def multimodal(text: dict[str, Any], **settings: Any) -> dict[str, Any]:
    return {
        "architectures": [text["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        **settings,
    }


def gpt_oss(**settings: Any) -> dict[str, Any]:
    sizes = {
        "model_type": "gpt_oss",
        "intermediate_size": 96,
        "num_key_value_heads": 2,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "sliding_window": 20,
        "rope_theta": 10.0,
    }
    return llama_style("GptOss", **sizes | settings)


def gemma(**settings: Any) -> dict[str, Any]:
    sizes = {"model_type": "gemma3_text", "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 20}
    return llama_style("Gemma3", **sizes | settings)


def phi(**settings: Any) -> dict[str, Any]:
    return llama_style("Phi3", **{"pad_token_id": 0, "eos_token_id": 0, "rope_theta": 100.0} | settings)


def longrope(pairs: int, **settings: Any) -> dict[str, Any]:
    return {
        "type": "longrope",
        "short_factor": [1 + pair / 4 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
        **settings,
    }


HYBRID_CASES = {
    "qwen3_5_multimodal": Case(
        multimodal(
            qwen(
                "Qwen3_5",
                "qwen3_5_text",
                rope_parameters=LOW_THETA
                | {"partial_rotary_factor": 0.5, "mrope_interleaved": True, "mrope_section": [3, 3, 2]},
                tie_word_embeddings=True,
            ),
            tie_word_embeddings=True,
        ),
        renamed=QWEN_BODY,
        buffers=QWEN_EXTRAS,
        prompt=150,
    ),
    "qwen3_5_kernel_sizes": Case(
        qwen(
            "Qwen3_5",
            "qwen3_5_text",
            **KERNEL_SIZED_HEADS,
            hidden_size=128,
            num_attention_heads=6,
            num_key_value_heads=1,
            linear_num_key_heads=1,
            linear_num_value_heads=3,
            layer_types=None,
            full_attention_interval=2,
        ),
        prompt=200,
    ),
    "qwen3_5_moe_fused": Case(
        multimodal(
            qwen(
                "Qwen3_5Moe",
                "qwen3_5_moe_text",
                attention_bias=True,
                linear_conv_kernel_dim=3,
                max_position_embeddings=128,
                rope_parameters=yarn(factor=4.0, rope_theta=4.0, partial_rotary_factor=0.5),
            )
        ),
        renamed=QWEN_BODY,
        buffers=QWEN_EXTRAS,
        fused_experts=True,
    ),
    "fp8_block_qwen3_5_moe": Case(
        multimodal(
            qwen(
                "Qwen3_5Moe",
                "qwen3_5_moe_text",
                **KERNEL_SIZED_HEADS,
                hidden_size=160,
                num_attention_heads=2,
                num_key_value_heads=1,
                linear_num_key_heads=1,
                linear_num_value_heads=2,
                partial_rotary_factor=1.0,
            ),
            quantization_config=block_float8(modules_to_not_convert=["in_proj_a", "in_proj_b"]),
        ),
        renamed=QWEN_BODY,
        float8=[replace(BLOCKS, names=r"_proj(?!_[ab]\.)")],
    ),
    "qwen3_next": Case(
        qwen("Qwen3Next", "qwen3_next", mlp_only_layers=[0], norm_topk_prob=False, partial_rotary_factor=0.5),
        buffers={"mtp.fc.weight": [8, 16]},
    ),
    "gpt_oss_bfloat16": Case(gpt_oss(head_dim=16, attention_bias=False, layer_types=[FULL, SLIDING])),
    "gpt_oss_mxfp4": Case(
        gpt_oss(
            hidden_size=160,
            num_attention_heads=8,
            num_key_value_heads=1,
            max_position_embeddings=256,
            rope_scaling=yarn(factor=8.0, beta_fast=4.0, beta_slow=1.0, truncate=False),
            swiglu_limit=7.0,
            quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
        ),
        prompt=100,
    ),
    "gemma3_text": Case(
        gemma(
            num_hidden_layers=3,
            sliding_window_pattern=2,
            query_pre_attn_scalar=24,
            rope_theta=10.0,
            rope_local_base_freq=100.0,
            rope_scaling={"rope_type": "linear", "factor": 2.0},
        )
    ),
    "gemma3_multimodal": Case(
        multimodal(
            gemma(
                head_dim=256,
                layer_types=[FULL, SLIDING],
                rope_parameters={FULL: LOW_THETA, SLIDING: {"rope_type": "default"}},
            ),
            vision_config={
                "hidden_size": 8,
                "intermediate_size": 8,
                "num_hidden_layers": 0,
                "num_attention_heads": 1,
                "image_size": 4,
                "patch_size": 2,
                "vision_use_head": False,
            },
            mm_tokens_per_image=1,
        ),
        renamed={"model.language_model.": "language_model.model.", "model.": ""},
    ),
    "phi3_window": Case(phi(hidden_size=192, num_attention_heads=2, sliding_window=31)),
    "phi3_longrope_short": Case(
        phi(
            hidden_size=128,
            num_key_value_heads=2,
            partial_rotary_factor=0.75,
            tie_word_embeddings=True,
            max_position_embeddings=1024,
            original_max_position_embeddings=90,
            rope_scaling=longrope(12),
        )
    ),
    # Even the shorter prompt is beyond the original length.
    "phi3_longrope_long": Case(
        phi(
            max_position_embeddings=96,
            original_max_position_embeddings=4,
            rope_scaling=longrope(8, attention_factor=1.2),
        )
    ),
}
