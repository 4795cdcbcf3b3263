"""Prints transformers' perplexity on the windows that `katydid eval perplexity` scores. Needs torch."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

TEXT = Path(__file__).parent / "perplexity.txt"


def perplexity(folder: Path, text: Path, window: int, dtype: str) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain = text.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    tokens = tokenizer.encode(plain, add_special_tokens=False).ids
    sample = tokenizer.encode("a")
    opening = sample.ids[: sample.special_tokens_mask.index(0)]
    step = window - len(opening)
    windows = [opening + tokens[first : first + step] for first in range(0, len(tokens), step)]
    windows = [ids for ids in windows if len(ids) > 1]

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    model.to(device).eval()
    unscored = max(len(opening), 1)
    loss, count = 0.0, 0
    for ids in windows:
        inputs = torch.tensor([ids], device=device)
        with torch.no_grad():
            logits = model(inputs, use_cache=False).logits[0, unscored - 1 : -1].float()
        loss += float(torch.nn.functional.cross_entropy(logits, inputs[0, unscored:], reduction="sum"))
        count += len(ids) - unscored
    return {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, {device}, {dtype}",
        "perplexity": math.exp(loss / count),
        "tokens": count,
        "windows": len(windows),
        "window": window,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--window", type=int, default=2048)
    parser.add_argument("--dtype", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for dtype in arguments.dtype:
        print(json.dumps(perplexity(arguments.folder, arguments.text, arguments.window, dtype)))


if __name__ == "__main__":
    main()
