"""Compares Katydid on the CPU with the llama.cpp programs on PATH, at the same weights, threads and bits.

One client drives each server in turn. The peer runs with flash attention and without, and in 16 bits as F16
and as BF16; each figure is the best that a side reached. A ratio above 1 means that Katydid leads.
"""

import argparse
import csv
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.peer import divergence
from bench.peer.models import peer_file, random_model, trained_model
from bench.peer.servers import PEER_KINDS, Server, our_command, peer_command, serving

ROOT = Path(__file__).parents[2]
CASES = ["prefill", "decode", "serving", "divergence"]
CHATS = 16
# Tokens in, tokens out, and requests, which run at once only when serving.
WORKLOADS = {"prefill": (512, 1, 1), "decode": (16, 64, 1), "serving": (128, 64, CHATS)}

# The case, our figure, the peer's, and whether more is better.
Row = tuple[str, float, float, bool]


def memory_bandwidth(threads: int) -> float:
    """In bytes a second."""
    pieces = [np.ones((1 << 28) // threads, np.int32) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, pieces))
            times.append(time.perf_counter() - start)
    return sum(piece.nbytes for piece in pieces) / min(times)


def tokens_per_second(katydid: str, folder: Path, server: Server, case: str) -> float:
    flags = zip(["--input-len", "--output-len", "--num-prompts"], WORKLOADS[case], strict=True)
    command = [katydid, "bench", "throughput", str(folder), "--url", server.url, "--json"]
    result = json.loads(subprocess.check_output(command + [f"{flag}={value}" for flag, value in flags]))
    if case == "decode":
        return 1000 / float(result["tpot_ms_p50"])
    return float(result["input_tokens_per_s" if case == "prefill" else "output_tokens_per_s"])


def compare_speed(
    options: argparse.Namespace, name: str, folder: Path, bits: int, bandwidth: float
) -> Iterator[Row]:
    files = [peer_file(folder, options.work / name, kind) for kind in PEER_KINDS[bits]]
    for slots, cache_tokens, group in ((1, 1024, ["prefill", "decode"]), (CHATS, 4096, ["serving"])):
        cases = [case for case in group if case in options.cases]
        if not cases:
            continue
        commands = [("ours", our_command(options.katydid, folder, bits, options.threads, cache_tokens))]
        commands += [
            ("peer", peer_command(file, flash, options.threads, cache_tokens, slots))
            for file in files
            for flash in ("on", "off")
        ]
        figures = defaultdict(list)
        for side, command in commands * options.rounds:
            with serving(command) as server:
                for case in cases:
                    figures[case, side].append(tokens_per_second(options.katydid, folder, server, case))
                figures["memory", side].append(server.peak_mebibytes())
            if side == "peer" and "AVX2 = 1" not in server.log and platform.machine() == "x86_64":
                warnings.warn(
                    "this llama.cpp was built without AVX2, so it is far from its best", stacklevel=1
                )
            if side == "ours":
                size, unit = re.findall(r"weights ([\d.]+) ([MG])iB", server.log)[0]
                weight_bytes = float(size) * (1 << 20 if unit == "M" else 1 << 30)
        for case in cases:
            yield f"{case}_{name}_{bits}", max(figures[case, "ours"]), max(figures[case, "peer"]), True
        yield (
            f"memory_{name}_{bits}_{slots}",
            min(figures["memory", "ours"]),
            min(figures["memory", "peer"]),
            False,
        )
        if "decode" in cases:
            share = weight_bytes * max(figures["decode", "ours"]) / bandwidth
            print(f"Decoding reads weights at {share:.0%} of {bandwidth / 1e9:.1f} GB/s", file=sys.stderr)


def compare_divergence(options: argparse.Namespace, name: str, folder: Path) -> Iterator[Row]:
    def peer(bits: int) -> tuple[divergence.Tokens, divergence.Floats]:
        file = peer_file(folder, options.work / name, PEER_KINDS[bits][0])
        return divergence.peer_scores(file, options.text, options.threads)

    windows, scores = peer(16)
    kept = divergence.likeliest(scores)

    def ours(bits: int) -> divergence.Floats:
        with serving(our_command(options.katydid, folder, bits, options.threads, 1024)) as server:
            return divergence.our_scores(server.url, windows, kept)

    our_wide, peer_wide = ours(16), np.take_along_axis(scores, kept[:, None], 2)
    print(
        f"In 16 bits the sides diverge by {divergence.divergence(our_wide, peer_wide):.1e}", file=sys.stderr
    )
    for bits in sorted(set(options.bits) - {16}):
        theirs = divergence.divergence(peer_wide, np.take_along_axis(peer(bits)[1], kept[:, None], 2))
        yield f"divergence_{name}_{bits}", divergence.divergence(our_wide, ours(bits)), theirs, False


def compare(options: argparse.Namespace) -> Iterator[Row]:
    bandwidth = memory_bandwidth(options.threads)
    for name in options.models:
        folder = trained_model() if name == "135m" else random_model(options.work / name)
        for bits in options.bits:
            yield from compare_speed(options, name, folder, bits, bandwidth)
        if name == "135m" and "divergence" in options.cases:
            yield from compare_divergence(options, name, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run peer-cpu", description=__doc__)
    parser.add_argument("--katydid", default=str(ROOT / "build/release/katydid"), help="the program")
    parser.add_argument("--out", default="/dev/stdout", help="a CSV file")
    parser.add_argument("--models", nargs="+", choices=["135m", "1b"], default=["135m", "1b"])
    parser.add_argument("--bits", nargs="+", type=int, choices=list(PEER_KINDS), default=list(PEER_KINDS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--text", type=Path, default=ROOT / "docs/architecture.md", help="for the divergence")
    parser.add_argument(
        "--work", type=Path, default=ROOT / ".cache/peer-models", help="keeps 11 GB of models"
    )
    options = parser.parse_args()
    if shutil.which("llama-server") is None:
        parser.error("llama-server is not on PATH")
    options.work.mkdir(parents=True, exist_ok=True)
    with open(options.out, "a" if options.out == "/dev/stdout" else "w", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["case", "ours", "peer", "ratio"])
        for case, ours, peer, more_is_better in compare(options):
            writer.writerow(
                [case, f"{ours:.4g}", f"{peer:.4g}", f"{ours / peer if more_is_better else peer / ours:.2f}"]
            )


if __name__ == "__main__":
    main()
