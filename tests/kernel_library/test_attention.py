import math

import pytest
from torch_rig import (
    FLOAT8,
    GPU,
    NAN,
    Batch,
    assert_near,
    empty,
    normal,
    quantized_rows,
    torch,
    try_op,
    widened_rows,
)

# The softmax's weights, partial sums and the output are each rounded to BF16.
ROUNDING = 0.01
RAGGED = [1, 0, 1, 150, 33, 2, 64]


def attention(q, keys, values, scale, visible, sinks=None):
    """q[tokens, heads, size] over keys[positions, key heads, size]."""
    scores = torch.einsum("tkgc,pkc->tkgp", q.float().unflatten(1, (keys.shape[1], -1)), keys) * scale
    scores = scores.masked_fill(~visible[:, None, None], -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(keys.shape[1], -1, 1))
    return torch.einsum("tkgp,pkc->tkgc", (scores - total).exp(), values).flatten(1, 2)


def paged_reference(batch, q, keys, values, scale, window=None, sinks=None):
    expected = torch.zeros(batch.tokens, q.shape[-2], values.shape[-1], device=GPU)
    for rows, positions, slots in batch.sequences:
        back = positions[:, None] - torch.arange(len(slots), device=GPU)
        visible = (back >= 0) & (back < (window or math.inf))
        expected[rows] = attention(q.flatten(0, -3)[rows], keys[slots], values[slots], scale, visible, sinks)
    return expected.view(*batch.leading, *expected.shape[1:])


def caches_of(layout, pages, page_size, heads, size, dtype):
    if layout == "by_head":
        return [empty(pages, heads, page_size, size, dtype=dtype).transpose(1, 2) for _ in range(2)]
    if layout == "joined":
        return empty(pages, 2, page_size, heads, size, dtype=dtype).unbind(1)
    if layout == "joined_by_head":
        return empty(pages, 2, heads, page_size, size, dtype=dtype).transpose(2, 3).unbind(1)
    values, keys = empty(2, pages, page_size, heads, size, dtype=dtype)
    return keys, values


@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize(
    ("count", "new", "longest", "page_size", "heads", "key_heads", "size", "layout", "window"),
    [
        (1, 1, 9000, 16, 32, 8, 128, "by_token", None),
        (70, 1, 700, 64, 32, 8, 128, "by_token", None),
        (6, 1, 1500, 1, 8, 1, 64, "by_token", None),
        (6, 4, 1500, 32, 20, 1, 80, "by_head", 200),
        (6, 2, 600, 256, 4, 2, 256, "joined", None),
        (1, 200, 5000, 256, 8, 2, 128, "by_token", None),
        (6, 100, 900, 16, 28, 4, 128, "by_head", None),
        (7, RAGGED, 3000, 16, 32, 8, 128, "by_token", None),
        (7, RAGGED, 900, 64, 8, 2, 64, "joined", 128),
        (7, RAGGED, 900, 16, 8, 2, 128, "joined_by_head", None),
        (7, RAGGED, 500, 4, 6, 6, 96, "by_token", None),
        (7, RAGGED, 500, 32, 4, 2, 256, "by_token", None),
    ],
)
def test_paged_attention(ops, float8, count, new, longest, page_size, heads, key_heads, size, layout, window):
    batch = Batch(count, new, longest, page_size)
    caches = caches_of(layout, batch.pages, page_size, key_heads, size, FLOAT8 if float8 else torch.bfloat16)
    q = empty(*batch.leading, heads + 2 * key_heads, size)[..., :heads, :]
    out = empty(*batch.leading, heads, size)
    sinks = normal(heads) + 3 if window else None
    scales = {"k_scale": 0.5, "v_scale": 3.0} if float8 else {"k_scale": 1, "v_scale": 1}

    def fill():
        batch.fill()
        out.fill_(NAN)
        q.copy_(2 * normal(*q.shape))
        for cache in caches:
            cache.copy_(batch.poisoned(normal(batch.pages * page_size, key_heads, size)).view(cache.shape))
        caches[1][0].copy_(normal(page_size, key_heads, size))

    def run(**more):
        more |= scales | {"cu_seqlens_q": batch.starts, "window": window, "sinks": sinks}
        ops.paged_attention(q, *caches, batch.table, batch.lengths, out=out, **more)

    def verify():
        keys, values = (cache.float().flatten(0, 1) for cache in caches)
        keys, values = keys * scales["k_scale"], values * scales["v_scale"]
        assert_near(out, paged_reference(batch, q, keys, values, size**-0.5, window, sinks), ROUNDING)

    try_op(fill, run, verify)


