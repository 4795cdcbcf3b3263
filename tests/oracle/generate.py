"""Writes what transformers makes of a checkpoint, for tests/models to compare with. Needs torch.

docs/models.md has the commands. tests/support/expected.h describes the files.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from drafts import draft_cases
from float8 import quantize_inputs, write_widened
from hybrid_cases import HYBRID_CASES
from perplexity import TEXT, perplexity
from pooling import SEEDED, seeded_values, trained_values
from recipes import DEVICE, GAINS_LESS_ONE, random_tokens, write_config, write_weights
from routing import decisive_tokens, differently_routed, has_experts, routing
from seeded_cases import BLOCKS, CASES, LARGE_CONFIG, Case, attention_block
from selection import Selection, as_text, indexers, selecting, swap_distances

EXPECTED = Path(__file__).parent / "expected"
SAMPLES_PER_POSITION = 8
TRAINED_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
PROMPTS = [
    "The keeper of the lighthouse wrote in her log every evening. On the third of March she noted a falling "
    "barometer, two fishing boats heading home early, and a ship that she did not recognise. By midnight",
    "def is_prime(n):\n    if n < 2:\n        return False\n    for",
    "What is the capital of France?",
]


def load(folder: Path, dtype: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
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


def selections_of(model: Any, tokens: list[int]) -> list[Selection]:
    with selecting(model) as selections:
        if indexers(model):
            logits_of(model, tokens)
    return selections


def summarize(errors: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Takes each sequence's errors at the sampled logits, and at its best two."""
    sampled, best = (torch.cat(parts) for parts in zip(*errors, strict=True))
    return {
        "root_mean_square": float(sampled.square().mean().sqrt()),
        "largest": float(sampled.abs().max()),
        "largest_in_lead": float(best.diff().abs().max()),
    }


def compare(
    exact: Any, coarse: Any, token_lists: list[list[int]], new_tokens: int, given: list[list[Selection]]
) -> dict[str, Any]:
    """The last `new_tokens` of each list are those that a greedy choice is recorded for."""
    sequences: list[dict[str, Any]] = []
    errors, own_selection_errors, swaps = [], [], []
    greedy_differences = routing_differences = 0
    for seed, tokens in enumerate(token_lists):
        with selecting(exact, given[seed]), routing(exact) as routes:
            logits = logits_of(exact, tokens)
        with selecting(coarse, given[seed], float8=True) as selections, routing(coarse) as coarse_routes:
            coarse_logits = logits_of(coarse, tokens)
        error = coarse_logits - logits
        columns = random_tokens(seed, len(tokens) * SAMPLES_PER_POSITION, logits.shape[1])
        sample = torch.tensor(columns, device=DEVICE).view(len(tokens), -1)
        best = logits.topk(2)
        errors.append((error.gather(1, sample), error.gather(1, best.indices)))
        choosing = slice(-new_tokens - 1, -1)
        leads = rounded(-best.values.diff()[choosing])
        greedy_differences += int((coarse_logits.argmax(1) != logits.argmax(1))[choosing].sum())
        sequences.append({"tokens": tokens, "leads": leads, "logits": rounded(logits.gather(1, sample))})
        if (choices := best.indices[choosing, 0].tolist()) != tokens[-new_tokens:]:
            sequences[-1]["choices"] = choices
        routing_differences += differently_routed(routes, coarse_routes)
        if selections:
            swaps += map(swap_distances, given[seed], selections)
            with selecting(coarse, float8=True):
                error = logits_of(coarse, tokens) - logits
            own_selection_errors.append((error.gather(1, sample), error.gather(1, best.indices)))

    summary = summarize(errors) | {"greedy_differences": greedy_differences}
    # Prompts no longer than index_topk leave nothing to select.
    if swaps and len(distances := torch.cat(swaps)):
        farthest = float(distances.max())
        summary["selection"] = {"swaps": len(distances), "farthest_swap": farthest}
        summary["with_own_selection"] = summarize(own_selection_errors)
        for sequence, layers in zip(sequences, given, strict=True):
            sequence["selections"] = [as_text(layer, farthest) for layer in layers]
    if has_experts(exact):
        summary["routing_differences"] = routing_differences
    return {"bfloat16_error": summary, "sequences": sequences}


