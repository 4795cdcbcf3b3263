"""How far quantisation moves each side's predictions from those of its own 16-bit model.

Both sides score the second half of the same windows. In each window the 1,024 tokens that are likeliest
overall are told apart and the rest count as one, since a server returns no more.
"""

import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WINDOW = 256
WINDOWS = 12
KEPT_TOKENS = 1024

Floats = NDArray[np.float32]
Tokens = NDArray[np.int32]


def peer_scores(file: Path, text: Path, threads: int) -> tuple[Tokens, Floats]:
    """The windows, and log-probabilities as [windows, positions, vocabulary]."""
    with tempfile.NamedTemporaryFile() as saved:
        sizes = ["--ctx-size", str(WINDOW), "--chunks", str(WINDOWS), "--threads", str(threads)]
        files = ["--model", str(file), "--file", str(text), "--kl-divergence-base", saved.name]
        subprocess.run(["llama-perplexity", *files, *sizes], check=True, capture_output=True)
        data = Path(saved.name).read_bytes()
    window, vocabulary, windows = np.frombuffer(data, np.int32, 3, 8)
    tokens = np.frombuffer(data, np.int32, windows * window, 20).reshape(windows, window)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(windows, -1)
    return tokens, rows["least"][..., None] + rows["step"][..., None] * rows["steps"][..., :vocabulary]


def likeliest(scores: Floats) -> Tokens:
    return np.argsort(-np.exp(scores).sum(axis=1))[:, :KEPT_TOKENS].astype(np.int32)


def our_scores(url: str, windows: Tokens, kept: Tokens) -> Floats:
    """As [windows, positions, kept tokens]."""
    scores = []
    for window, ids in zip(windows.tolist(), kept.tolist(), strict=True):
        body = {
            "input_ids": window,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": WINDOW // 2,
            "token_ids_logprob": ids,
        }
        request = urllib.request.Request(
            f"{url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as reply:
            positions = json.load(reply)["meta_info"]["input_token_ids_logprobs"]
        scores.append([[entry[0] for entry in position] for position in positions[1 - WINDOW // 2 :]])
    return np.array(scores, np.float32)


def divergence(wide: Floats, quantised: Floats) -> float:
    """The mean over positions, in nats."""

    def probabilities(scores: Floats) -> NDArray[np.float64]:
        kept = np.exp(scores.astype(np.float64))
        every = np.concatenate([kept, np.maximum(1 - kept.sum(-1, keepdims=True), 1e-4)], -1)
        return np.asarray(every / every.sum(-1, keepdims=True))

    first, second = probabilities(wide), probabilities(quantised)
    return float((first * np.log(first / second)).sum(-1).mean())
