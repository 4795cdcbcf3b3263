"""The tokens that the indexers of sparse attention select.

Scores crowd around the cut-off, so any rounding swaps a few tokens, and a swap outweighs all other errors.
Selection and attention are therefore judged apart: the first by how far from the cut-off the swapped tokens
lie, and the second with every run given the tokens that the FP32 run selects.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from float8 import LARGEST

ALLOWANCE = 2  # kAllowance of tests/support/expected.h


@dataclass(frozen=True)
class Selection:
    """One layer's, for one sequence."""

    scores: Any  # [tokens, tokens]
    chosen: Any  # [1, tokens, top_k]

    def mask(self) -> Any:
        """[tokens that have a choice, tokens]"""
        chosen = self.chosen[0, self.chosen.shape[-1] :].long()
        blank = torch.zeros(len(chosen), len(self.scores), dtype=torch.bool, device=chosen.device)
        return blank.scatter(1, chosen, True)

    def distances(self) -> Any:
        """Likewise: how far each score is from the cut-off, in standard deviations of the visible ones."""
        top_k = self.chosen.shape[-1]
        if top_k == len(self.scores):
            return self.scores[top_k:]
        visible = torch.ones_like(self.scores, dtype=torch.bool).tril()[top_k:]
        scores = self.scores[top_k:].where(visible, math.nan)
        spread = (scores - scores.nanmean(1, True)).square().nanmean(1, True).sqrt()
        cut_off = scores.nan_to_num(-math.inf).topk(top_k + 1).values[:, -2:].mean(1, True)
        return (scores - cut_off).abs() / spread


def indexers(model: Any) -> list[Any]:
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


def as_index_vectors(vectors: Any) -> Any:
    """The Hadamard rotation and FP8 that these models are served with, and that transformers leaves out."""
    size = vectors.shape[-1]
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=vectors.device)
    hadamard = functools.reduce(torch.kron, [pair] * (size.bit_length() - 1))
    rotated = (vectors @ hadamard / math.sqrt(size)).bfloat16().float()
    scale = (rotated.abs().amax(-1, True).clamp(min=1e-4) / LARGEST).log2().ceil().exp2()
    return (rotated / scale).to(torch.float8_e4m3fn).float() * scale


@contextmanager
def selecting(
    model: Any, given: list[Selection] | None = None, float8: bool = False
) -> Iterator[list[Selection]]:
    """Collects what the indexers select in one pass. With `given`, attention gets that instead."""
    selections: list[Selection] = []
    multiply = torch.matmul

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        # An indexer multiplies twice: queries by keys, and then the heads' weights by those products.
        products: list[Any] = []

        def matmul(left: Any, right: Any) -> Any:
            if float8 and not products:
                left, right = as_index_vectors(left), as_index_vectors(right.mT).mT
            products.append(multiply(left, right))
            return products[-1]

        with mock.patch("torch.matmul", matmul):
            chosen = forward(*arguments, **keywords)
        _, scores = products
        selections.append(Selection(scores[0, :, 0], chosen))
        return given[len(selections) - 1].chosen if given else chosen

    with ExitStack() as stack:
        for indexer in indexers(model):
            stack.enter_context(
                mock.patch.object(indexer, "forward", functools.partial(run, indexer.forward))
            )
        yield selections


def swap_distances(exact: Selection, coarse: Selection) -> Any:
    return exact.distances()[exact.mask() != coarse.mask()]


def as_text(selection: Selection, largest_distance: float) -> list[str]:
    """ExpectedSequence::selections of tests/support/expected.h"""
    near = selection.distances() <= ALLOWANCE * largest_distance
    letters = torch.tensor(list(b".-#+"), dtype=torch.uint8, device=near.device)
    rows = letters[2 * selection.mask() + near].cpu().numpy()
    top_k = selection.chosen.shape[-1]
    return [row[: top_k + index + 1].tobytes().decode() for index, row in enumerate(rows)]
