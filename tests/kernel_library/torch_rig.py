"""Inputs in the layouts that the ops take, and the way that each op is tried."""

import itertools
import math
import random

import pytest

torch = pytest.importorskip("torch")

GPU = "cuda"
FLOAT8 = torch.float8_e4m3fn
NAN = math.nan


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=GPU)


def numbers(values):
    return torch.tensor(values, dtype=torch.int32, device=GPU)


def normal(*shape):
    return torch.randn(shape, device=GPU)


def try_op(fill, run, verify, workspace=True):
    """Runs an op with a workspace, without one, and from a graph. `fill` changes its inputs in place."""
    random.seed(1)
    torch.manual_seed(1)
    fill()
    dirty = {"workspace": empty(96 << 20, dtype=torch.uint8).fill_(0xFF)} if workspace else {}
    run(**dirty)
    verify()
    fill()
    run()
    verify()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    for _ in range(2):
        fill()
        graph.replay()
        verify()


def assert_near(actual, expected, share, slack=0):
    """Each row may differ from its reference by a share of that row's length, and by its slack."""
    error = (actual.float() - expected).norm(dim=-1)
    allowed = share * expected.norm(dim=-1) + slack
    wrong = ~(error <= allowed)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} rows, such as {wrong.nonzero()[:4].tolist()}, are off by "
        f"{error[wrong][:4].tolist()}, where {allowed[wrong][:4].tolist()} is allowed"
    )


def quantized_rows(x, powers_of_two=False):
    blocks = x.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp_min(1e-4 if powers_of_two else 1e-10) * (1 / 448)
    if powers_of_two:
        fractions = scales.frexp().mantissa  # a GPU's log2 is not exact at powers of two
        scales = torch.where(fractions == 0.5, scales, scales / fractions)
    return (blocks * scales.reciprocal()[..., None]).clamp(-448, 448).to(FLOAT8).flatten(-2), scales


def widened_rows(values, scales):
    return values.float() * scales.repeat_interleave(128, -1)


def column_major(*shape):
    """Scales as DeepGEMM wants them: each column is one piece, and starts on 16 bytes."""
    *groups, rows, columns = shape
    return empty(*groups, columns, -(-rows // 4) * 4, dtype=torch.float32).mT[..., :rows, :]


class Batch:
    """Sequences of changing lengths on shuffled pages. `new` is each one's new tokens, or a list of them."""

    def __init__(self, count, new, longest, page_size):
        self.count, self.new, self.longest, self.page_size = count, new, longest, page_size
        self.ragged = isinstance(new, list)
        # A ragged batch ends with rows that belong to no sequence.
        self.tokens = sum(new) + 3 if self.ragged else count * new
        self.leading = (self.tokens,) if self.ragged else (count, new)
        self.width = -(-longest // page_size)
        self.pages = count * self.width + 1
        self.table = empty(count, self.width + 5, dtype=torch.int32)[:, : self.width]
        self.lengths = empty(count, dtype=torch.int32)
        self.starts = empty(count + 1, dtype=torch.int32) if self.ragged else None

    def fill(self):
        news = random.sample(self.new, self.count) if self.ragged else [self.new] * self.count
        lengths = [random.randint(new, self.longest) for new in news]
        # Beside the longest there are a fresh one, padding, and one too short for its new tokens.
        special = {0: self.longest, 2: news[2 % self.count], 3: 0, 4: news[4 % self.count] // 2}
        if self.count > 1:
            lengths = [special.get(index, length) for index, length in enumerate(lengths)]
        starts = [0, *itertools.accumulate(news)]
        self.lengths.copy_(numbers(lengths))
        if self.ragged:
            self.starts.copy_(numbers(starts))
        self.table.copy_(torch.randperm(self.pages, device=GPU)[1:].view(self.count, self.width))
        self.used = torch.zeros(self.pages * self.page_size, dtype=torch.bool, device=GPU)
        self.sequences = []  # rows, their positions, and the slots of the keys
        for index, length in enumerate(lengths):
            positions = torch.arange(length, device=GPU)
            slots = self.table[index, positions // self.page_size].long() * self.page_size
            slots += positions % self.page_size
            self.used[slots] = True
            seeing = min(length, news[index])
            if seeing > 0:
                rows = slice(starts[index + 1] - seeing, starts[index + 1])
                self.sequences.append((rows, positions[length - seeing :], slots))

    def poisoned(self, cache):
        """The cache, `[slots, ...]`, with NaN wherever no sequence has a key."""
        return torch.where(self.used.view(-1, *[1] * (cache.dim() - 1)), cache, NAN)
