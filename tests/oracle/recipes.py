"""Random checkpoints, as lists of tensors that the C++ tests can make too."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from float4 import in_float4
from float8 import BLOCK, LARGEST
from numpy.typing import NDArray
from safetensors.torch import save_file
from seeded_cases import Case, Float8

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STORAGE_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
# Means and amplitudes. Some heads remember a few tokens and some a hundred, and sinks rival the keys.
SPECIAL_VECTORS = {"A_log": (-1.5, 2), "dt_bias": (-1, 1), "sinks": (2, 2)}
GAINS_LESS_ONE = ("gemma3", "qwen3_5", "qwen3_next")


def random_bits(key: int, count: int) -> NDArray[np.uint64]:
    """random_bits of src/base/random.h, for the counters below `count`."""
    bits = np.uint64(key) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def random_signed(key: int, count: int) -> NDArray[np.float32]:
    whole = (random_bits(key, count) >> np.uint64(40)).astype(np.float32)
    return whole * np.float32(2**-23) - np.float32(1)


def random_tokens(key: int, count: int, vocabulary: int) -> list[int]:
    return [int(bits) % vocabulary for bits in random_bits(key, count)]


def describe_tensor(name: str, shape: list[int], inputs: int) -> dict[str, Any]:
    """Each weight is large enough to matter, and attention is sharp enough for positions to."""
    if len(shape) in (2, 3):
        mean, amplitude = 0, math.sqrt(3 / inputs) * (1.25 if "q_proj" in name or "k_proj" in name else 1)
    else:
        mean, amplitude = (1, 0.5) if name.endswith("weight") else (0, 0.25)
    # A short binary fraction reads the same in every language and precision.
    return {"name": name, "shape": shape, "mean": mean, "amplitude": round(amplitude * 1024) / 1024}


def fit_to_family(tensor: dict[str, Any], model_type: str) -> dict[str, Any]:
    name = tensor["name"]
    if special := SPECIAL_VECTORS.get(name.rpartition(".")[2]):
        return tensor | {"mean": special[0], "amplitude": special[1]}
    if model_type.startswith(GAINS_LESS_ONE) and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor | {"mean": 0.25 if name.endswith(("q_norm.weight", "k_norm.weight")) else 0.5}
    if model_type == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
        # Some gates and ups reach their limit.
        return tensor | {"amplitude": tensor["amplitude"] * (4 if "gate_up" in name else 1 / 16)}
    return tensor


def renamed(name: str, case: Case) -> str:
    old = next((old for old in case.renamed if name.startswith(old)), "")
    return (case.renamed.get(old, "") + name.removeprefix(old)).removeprefix(case.dropped_prefix)


def as_on_the_hub(name: str, shape: list[int], model_type: str) -> list[tuple[str, list[int]]]:
    """transformers holds all of a layer's experts in two tensors, and saves them one by one."""
    gate, up, down = "gate_proj", "up_proj", "down_proj"
    if model_type == "mixtral":
        name, gate, up, down = name.replace(".mlp.", ".block_sparse_moe."), "w1", "w3", "w2"
    if len(shape) < 3 or ".experts." not in name or model_type == "gpt_oss":
        return [(name, shape)]
    experts, _, fused = name.rpartition(".")
    modules = [gate, up] if fused == "gate_up_proj" else [down]
    return [
        (f"{experts}.{index}.{module}.weight", [shape[1] // len(modules), shape[2]])
        for index in range(shape[0])
        for module in modules
    ]


def in_float8(tensor: dict[str, Any], form: Float8) -> list[dict[str, Any]]:
    """The scales vary threefold, so that taking the wrong one shows."""
    name, (*stack, rows, columns) = tensor["name"], tensor["shape"]
    sizes = {"rows": rows, "down": math.ceil(rows / BLOCK), "across": math.ceil(columns / BLOCK), "1": 1}
    mean = round(tensor["amplitude"] / LARGEST * 2**20) / 2**20
    shape = stack + [sizes[size] for size in form.scale_shape]
    tensors = [
        tensor | {"amplitude": LARGEST, "type": "F8_E4M3"},
        {"name": name + form.suffix, "shape": shape, "mean": mean, "amplitude": mean / 2, "type": form.type},
    ]
    if form.input_scales:
        tensors.append(describe_tensor(name.removesuffix("weight") + "input_scale", [], 1))
    return tensors


def write_config(folder: Path, case: Case) -> list[dict[str, Any]]:
    """Returns the tensors that transformers wants for the config."""
    (folder / "config.json").write_text(json.dumps(case.config, indent=2))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = []
    model_type = model.config.model_type
    float4 = case.config.get("quantization_config", {}).get("quant_method") == "mxfp4"
    for own_name, parameter in model.named_parameters():
        transposed = isinstance(model.get_submodule(own_name.rpartition(".")[0]), transformers.Conv1D)
        stored = [(own_name, list(parameter.shape))]
        if not case.fused_experts:
            stored = as_on_the_hub(*stored[0], model_type)
        for name, shape in stored:
            inputs_first = transposed or (model_type == "gpt_oss" and len(shape) == 3)
            inputs = shape[-2 if inputs_first and len(shape) > 1 else -1]
            tensor = fit_to_family(describe_tensor(renamed(name, case), shape, inputs), model_type)
            if float4 and len(shape) == 3:
                tensors += in_float4(tensor)
                continue
            form = next((form for form in case.float8 if re.search(form.names, name)), None)
            tensors += in_float8(tensor, form) if form and len(shape) > 1 else [tensor]
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            tensors.append(describe_tensor(name, list(buffer.shape), 1) | {"type": "F32"})
    return tensors + [describe_tensor(name, shape, 1) for name, shape in case.buffers.items()]


def write_weights(folder: Path, tensors: list[dict[str, Any]], storage: str, reproducible: bool) -> None:
    """Reproducible weights are those that the C++ tests make from `tensors`; the others are made faster."""
    torch.manual_seed(0)
    weights = {}
    for seed, tensor in enumerate(tensors):
        count = math.prod(tensor["shape"])
        noise = (
            torch.from_numpy(random_signed(seed, count))
            if reproducible
            else torch.rand(count, device=DEVICE) * 2 - 1
        )
        values = tensor["mean"] + tensor["amplitude"] * noise
        weights[tensor["name"]] = (
            values.reshape(tensor["shape"]).to(STORAGE_TYPES[tensor.get("type", storage)]).cpu()
        )
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