def expected_values(
    folder: Path, prompts: list[list[int]], new_tokens: int, quantization: str = "", decisive: bool = False
) -> dict[str, Any]:
    """With `decisive`, a mixture of experts gets as many other tokens, which keep its routing from ties."""
    with tempfile.TemporaryDirectory() as widened:
        float8_weights = write_widened(folder, Path(widened), at_load=bool(quantization))
        plain = Path(widened) if any(Path(widened).iterdir()) else folder
        exact, coarse = load(plain, torch.float32), load(plain, torch.bfloat16)
    if decisive and has_experts(exact):
        token_lists = [decisive_tokens(exact, len(prompt), len(prompt) + new_tokens) for prompt in prompts]
    else:
        token_lists = [continue_greedily(exact, prompt, new_tokens) for prompt in prompts]
    gains = [
        name.removeprefix(f"{exact.base_model_prefix}.").removeprefix("language_model.")
        for name, _ in exact.named_parameters()
        if name.endswith(("layernorm.weight", "ln_1.weight")) and "vision" not in name
    ]
    rope = getattr(exact.config.get_text_config(), "rope_parameters", None) or {}
    if any("q_norm" in name for name, _ in exact.named_parameters()):
        del gains[0]  # the heads' own norms undo most of a change in the gain before attention
    if "q_a_layernorm" in gains[0]:
        del gains[0]  # it only sharpens attention, which FP8 can drown
    given = [selections_of(exact, tokens) for tokens in token_lists]
    compared = compare(exact, coarse, token_lists, new_tokens, given)
    expected = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, {DEVICE}",
        "bfloat16_error": compared["bfloat16_error"],
        "norm_gain": gains[0],
        "rope_theta": rope.get("full_attention", rope).get("rope_theta"),
        "sequences": compared["sequences"],
    }
    if exact.config.model_type.startswith(GAINS_LESS_ONE):
        expected["gain_offset"] = 1
    if has_experts(exact):
        expected["experts_per_token"] = exact.config.num_experts_per_tok
    if indexers(exact):
        # transformers fixes this for each class.
        expected["indexer_rope_interleave"] = exact.config.model_type == "glm_moe_dsa"
    if quantization:
        expected["quantization"] = quantization
    if float8_weights:
        quantize_inputs(exact, float8_weights)
        quantize_inputs(coarse, float8_weights)
        for key, value in compare(exact, coarse, token_lists, new_tokens, given).items():
            expected[f"float8_input_{key}"] = value
    return expected


