"""Katydid's GPU kernels, as functions on the tensors of PyTorch or any other framework that has DLPack.

Every function queues its work and returns `out`. It copies no tensor, reads none on the host, and can be
captured in a CUDA graph. A wrong argument raises `katydid.InvalidRequest`, which names it.

`stream` is the handle of a CUDA stream, by default the current one of the first tensor's framework.
`workspace` is a uint8 tensor of any contents, by default memory kept for the stream, or a temporary tensor.

In shapes, `tokens` may also be two dimensions, `[batch, new tokens]`. A sequence's new tokens are its last,
and `cache_seqlens` counts them too. Sequences have equally many, unless `cu_seqlens_q[batch + 1]` gives the
row at which each starts. Lengths, tables and indices are int32.
"""

from typing import Any, Protocol, TypeAlias, TypeVar

from . import _native
from ._errors import InvalidRequest

__all__ = [
    "Operand",
    "Tensor",
    "fused_moe",
    "gemm",
    "grouped_gemm",
    "index_scores",
    "masked_gemm",
    "mla",
    "paged_attention",
    "quantize",
    "sample",
    "sparse_mla",
    "top_k",
]


class Tensor(Protocol):
    """Anything on a CUDA GPU that DLPack can describe."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


Operand: TypeAlias = Tensor | tuple[Tensor, Tensor]
"""BF16 values, or a pair of FP8 values and the float32 scales that multiply them."""

_Out = TypeVar("_Out", bound=Tensor)
_Scales = TypeVar("_Scales", bound=Tensor)


def quantize(
    x: Tensor,
    *,
    out: tuple[_Out, _Scales],
    power_of_two_scales: bool = False,
    stream: int | None = None,
) -> tuple[_Out, _Scales]:
    """Brings BF16 `x[m, k]` or `x[groups, m, k]` to FP8, with a scale for every 128 columns of a row.

    The scales, `[..., k / 128]`, may have any strides.
    """
    _native.quantize(stream, None, x, out, power_of_two_scales)
    return out


def gemm(
    a: Operand, b: Operand, *, out: _Out, stream: int | None = None, workspace: Tensor | None = None
) -> _Out:
    """`out[m, n] = a[m, k] @ b[n, k].T`, in BF16 or float32.

    In FP8, `a` has the scales of `quantize`, and `b` one for every 128 x 128 block.
    """
    _native.gemm(stream, workspace, a, b, out)
    return out


def grouped_gemm(
    a: Operand,
    b: Operand,
    m_indices: Tensor,
    *,
    out: _Out,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Multiplies each row of `a[m, k]` by the matrix of `b[groups, n, k]` that `m_indices[m]` names.

    A group's rows are one run, which starts at a multiple of 16. Rows between runs have the index -1.
    """
    _native.grouped_gemm(stream, workspace, a, b, m_indices, out)
    return out


def masked_gemm(
    a: Operand,
    b: Operand,
    masked_m: Tensor,
    *,
    out: _Out,
    expected_m: int | None = None,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Multiplies the first `masked_m[g]` rows of each group of `a[groups, m, k]` by `b[g]`.

    `expected_m`, the usual count, only guides the choice of kernel.
    """
    _native.masked_gemm(stream, workspace, a, b, masked_m, out, expected_m)
    return out


def fused_moe(
    x: Tensor,
    gate_up: Operand,
    down: Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    out: _Out,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Sums `weight * down(silu(gate(x)) * up(x))` over each token's experts.

    `gate_up` is `[experts, 2 * intermediate, hidden]`, the gate first, and `down` is
    `[experts, hidden, intermediate]`. An id that names no expert, such as -1, adds nothing.
    """
    _native.fused_moe(stream, workspace, x, gate_up, down, topk_ids, topk_weights, out)
    return out


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    out: _Out,
    cu_seqlens_q: Tensor | None = None,
    softmax_scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Causal attention of `q[tokens, heads, size]` over caches `[pages, page size, key heads, size]`.

    A query sees `window` positions, its own included. `sinks[heads]` are further scores, whose values are
    zero. An FP8 cache stands for what it holds times its scale.
    """
    _native.paged_attention(
        stream,
        workspace,
        q,
        k_cache,
        v_cache,
        block_table,
        cache_seqlens,
        out,
        cu_seqlens_q,
        softmax_scale,
        window,
        sinks,
        k_scale,
        v_scale,
    )
    return out


def mla(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    out: _Out,
    softmax_scale: float,
    cu_seqlens_q: Tensor | None = None,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Causal latent attention of `q[tokens, heads, 576]`, into `out[tokens, heads, 512]`.

    `kv_cache` is `[pages, page size, 1, 576]` in BF16, or has 656 bytes for each token in FP8.
    """
    _native.mla(stream, workspace, q, kv_cache, block_table, cache_seqlens, out, softmax_scale, cu_seqlens_q)
    return out


def sparse_mla(
    q: Tensor,
    kv_cache: Tensor,
    indices: Tensor,
    *,
    out: _Out,
    softmax_scale: float,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """As `mla`, over the cache's slots `indices[tokens, k]`. A slot is `page * page size + offset`.

    An index that names no slot, such as -1, is left out.
    """
    _native.sparse_mla(stream, workspace, q, kv_cache, indices, out, softmax_scale)
    return out


def index_scores(
    q: Tensor,
    k_cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    *,
    out: _Out,
    cu_seqlens_q: Tensor | None = None,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """`out[token, j]` is the sum over heads of `weights[token, head] * relu(q[token, head] @ key j)`.

    `q[tokens, heads, 128]` is FP8. Each page of `k_cache[pages, page size, 1, 132]` holds its FP8 keys and
    then their float32 scales. Columns past a token's own position are unspecified.
    """
    _native.index_scores(
        stream, workspace, q, k_cache, weights, block_table, cache_seqlens, out, cu_seqlens_q
    )
    return out


def top_k(
    scores: Tensor,
    cache_seqlens: Tensor,
    *,
    out: _Out,
    block_table: Tensor | None = None,
    page_size: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    stream: int | None = None,
    workspace: Tensor | None = None,
) -> _Out:
    """Lists in `out[tokens, k]` each token's best positions up to its own, in rising order and then -1.

    With `block_table` and `page_size` it lists their slots instead, as `sparse_mla` takes them.
    """
    if (block_table is None) != (page_size is None):
        raise InvalidRequest("`page_size` must be given with `block_table`, and only then", "page_size")
    size = 1 if page_size is None else page_size
    _native.top_k(stream, workspace, scores, cache_seqlens, out, block_table, size, cu_seqlens_q)
    return out


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor | int,
    *,
    out: _Out,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    stream: int | None = None,
) -> _Out:
    """Draws a token from each row of float32 `logits[rows, vocabulary]`, into `out[rows]`.

    A row's draw is decided by its int64 seed and its position. Temperature 0 is greedy, and `top_k` 0 or -1
    is no limit. A row with a NaN or positive infinity, or with nothing to choose, gets -1.
    """
    _native.sample(stream, None, logits, seeds, positions, out, temperature, top_k, top_p, min_p)
    return out
