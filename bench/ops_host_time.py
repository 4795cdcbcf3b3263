"""Times each function of katydid.ops on the host, and its kernels on the GPU. Needs PyTorch.

    python3 bench/ops_host_time.py [--batch 16]

A call's host time includes CUDA's own for its launches. To compare, the first lines time a launch of an empty
kernel and PyTorch's least op. The second column is with a workspace given, for the functions that take one.
"""

import argparse
import inspect
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from katydid import ops

FLOAT8 = torch.float8_e4m3fn
CONTEXT = 4096
PAGE = 64


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def floats(*shape: int) -> Any:
    return torch.rand(shape, device="cuda")


def tokens(*shape: int) -> tuple[Any, Any]:
    return normal(*shape, dtype=FLOAT8), floats(*shape[:-2], shape[-1] // 128, shape[-2]).mT


def weights(*shape: int) -> tuple[Any, Any]:
    return normal(*shape, dtype=FLOAT8), floats(*shape[:-2], shape[-2] // 128, shape[-1] // 128) / 64


def calls(batch: int) -> dict[str, partial[Any]]:
    """A decode step of about DeepSeek-V3.2's sizes, with a few experts, and of Llama-3.1-8B's attention."""
    pages = batch * CONTEXT // PAGE
    table = torch.randperm(pages, device="cuda").int().view(batch, -1)
    lengths = torch.full((batch,), CONTEXT, device="cuda").int()
    x, gate_up, down = normal(batch, 7168), weights(8, 4096, 7168), weights(8, 7168, 2048)
    shares, experts = floats(batch, 8).topk(2)
    m_indices = torch.arange(8, device="cuda").int().repeat_interleave(128)
    masked_m = torch.full((8,), 16, device="cuda").int()
    keys, values = normal(2, pages, PAGE, 8, 128)
    latent_queries, latents = normal(batch, 1, 128, 576), normal(pages, PAGE, 1, 576)
    latent_rest = {"out": normal(batch, 1, 128, 512), "softmax_scale": 0.1}
    index_cache = torch.randint(64, (pages, PAGE, 1, 132), device="cuda", dtype=torch.uint8)
    index_inputs = (normal(batch, 1, 64, 128, dtype=FLOAT8), index_cache, floats(batch, 64))
    chosen = floats(batch, pages * PAGE).topk(2048).indices.int()
    seeds = torch.arange(batch, device="cuda")
    return {
        "empty kernel": partial(torch.cuda._sleep, 0),
        "torch.neg": partial(torch.neg, x, out=x.clone()),
        "quantize": partial(ops.quantize, x, out=tokens(batch, 7168)),
        "gemm": partial(ops.gemm, tokens(batch, 7168), weights(4096, 7168), out=normal(batch, 4096)),
        "grouped_gemm": partial(
            ops.grouped_gemm, tokens(1024, 7168), gate_up, m_indices, out=normal(1024, 4096)
        ),
        "masked_gemm": partial(
            ops.masked_gemm,
            tokens(8, 1024, 7168),
            gate_up,
            masked_m,
            out=normal(8, 1024, 4096),
            expected_m=16,
        ),
        "fused_moe": partial(ops.fused_moe, x, gate_up, down, experts, shares, out=x.clone()),
        "paged_attention": partial(
            ops.paged_attention,
            normal(batch, 32, 128),
            keys,
            values,
            table,
            lengths,
            out=normal(batch, 32, 128),
        ),
        "mla": partial(ops.mla, latent_queries, latents, table, lengths, **latent_rest),
        "sparse_mla": partial(ops.sparse_mla, latent_queries, latents, chosen, **latent_rest),
        "index_scores": partial(ops.index_scores, *index_inputs, table, lengths, out=floats(batch, CONTEXT)),
        "top_k": partial(
            ops.top_k, floats(batch, CONTEXT), lengths, out=chosen.clone(), block_table=table, page_size=PAGE
        ),
        "sample": partial(
            ops.sample, 9 * floats(batch, 129280), seeds, lengths, out=seeds.clone(), top_p=0.9
        ),
    }


def host_microseconds(call: Callable[[], object]) -> float:
    """The median of bursts that are too short to fill the GPU's queue."""
    times = []
    for _ in range(40):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(50):
            call()
        times.append((time.perf_counter() - start) / 50 * 1e6)
    return statistics.median(times)


def gpu_microseconds(call: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 20 * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=16)
    batch = parser.parse_args().batch
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, batch {batch}")
    print(f"{'':16}{'host, µs':>10}{'workspace':>10}{'GPU, µs':>10}")
    workspace = torch.empty(64 << 20, device="cuda", dtype=torch.uint8)
    for name, call in calls(batch).items():
        takes_one = name in ops.__all__ and "workspace" in inspect.signature(call).parameters
        given = f"{host_microseconds(partial(call, workspace=workspace)):.1f}" if takes_one else ""
        print(
            f"{name:16}{host_microseconds(call):10.1f}{given:>10}{gpu_microseconds(call):10.1f}", flush=True
        )


if __name__ == "__main__":
    main()
