"""Compares Katydid on the CPU with the llama.cpp programs on PATH, at the same weights, threads and bits.

One client drives each server in turn. The peer runs as each of --peers, and in 16 bits on each of
--wide-kinds; each figure is the best that a side reached. A ratio above 1 means that Katydid leads.
"""

import argparse
import csv
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import timeit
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
# Tokens in and tokens out.
LENGTHS = {"prefill": (512, 1), "decode": (16, 64), "serving": (64, 64)}
# Requests in a row, where one at a time runs. Their median counts.
REPEATS = {"135m": 3, "1b": 1}

# The case, our figure, the peer's, and whether more is better.
Row = tuple[str, float, float, bool]


def memory_bandwidth(threads: int) -> float:
    """In bytes a second. A core may read several rows at once, as BLAS does, faster than it reads one."""
    matrix = np.ones((512, 262160), np.float32)
    parts = np.array_split(matrix, threads)
    with ThreadPoolExecutor(threads) as pool:
        one_stream = timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1)
        several = timeit.repeat(
            lambda: list(pool.map(lambda part: part @ part[0], parts)), number=1, repeat=30
        )
    return matrix.nbytes / min(one_stream + several)


def tokens_per_second(katydid: str, folder: Path, server: Server, case: str, repeats: int) -> float:
    inputs, outputs = LENGTHS[case]
    prompts, concurrency = (CHATS, CHATS) if case == "serving" else (repeats, 1)
    command = [katydid, "bench", "throughput", str(folder), "--url", server.url, "--json"]
    command += [f"--input-len={inputs}", f"--output-len={outputs}"]
    command += [f"--num-prompts={prompts}", f"--concurrency={concurrency}"]
    result = json.loads(subprocess.check_output(command))
    if case == "serving":
        return float(result["output_tokens_per_s"])
    return (
        1000 * inputs / float(result["ttft_ms_p50"])
        if case == "prefill"
        else 1000 / float(result["tpot_ms_p50"])
    )


def compare_speed(options: argparse.Namespace, name: str, folder: Path, bits: int) -> Iterator[Row]:
    kinds = options.wide_kinds if bits == 16 else PEER_KINDS[bits]
    files = [peer_file(folder, options.work / name, kind) for kind in kinds]
    for slots, cache_tokens, group in ((1, 1024, ["prefill", "decode"]), (CHATS, 4096, ["serving"])):
        cases = [case for case in group if case in options.cases]
        if not cases:
            continue
        commands = {"Katydid": our_command(options.katydid, folder, bits, options.threads, cache_tokens)}
        for file, peer in itertools.product(files, options.peers):
            commands[f"{peer} on {file.name}"] = peer_command(
                shlex.split(peer), file, options.threads, cache_tokens, slots
            )
        figures = defaultdict(list)
        for label, command in list(commands.items()) * options.rounds:
            side = "ours" if label == "Katydid" else "peer"
            with serving(command) as server:
                speeds = {
                    case: tokens_per_second(options.katydid, folder, server, case, REPEATS[name])
                    for case in cases
                }
                run = speeds | {"memory": server.peak_mebibytes()}
            for case, figure in run.items():
                figures[case, side].append(figure)
            print(f"{label}:", *(f"{case} {figure:.1f}" for case, figure in run.items()), file=sys.stderr)
            if side == "ours":
                if "decode" in cases:  # now, since on a shared host it varies from minute to minute
                    figures["bandwidth", side].append(memory_bandwidth(options.threads))
                size, unit = re.findall(r"weights ([\d.]+) ([MG])iB", server.log)[0]
                weight_bytes = float(size) * (1 << 20 if unit == "M" else 1 << 30)
            elif "AVX2 = 1" not in server.log and platform.machine() == "x86_64" and not options.slow_peer:
                raise SystemExit(
                    f"{command[0]} was built without AVX2, so it is far from its best. "
                    "docs/performance.md says how to get a fair one; --slow-peer goes on with this."
                )
        for case in cases:
            yield f"{case}_{name}_{bits}", max(figures[case, "ours"]), max(figures[case, "peer"]), True
        yield (
            f"memory_{name}_{bits}_{slots}",
            min(figures["memory", "ours"]),
            min(figures["memory", "peer"]),
            False,
        )
        if "decode" in cases:
            bandwidth = max(figures["bandwidth", "ours"])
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
    for name in options.models:
        folder = trained_model() if name == "135m" else random_model(options.work / name)
        for bits in options.bits:
            yield from compare_speed(options, name, folder, bits)
        if name == "135m" and "divergence" in options.cases:
            yield from compare_divergence(options, name, folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run peer-cpu", description=__doc__)
    parser.add_argument("--katydid", default=str(ROOT / "build/release/katydid"), help="the program")
    parser.add_argument("--out", default="/dev/stdout", help="a CSV file")
    parser.add_argument("--models", nargs="+", choices=["135m", "1b"], default=["135m", "1b"])
    parser.add_argument("--bits", nargs="+", type=int, choices=list(PEER_KINDS), default=list(PEER_KINDS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--peers",
        nargs="+",
        metavar="COMMAND",
        default=["llama-server --flash-attn on", "llama-server --flash-attn off"],
        help="builds and settings of llama-server; by default with flash attention and without",
    )
    parser.add_argument("--slow-peer", action="store_true", help="accept a peer without AVX2")
    parser.add_argument("--wide-kinds", nargs="+", choices=PEER_KINDS[16], default=PEER_KINDS[16])
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--text", type=Path, default=ROOT / "docs/architecture.md", help="for the divergence")
    parser.add_argument(
        "--work", type=Path, default=ROOT / ".cache/peer-models", help="keeps 11 GB of models"
    )
    options = parser.parse_args()
    for program in ["llama-quantize", "llama-perplexity", *(peer.split(" ")[0] for peer in options.peers)]:
        if shutil.which(program) is None:
            parser.error(f"{program} is not on PATH")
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