def write_expected(path: Path, expected: dict[str, Any]) -> None:
    """Gives a line to each key and to each element of a list, so that a diff can be read."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"
        return json.dumps(value)

    path.write_text(
        "{\n" + ",\n".join(f'"{key}": {text(value)}' for key, value in expected.items()) + "\n}\n"
    )
    print(path, *(value for key, value in expected.items() if key.endswith("bfloat16_error")))


def random_prompts(config: dict[str, Any], tokens: int) -> list[list[int]]:
    vocabulary = config.get("text_config", config)["vocab_size"]
    return [random_tokens(length, length, vocabulary) for length in (tokens, 5)]


def generate_seeded(names: list[str]) -> None:
    cases = CASES | HYBRID_CASES
    for name in names or cases:
        case = cases[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            tensors = write_config(folder, case)
            write_weights(folder, tensors, case.storage, reproducible=True)
            prompts = random_prompts(case.config, case.prompt)
            manifest = {
                "config": case.config,
                "storage": case.storage,
                "shards": case.shards,
                "tensors": tensors,
            }
            if case.modelopt_file:
                manifest["modelopt_file"] = case.modelopt_file
            expected = expected_values(folder, prompts, 8, case.quantization, decisive=True)
            if any(
                isinstance(value, dict) and value.get("routing_differences") for value in expected.values()
            ):
                raise SystemExit(f"BF16 chooses other experts in {name}, so its error would be no yardstick")
            write_expected(EXPECTED / "seeded" / f"{name}.json", manifest | expected)


def generate_for_folder(folder: Path, output: Path, quantization: str = "") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPTS[-1]}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    write_expected(output, expected_values(folder, prompts, 32, quantization))


def generate_trained() -> None:
    from huggingface_hub import snapshot_download

    for name in TRAINED_MODELS:
        folder = snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]
        )
        generate_for_folder(Path(folder), EXPECTED / "trained" / f"{name.partition('/')[2]}.json")
        if name == TRAINED_MODELS[0]:
            values = perplexity(Path(folder), TEXT, 512, "bfloat16")
            write_expected(EXPECTED / "trained" / "perplexity.json", values)


def generate_pooled() -> None:
    for name, (config, pooling) in SEEDED.items():
        write_expected(EXPECTED / "pooled" / f"{name}.json", seeded_values(config, pooling))
    write_expected(EXPECTED / "trained" / "pooled.json", trained_values())


def generate_random(folder: Path, config: dict[str, Any], tokens: int) -> None:
    folder.mkdir(parents=True)
    quantization = config.get("quantization_config")
    float8 = quantization and "weight_block_size" in quantization
    if quantization and not float8 and quantization.get("quant_method") != "mxfp4":
        raise SystemExit("of the quantised formats, only block FP8 and MXFP4 can be made at random")
    case = Case(config, float8=[BLOCKS] if float8 else [])
    write_weights(folder, write_config(folder, case), "BF16", reproducible=False)
    prompts = random_prompts(config, tokens)
    write_expected(folder / "expected.json", expected_values(folder, prompts, 16, decisive=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    seeded = modes.add_parser("seeded", help="regenerate expected/seeded")
    seeded.add_argument("names", nargs="*", help="by default, all")
    modes.add_parser("trained", help="regenerate expected/trained")
    modes.add_parser("pooled", help="regenerate the expected embeddings and scores")
    modes.add_parser("drafts", help="regenerate expected/drafts")
    existing = modes.add_parser("folder", help="write expected values for a checkpoint that has a tokenizer")
    existing.add_argument("folder", type=Path)
    existing.add_argument("output", type=Path)
    existing.add_argument("--quantization", choices=["fp8"], default="", help="as when serving")
    random = modes.add_parser("random", help="make a random checkpoint in a new folder, with expected.json")
    random.add_argument("folder", type=Path)
    random.add_argument("--config", type=Path, help="by default, two layers of Llama-3.1-8B")
    random.add_argument("--tokens", type=int, default=1100)
    blocks = modes.add_parser("blocks", help="as random, for one attention block of each latent model")
    blocks.add_argument("folder", type=Path, help="gets a folder for each model")
    blocks.add_argument("models", type=Path, nargs="+", help="folders that hold a config.json")
    blocks.add_argument("--tokens", type=int, default=6200)
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if arguments.mode == "seeded":
        generate_seeded(arguments.names)
    elif arguments.mode == "trained":
        generate_trained()
    elif arguments.mode == "pooled":
        generate_pooled()
    elif arguments.mode == "drafts":
        for name, expected in draft_cases().items():
            write_expected(EXPECTED / "drafts" / f"{name}.json", expected)
    elif arguments.mode == "folder":
        generate_for_folder(arguments.folder, arguments.output, arguments.quantization)
    elif arguments.mode == "blocks":
        for model in arguments.models:
            config = attention_block(json.loads((model / "config.json").read_text("utf-8-sig")))
            generate_random(arguments.folder / model.name, config, arguments.tokens)
    else:
        config = json.loads(arguments.config.read_text("utf-8-sig")) if arguments.config else LARGE_CONFIG
        generate_random(arguments.folder, config, arguments.tokens)


if __name__ == "__main__":
    main()
