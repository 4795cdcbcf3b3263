import math

import numpy as np
import pytest
from torch_rig import FLOAT8, GPU, NAN, Batch, assert_near, empty, normal, torch, try_op

RAGGED = [1, 0, 1, 150, 33, 2, 64]


@pytest.mark.parametrize(
    ("count", "new", "longest", "page_size", "heads"),
    [
        (1, 1, 30000, 64, 64),
        (6, 1, 100, 64, 32),
        (90, 1, 3000, 64, 64),
        (6, 2, 5000, 128, 64),
        (7, RAGGED, 2000, 64, 32),
        (7, RAGGED, 700, 16, 20),
    ],
)
def test_index_scores(ops, count, new, longest, page_size, heads):
    batch = Batch(count, new, longest, page_size)
    slots, columns = batch.pages * page_size, -(-longest // 64) * 64
    q, weights = empty(*batch.leading, heads, 128, dtype=FLOAT8), normal(batch.tokens, heads)
    keys, scales = empty(slots, 128, dtype=FLOAT8), normal(slots)
    cache = empty(batch.pages, page_size, 1, 132, dtype=torch.uint8)
    wider = normal(batch.tokens, columns + 4)
    out = wider[:, :columns]

    def fill():
        batch.fill()
        wider.fill_(NAN)
        q.copy_(normal(*q.shape))
        weights.normal_(0.5, 1)
        keys.copy_(batch.poisoned(normal(slots, 128)))
        scales.uniform_(0.5, 2)
        parts = [part.view(torch.uint8).view(batch.pages, -1) for part in (keys, scales)]
        cache.copy_(torch.cat(parts, dim=1).view(cache.shape))

    def run(**more):
        more |= {"cu_seqlens_q": batch.starts}
        ops.index_scores(q, cache, weights, batch.table, batch.lengths, out=out, **more)

    def verify():
        all_keys = keys.float() * scales[:, None]
        for rows, positions, own in batch.sequences:
            products = q.float().flatten(0, -3)[rows] @ all_keys[own].T
            expected = (products.relu() * weights[rows, :, None]).sum(1)
            visible = torch.arange(len(own), device=GPU) <= positions[:, None]
            # FP8 tensor cores keep some 14 bits of a sum. The heads' terms may cancel, so their size counts.
            size = (products.abs() * weights[rows, :, None].abs()).sum(1)
            assert ((out[rows, : len(own)] - expected).abs() <= 1e-3 * size)[visible].all()
        assert wider[:, columns:].isnan().all()

    try_op(fill, run, verify)


@pytest.mark.parametrize("as_slots", [False, True])
@pytest.mark.parametrize(
    ("count", "new", "longest", "k"),
    [(1, 1, 100001, 2048), (6, 2, 40000, 2048), (150, 1, 5000, 2048), (7, RAGGED, 900, 50), (6, 1, 30, 64)],
)
def test_top_k(ops, as_slots, count, new, longest, k):
    batch = Batch(count, new, longest, 32)
    scores = normal(batch.tokens, -(-longest // 4) * 4)[:, :longest]
    out = empty(*batch.leading, k, dtype=torch.int32)
    paging = {"block_table": batch.table, "page_size": 32} if as_slots else {}

    def fill():
        batch.fill()
        out.fill_(-7)
        scores.copy_(normal(*scores.shape).bfloat16())  # for many ties

    def run(**more):
        ops.top_k(scores, batch.lengths, out=out, cu_seqlens_q=batch.starts, **paging, **more)

    def verify():
        expected = torch.full((batch.tokens, k), -1, device=GPU)
        for rows, positions, slots in batch.sequences:
            hidden = torch.arange(len(slots), device=GPU) > positions[:, None]
            ranking = (scores[rows, : len(slots)] + 0.0).masked_fill(hidden, -math.inf)
            best = ranking.argsort(dim=1, descending=True, stable=True)[:, :k].sort().values
            listed = slots[best] if as_slots else best
            expected[rows, : best.shape[1]] = listed.masked_fill(best > positions[:, None], -1)
        assert torch.equal(out.view(-1, k).long(), expected)

    try_op(fill, run, verify)


def split_mix(key, counter):
    bits = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def gumbel_noise(seeds, positions, vocabulary):
    seeds, positions = (column.long().cpu().numpy().view(np.uint64)[:, None] for column in (seeds, positions))
    keys = split_mix(split_mix(seeds, np.zeros_like(seeds)), positions)
    uniform = ((split_mix(keys, np.arange(vocabulary, dtype=np.uint64)) >> np.uint64(32)) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).to(GPU)


def probabilities(logits, temperature, top_k, top_p, min_p):
    """By sorting. Each setting is a column."""
    ranked, order = (logits.double() / temperature.clamp_min(1e-9)).sort(descending=True)
    ranks = torch.arange(logits.shape[1], device=GPU)
    shares = ranked.masked_fill((top_k > 0) & (ranks >= top_k), -math.inf).softmax(1)
    shares = shares * ((shares.cumsum(1) - shares < top_p) & (shares >= min_p * shares[:, :1]))
    return torch.zeros_like(shares).scatter_(1, order, shares / shares.sum(1, keepdim=True))


@pytest.mark.parametrize(("vocabulary", "token_type"), [(1001, torch.int32), (32000, torch.int64)])
def test_sample(ops, vocabulary, token_type):
    rows = 48
    logits, out = normal(rows, vocabulary + 8)[:, :vocabulary], empty(rows, dtype=token_type)
    seeds, positions = empty(rows, dtype=torch.int64), empty(rows, dtype=token_type)
    choices = {
        "temperature": [0, 0.7, 1, 1.5],
        "top_k": [0, -1, 1, 40],
        "top_p": [1, 0.9, 0.3],
        "min_p": [0, 0.05],
    }
    choices = {name: torch.tensor(values, device=GPU) for name, values in choices.items()}
    settings = {name: empty(rows, dtype=values.dtype) for name, values in choices.items()}

    def fill():
        logits.copy_(3 * normal(rows, vocabulary))
        seeds.random_(-(2**62), 2**62)
        positions.random_(0, 100000)
        for name, values in choices.items():
            settings[name].copy_(values[torch.randint(len(values), (rows,), device=GPU)])

    def verify():
        shares = probabilities(logits, **{name: values[:, None] for name, values in settings.items()})
        assert torch.equal(out.long(), (shares.log() + gumbel_noise(seeds, positions, vocabulary)).argmax(1))

    try_op(fill, lambda: ops.sample(logits, seeds, positions, out=out, **settings), verify, workspace=False)


def test_draws_follow_their_distribution(ops):
    rows, settings = 20000, {"temperature": 0.8, "top_k": 12, "top_p": 0.95, "min_p": 0.01}
    torch.manual_seed(2)
    logits = normal(1, 20)
    seeds, out = torch.arange(rows, device=GPU), empty(rows, dtype=torch.int64)
    ops.sample(logits.repeat(rows, 1), seeds, 5, out=out, **settings)
    expected = probabilities(
        logits, **{name: torch.tensor(value, device=GPU) for name, value in settings.items()}
    )
    drawn = torch.bincount(out, minlength=20) / rows
    assert not drawn[expected[0] == 0].any()
    assert_near(drawn[None], expected.float(), 0.06)  # thrice what chance gives


def test_a_row_with_nothing_to_draw_gets_no_token(ops):
    logits = torch.tensor(
        [[0, NAN, 1], [0, math.inf, 1], [-math.inf] * 3, [-math.inf, -math.inf, 0]], device=GPU
    )
    out = ops.sample(logits, torch.arange(4, device=GPU), 0, out=empty(4, dtype=torch.int32))
    assert out.tolist() == [-1, -1, -1, 2]
