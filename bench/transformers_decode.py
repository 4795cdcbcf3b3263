"""Times transformers' batch-1 decoding on the CPU, to compare with `katydid bench throughput`.

    python bench/transformers_decode.py MODEL --input-len 128 --output-len 128
    katydid bench throughput MODEL --device cpu --input-len 128 --output-len 128 --concurrency 1 --json

Needs torch and transformers. Prints one JSON object for each precision.
"""

import argparse
import json
import os
import statistics
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def time_request(model: Any, input_len: int, output_len: int) -> tuple[float, float]:
    """Milliseconds to the first token, and for each later one, of a greedy reply to a random prompt.

    The loop calls the model directly, which is a little faster than `generate`.
    """
    tokens = torch.randint(model.config.vocab_size, (1, input_len))
    cache = None
    times = [time.perf_counter()]
    with torch.inference_mode():
        for _ in range(output_len):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = output.past_key_values
            tokens = output.logits[:, -1].argmax(-1, keepdim=True)
            times.append(time.perf_counter())
    return (times[1] - times[0]) * 1e3, (times[-1] - times[1]) * 1e3 / (output_len - 1)


def measure(arguments: argparse.Namespace, dtype: str) -> dict[str, object]:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, dtype)).eval()
    torch.manual_seed(0)
    time_request(model, min(arguments.input_len, 64), 8)
    timings = []
    for index in range(arguments.num_prompts):
        timings.append(time_request(model, arguments.input_len, arguments.output_len))
        print(f"{dtype}: {index + 1}/{arguments.num_prompts} requests", file=sys.stderr)
    return {
        "device": f"CPU, {torch.get_num_threads()} threads",
        "dtype": dtype,
        "input_len": arguments.input_len,
        "output_len": arguments.output_len,
        "ttft_ms_p50": round(statistics.median(first for first, _ in timings), 3),
        "tpot_ms_p50": round(statistics.median(later for _, later in timings), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face repository, or a folder")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--num-prompts", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument(
        "--dtype", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"]
    )
    arguments = parser.parse_args()
    if min(arguments.input_len, arguments.num_prompts, arguments.threads) < 1 or arguments.output_len < 2:
        parser.error("--output-len must be at least 2, and the other counts at least 1")
    torch.set_num_threads(arguments.threads)
    for dtype in arguments.dtype:
        print(json.dumps(measure(arguments, dtype)), flush=True)


if __name__ == "__main__":
    main()
