"""Times a server from its launch to its first answer, with a random BF16 checkpoint in the page cache.

    python3 bench/start_up.py KATYDID CONFIG FOLDER [flags of serve]

CONFIG is the config.json of a Llama. The checkpoint is written to FOLDER, unless that exists. Needs numpy.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

SHARDS = 8
POOL_ELEMENTS = 4_000_037  # a prime, so that no two rows start alike

Shapes = dict[str, list[int]]


def llama_shapes(config: dict[str, Any]) -> Shapes:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    keys = config.get("num_key_value_heads", heads) * head_size
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [heads * head_size, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, heads * head_size],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = [config["vocab_size"], hidden]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def as_bfloat16(values: Any) -> memoryview:
    return memoryview((values.astype(np.float32).view(np.uint32) >> 16).astype("<u2").tobytes())


def write_shard(path: Path, shapes: Shapes, noise: memoryview) -> None:
    """Matrices repeat `noise`, since drawing every element would take longer than writing it."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            source = noise if len(shape) == 2 else as_bfloat16(np.ones(shape))
            for left in range(2 * math.prod(shape), 0, -len(source)):
                file.write(source[:left])


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    shapes = llama_shapes(config)
    noise = as_bfloat16(np.random.default_rng(0).normal(0, config["hidden_size"] ** -0.5, POOL_ELEMENTS))
    # Dealt out by size, so that the threads end together.
    names = sorted(shapes, key=lambda name: math.prod(shapes[name]))
    shards = {f"model-{n + 1:05}-of-{SHARDS:05}.safetensors": names[n::SHARDS] for n in range(SHARDS)}
    folder.mkdir(parents=True)
    with ThreadPoolExecutor(SHARDS) as threads:
        writes = [
            threads.submit(write_shard, folder / file, {name: shapes[name] for name in held}, noise)
            for file, held in shards.items()
        ]
    for write in writes:
        write.result()
    index = {"weight_map": {name: file for file, held in shards.items() for name in held}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))


def time_first_answer(command: list[str]) -> None:
    start = time.monotonic()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.search(r"serving .* at (http\S+)", line):
                    break
            else:
                raise SystemExit("the server did not start")
            body = {"input_ids": list(range(1, 33)), "sampling_params": {"max_new_tokens": 4}}
            request = urllib.request.Request(
                f"{address[1]}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                tokens = json.load(reply)["meta_info"]["completion_tokens"]
            seconds = time.monotonic() - start
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            memory = f", at most {int(peak[1]) * 1024 / 1e6:.0f} MB resident" if peak else ""
            print(f"answered with {tokens} tokens {seconds:.2f} s after launch{memory}")
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("katydid")
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        start = time.monotonic()
        write_checkpoint(json.loads(arguments.config.read_text("utf-8-sig")), arguments.folder)
        print(f"wrote {arguments.folder} in {time.monotonic() - start:.1f} s", file=sys.stderr)
    flags = ["--port", "0", *arguments.flags]
    if "--tokenizer-path" not in flags and not (arguments.folder / "tokenizer.json").exists():
        flags.append("--skip-tokenizer-init")
    time_first_answer([arguments.katydid, "serve", str(arguments.folder), *flags])


if __name__ == "__main__":
    main()