class LatentCache:
    def __init__(self, pages, page_size, float8):
        self.float8 = float8
        shape = (pages, page_size, 1)
        self.tensor = empty(*shape, 656, dtype=torch.uint8) if float8 else empty(*shape, 576)

    def fill(self, latents):
        rows = self.tensor.flatten(0, 2)
        if not self.float8:
            self.keys = rows.copy_(latents).float()[:, None]
            return
        values, scales = quantized_rows(latents[:, :512], powers_of_two=True)
        rotated = latents[:, 512:].bfloat16()
        rows.copy_(torch.cat([part.view(torch.uint8) for part in (values, scales, rotated)], dim=1))
        self.keys = torch.cat([widened_rows(values, scales), rotated.float()], dim=1)[:, None]


@pytest.mark.usefixtures("ops", "hopper")
@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize(
    ("count", "new", "longest", "page_size", "heads"),
    [
        (1, 1, 12000, 64, 128),
        (1, 1, 20000, 64, 8),
        (6, 1, 100, 64, 16),
        (6, 2, 3000, 64, 128),
        (140, 1, 500, 16, 20),
        (7, RAGGED, 700, 1, 64),
        (1, 1100, 1200, 64, 8),
    ],
)
def test_mla(ops, float8, count, new, longest, page_size, heads):
    batch = Batch(count, new, longest, page_size)
    cache = LatentCache(batch.pages, page_size, float8)
    q, out = empty(*batch.leading, heads, 576), empty(*batch.leading, heads, 512)

    def fill():
        batch.fill()
        out.fill_(NAN)
        q.copy_(normal(*q.shape))
        cache.fill(batch.poisoned(normal(batch.pages * page_size, 576)))

    def run(**more):
        more |= {"softmax_scale": 0.09, "cu_seqlens_q": batch.starts}
        ops.mla(q, cache.tensor, batch.table, batch.lengths, out=out, **more)

    def verify():
        assert_near(out, paged_reference(batch, q, cache.keys, cache.keys[..., :512], 0.09), ROUNDING)

    try_op(fill, run, verify)


@pytest.mark.usefixtures("ops", "hopper")
@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize(
    ("leading", "heads", "k"), [((1, 1), 128, 2048), ((5, 2), 64, 2048), ((300,), 16, 100), ((3, 1), 8, 1)]
)
def test_sparse_mla(ops, float8, leading, heads, k):
    tokens, slots = math.prod(leading), 64 * 64
    cache = LatentCache(64, 64, float8)
    q, out = empty(*leading, heads, 576), empty(*leading, heads, 512)
    indices = empty(*leading, k, dtype=torch.int32)

    def fill():
        out.fill_(NAN)
        q.copy_(normal(*q.shape))
        cache.fill(normal(slots, 576))
        chosen = normal(tokens, slots + 9).topk(k).indices
        chosen[torch.rand(tokens, k, device=GPU) < torch.rand(tokens, 1, device=GPU) / 2] = -1
        chosen[1:2] = -1
        indices.copy_(chosen.view(indices.shape))

    def verify():
        chosen = indices.view(tokens, k).long()
        visible = torch.zeros(tokens, slots + 10, dtype=torch.bool, device=GPU).scatter_(1, chosen + 1, True)
        visible = visible[:, 1 : slots + 1]
        expected = attention(q.flatten(0, -3), cache.keys, cache.keys[..., :512], 0.09, visible)
        expected[~visible.any(1)] = 0
        assert_near(out.flatten(0, -3), expected, ROUNDING)

    def run(**more):
        ops.sparse_mla(q, cache.tensor, indices, out=out, softmax_scale=0.09, **more)

    try_op(fill, run, verify)
