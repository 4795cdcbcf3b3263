"""FP8 weights and activations in plain torch, so that transformers can run them on any device."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from float4 import widen_float4
from safetensors.torch import load_file, save_file

BLOCK = 128
LARGEST = 448
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# Latent and linear attention multiply by these in 16 bits, however they are stored.
NEVER_FLOAT8 = ("kv_b_proj", "wk", "weights_proj", "in_proj_a", "in_proj_b", "in_proj_ba")


def through_float8(values: Any, largest: Any) -> Any:
    """BlockScale of src/ops/quantization_math.h, there and back."""
    scale = largest.clamp(min=1e-10) * (1 / LARGEST)
    return (values * (1 / scale)).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn).float() * scale


def quantized_activations(values: Any) -> Any:
    runs = values.float().split(BLOCK, -1)
    return torch.cat([through_float8(run, run.abs().amax(-1, True)) for run in runs], -1).to(values.dtype)


def quantized_matrix(matrix: Any) -> Any:
    return torch.cat(
        [
            torch.cat([through_float8(block, block.abs().max()) for block in band.split(BLOCK, 1)], 1)
            for band in matrix.float().split(BLOCK)
        ]
    )


def dequantized(elements: Any, scales: Any) -> Any:
    """Takes a matrix or a stack of them, with a scale for each matrix, row or block."""
    *stack, rows, columns = elements.shape
    blocks = (math.ceil(rows / BLOCK), math.ceil(columns / BLOCK))
    # Their number alone would not do: a matrix of 16,384 columns has as many blocks as rows.
    by_block = scales.shape[-2:] == blocks
    scales = scales.float().reshape(*stack, -1, 1)
    if by_block or scales.shape[-2] not in (1, rows):
        scales = scales.reshape(*stack, *blocks)
        scales = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]
    return elements.float() * scales


def is_quantized_at_load(name: str, tensor: Any) -> bool:
    kept = ("embed_tokens", "wte", "wpe", "lm_head", "gate", "router", "shared_expert_gate", *NEVER_FLOAT8)
    return bool(tensor.ndim == 2) and name.split(".")[-2] not in kept


def write_widened(source: Path, target: Path, at_load: bool) -> set[str]:
    """Copies a checkpoint if it has quantised weights, with those as FP32. Returns the FP8 ones' names."""
    files = sorted(source.glob("model*.safetensors"))
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    names = set()
    for name, tensor in list(tensors.items()):
        if tensor.dtype == torch.float8_e4m3fn:
            scales = next(tensors[name + suffix] for suffix in SCALE_SUFFIXES if name + suffix in tensors)
            tensors[name] = dequantized(tensor, scales)
            names.add(name)
        elif at_load and is_quantized_at_load(name, tensor):
            sections = tensor.chunk(3 if "c_attn" in name else 1, 1)
            tensors[name] = torch.cat([quantized_matrix(section) for section in sections], 1)
            names.add(name)
    if widen_float4(tensors) or names:
        config = json.loads((source / "config.json").read_text("utf-8-sig"))
        config.pop("quantization_config", None)
        (target / "config.json").write_text(json.dumps(config))
        weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(SCALE_SUFFIXES)}
        save_file(weights, target / "model.safetensors", metadata={"format": "pt"})
    return names


def with_quantized_linears(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Experts are no modules of their own, so their inputs are caught on the way into torch's linear."""
    linear = torch.nn.functional.linear

    @functools.wraps(forward)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with mock.patch("torch.nn.functional.linear", lambda x, w: linear(quantized_activations(x), w)):
            return forward(*arguments, **keywords)

    return wrapper


def quantize_inputs(model: Any, weights: set[str]) -> None:
    """Makes the modules that have these weights see their inputs as Quantize leaves them."""
    modules = set()
    for weight in weights:
        if weight.split(".")[-2] in NEVER_FLOAT8:
            continue
        own_name = weight.replace(".block_sparse_moe.", ".mlp.").replace("model.language_model.", "model.")
        block, experts, _ = own_name.partition(".experts.")
        modules.add(f"{block}.experts" if experts else block.removesuffix(".weight"))
    for name in modules:
        module = model.get_submodule(name)
        if name.endswith(".experts"):
            module.forward = with_quantized_linears(module.forward)
        else:
            module.register_forward_pre_hook(lambda _, inputs: quantized_activations(inputs[0]))
