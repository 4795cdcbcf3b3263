"""Writes what transformers makes of a checkpoint, for tests/models to compare with. Needs torch.

docs/models.md has the commands. tests/models/expected.h describes the files.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import save_file
from seeded_cases import CASES, LARGE_CONFIG, Case

EXPECTED = Path(__file__).parent / "expected"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STORAGE_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
SAMPLES_PER_POSITION = 8
TRAINED_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
PROMPTS = [
    "The keeper of the lighthouse wrote in her log every evening. On the third of March she noted a falling "
    "barometer, two fishing boats heading home early, and a ship that she did not recognise. By midnight",
    "def is_prime(n):\n    if n < 2:\n        return False\n    for",
    "What is the capital of France?",
]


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
    if len(shape) == 2:
        mean, amplitude = 0, math.sqrt(3 / inputs) * (1.25 if "q_proj" in name or "k_proj" in name else 1)
    else:
        mean, amplitude = (1, 0.5) if name.endswith("weight") else (0, 0.25)
    # A short binary fraction reads the same in every language and precision.
    return {"name": name, "shape": shape, "mean": mean, "amplitude": round(amplitude * 1024) / 1024}


def write_config(folder: Path, case: Case) -> list[dict[str, Any]]:
    """Returns the tensors that transformers wants for the config."""
    (folder / "config.json").write_text(json.dumps(case.config, indent=2))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = []
    for name, parameter in model.named_parameters():
        shape = list(parameter.shape)
        transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), transformers.Conv1D)
        tensors.append(
            describe_tensor(name.removeprefix(case.dropped_prefix), shape, shape[0 if transposed else -1])
        )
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
        weights[tensor["name"]] = values.reshape(tensor["shape"]).to(STORAGE_TYPES[storage]).cpu()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def load(folder: Path, dtype: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        raise SystemExit(f"{folder} lacks {sorted(report['missing_keys'])}")
    return model.to(DEVICE).eval()


def logits_of(model: Any, tokens: list[int]) -> Any:
    return model(torch.tensor([tokens], device=DEVICE), use_cache=False).logits[0].float()


def continue_greedily(model: Any, prompt: list[int], count: int) -> list[int]:
    # Not `generate`, which would apply the checkpoint's penalties and stop at its end token.
    tokens, cache, fresh = list(prompt), None, prompt
    for _ in range(count):
        output = model(torch.tensor([fresh], device=DEVICE), past_key_values=cache, use_cache=True)
        cache, fresh = output.past_key_values, [int(output.logits[0, -1].argmax())]
        tokens += fresh
    return tokens


def rounded(values: Any) -> list[float]:
    return [round(value, 5) for value in values.flatten().tolist()]


def expected_values(folder: Path, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
    exact, coarse = load(folder, torch.float32), load(folder, torch.bfloat16)
    sequences, errors, lead_errors = [], [], []
    greedy_differences = 0
    for seed, prompt in enumerate(prompts):
        tokens = continue_greedily(exact, prompt, new_tokens)
        logits = logits_of(exact, tokens)
        coarse_logits = logits_of(coarse, tokens)
        error = coarse_logits - logits
        columns = random_tokens(seed, len(tokens) * SAMPLES_PER_POSITION, logits.shape[1])
        sample = torch.tensor(columns, device=DEVICE).view(len(tokens), -1)
        errors.append(error.gather(1, sample).flatten())
        best = logits.topk(2)
        lead_errors.append(error.gather(1, best.indices).diff())
        choosing = slice(len(prompt) - 1, -1)
        leads = rounded(-best.values.diff()[choosing])
        greedy_differences += int((coarse_logits.argmax(1) != logits.argmax(1))[choosing].sum())
        sequences.append({"tokens": tokens, "leads": leads, "logits": rounded(logits.gather(1, sample))})

    all_errors = torch.cat(errors)
    gains = [
        name for name, _ in exact.named_parameters() if name.endswith(("layernorm.weight", "ln_1.weight"))
    ]
    return {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, {DEVICE}",
        "bfloat16_error": {
            "root_mean_square": float(all_errors.square().mean().sqrt()),
            "largest": float(all_errors.abs().max()),
            "largest_in_lead": float(torch.cat(lead_errors).abs().max()),
            "greedy_differences": greedy_differences,
        },
        "norm_gain": gains[0].removeprefix(f"{exact.base_model_prefix}."),
        "rope_theta": (getattr(exact.config, "rope_parameters", None) or {}).get("rope_theta"),
        "sequences": sequences,
    }


def write_expected(path: Path, expected: dict[str, Any]) -> None:
    """Gives a line to each key and to each element of a list, so that a diff can be read."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"
        return json.dumps(value)

    path.write_text(
        "{\n" + ",\n".join(f'"{key}": {text(value)}' for key, value in expected.items()) + "\n}\n"
    )
    print(path, expected["bfloat16_error"])


def generate_seeded(names: list[str]) -> None:
    for name in names or CASES:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            tensors = write_config(folder, case)
            write_weights(folder, tensors, case.storage, reproducible=True)
            prompts = [random_tokens(length, length, case.config["vocab_size"]) for length in (82, 5)]
            manifest = {
                "config": case.config,
                "storage": case.storage,
                "shards": case.shards,
                "tensors": tensors,
            }
            write_expected(
                EXPECTED / "seeded" / f"{name}.json", manifest | expected_values(folder, prompts, 8)
            )


def generate_for_folder(folder: Path, output: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPTS[-1]}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    write_expected(output, expected_values(folder, prompts, 32))


def generate_trained() -> None:
    from huggingface_hub import snapshot_download

    for name in TRAINED_MODELS:
        folder = snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]
        )
        generate_for_folder(Path(folder), EXPECTED / "trained" / f"{name.partition('/')[2]}.json")


def generate_random(folder: Path, config: dict[str, Any], tokens: int) -> None:
    folder.mkdir(parents=True)
    write_weights(folder, write_config(folder, Case(config)), "BF16", reproducible=False)
    prompts = [random_tokens(length, length, config["vocab_size"]) for length in (tokens, 5)]
    write_expected(folder / "expected.json", expected_values(folder, prompts, 16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    seeded = modes.add_parser("seeded", help="regenerate expected/seeded")
    seeded.add_argument("names", nargs="*", help="by default, all")
    modes.add_parser("trained", help="regenerate expected/trained")
    existing = modes.add_parser("folder", help="write expected values for a checkpoint that has a tokenizer")
    existing.add_argument("folder", type=Path)
    existing.add_argument("output", type=Path)
    random = modes.add_parser("random", help="make a random checkpoint in a new folder, with expected.json")
    random.add_argument("folder", type=Path)
    random.add_argument("--config", type=Path, help="by default, two layers of Llama-3.1-8B")
    random.add_argument("--tokens", type=int, default=1100)
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if arguments.mode == "seeded":
        generate_seeded(arguments.names)
    elif arguments.mode == "trained":
        generate_trained()
    elif arguments.mode == "folder":
        generate_for_folder(arguments.folder, arguments.output)
    else:
        config = json.loads(arguments.config.read_text("utf-8-sig")) if arguments.config else LARGE_CONFIG
        generate_random(arguments.folder, config, arguments.tokens)


if __name__ == "__main__":
    main()
