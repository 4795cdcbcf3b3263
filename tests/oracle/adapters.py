"""Writes what PEFT makes of random LoRA adapters on seeded checkpoints, for tests/engine to compare with."""

import json
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from generate import EXPECTED, load, logits_of, rounded, write_expected
from recipes import describe_tensor, write_weights
from safetensors.torch import load_file

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SEVEN = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# Each has its seeded checkpoint, its LoraConfig and how its tensors are stored.
CASES: dict[str, tuple[str, dict[str, Any], str]] = {
    "llama": ("llama_biases", {"target_modules": SEVEN, "r": 8, "lora_alpha": 6}, "F32"),
    "llama_patterns": (
        "llama_defaults",
        {
            "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
            "exclude_modules": ["model.layers.0.mlp.up_proj"],
            "r": 4,
            "lora_alpha": 1,
            "use_rslora": True,
            "rank_pattern": {"layers.1.self_attn.v_proj": 21, "proj": 2, "down_.*": 7},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 4.5, "v_proj": 3},
        },
        "BF16",
    ),
    "qwen3": ("qwen3_biases", {"target_modules": "all-linear", "r": 40, "lora_alpha": 20}, "F16"),
    "phi3": ("phi3_window", {"target_modules": "all-linear", "lora_alpha": 6}, "F32"),
    "gpt2": (
        "gpt2_original",
        {"target_modules": "all-linear", "lora_alpha": 6, "fan_in_fan_out": True},
        "F32",
    ),
    "gemma3": ("gemma3_multimodal", {"target_modules": SEVEN, "lora_alpha": 6}, "F32"),
    "qwen3_5": ("qwen3_5_multimodal", {"target_modules": "all-linear", "lora_alpha": 6}, "F32"),
    "qwen3_next": (
        "qwen3_next",
        {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]},
        "F32",
    ),
    "deepseek": ("deepseek_v3_yarn", {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "o_proj"]}, "F32"),
}


def logprobs_of(model: Any, tokens: list[int]) -> Any:
    following = torch.tensor(tokens[1:], device=model.device)[:, None]
    return logits_of(model, tokens)[:-1].log_softmax(1).gather(1, following).flatten()


def expected_values(name: str, settings: dict[str, Any], storage: str, folder: Path) -> dict[str, Any]:
    base = json.loads((EXPECTED / "seeded" / f"{name}.json").read_text())
    (folder / "config.json").write_text(json.dumps(base["config"]))
    write_weights(folder, base["tensors"], base["storage"], reproducible=True)
    tokens = base["sequences"][0]["tokens"]

    # PEFT says what the files hold, and only the values are ours.
    adapter = folder / "adapter"
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    peft.get_peft_model(load(folder, torch.float32), config).save_pretrained(adapter)
    saved = load_file(adapter / "adapter_model.safetensors")
    tensors = [describe_tensor(key, list(value.shape), value.shape[1]) for key, value in saved.items()]
    write_weights(adapter, tensors, storage, reproducible=True)
    (adapter / "model.safetensors").replace(adapter / "adapter_model.safetensors")

    exact, coarse = (
        logprobs_of(
            peft.PeftModel.from_pretrained(load(folder, dtype), adapter, autocast_adapter_dtype=False), tokens
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    return {
        "base": name,
        "config": json.loads((adapter / "adapter_config.json").read_text())
        | {"base_model_name_or_path": name},
        "storage": storage,
        "shards": 1,
        "tensors": tensors,
        "made_with": f"peft {peft.__version__}, transformers {transformers.__version__}",
        "bfloat16_error": float((coarse - exact).square().mean().sqrt()),
        "sequences": [{"tokens": tokens, "logprobs": rounded(exact)}],
    }


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_expected(EXPECTED / "adapters" / f"{name}.json", expected_values(*case, Path(folder)))


if __name__ == "__main__":
    main()
