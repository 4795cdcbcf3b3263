"""The experts of gpt-oss in MXFP4."""

import math
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK = 32


def in_float4(tensor: dict[str, Any]) -> list[dict[str, Any]]:
    """Takes [experts, inputs, outputs]. The scales vary fourfold, so that taking the wrong one shows."""
    name, (experts, inputs, outputs) = tensor["name"], tensor["shape"]
    shape = [experts, outputs, inputs // BLOCK]
    exponent = 127 + round(math.log2(tensor["amplitude"] / 6))
    return [
        {
            "name": f"{name}_blocks",
            "shape": [*shape, BLOCK // 2],
            "mean": 128,
            "amplitude": 128,
            "type": "U8",
        },
        {"name": f"{name}_scales", "shape": shape, "mean": exponent + 0.5, "amplitude": 1.25, "type": "U8"},
    ]


def widen_float4(tensors: dict[str, Any]) -> bool:
    """Replaces blocks and scales with what transformers makes of them, and says whether there were any."""
    names = [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]
    for name in names:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return bool(names)
