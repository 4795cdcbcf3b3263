import random

import pytest
from torch_rig import (
    FLOAT8,
    GPU,
    NAN,
    assert_near,
    column_major,
    empty,
    normal,
    numbers,
    quantized_rows,
    torch,
    try_op,
    widened_rows,
)

# BF16 keeps 8 bits, so rounding an output alone loses up to 0.4%.
ROUNDING = 0.005
FORMS = ["bf16", "column_scales", "row_scales"]


class Tokens:
    def __init__(self, form, *shape):
        self.shape, self.float8 = shape, form != "bf16"
        scales = (*shape[:-1], shape[-1] // 128)
        self.operand = empty(*shape)
        if self.float8:
            by_column = form == "column_scales"
            self.operand = (
                empty(*shape, dtype=FLOAT8),
                column_major(*scales) if by_column else empty(*scales, dtype=torch.float32),
            )

    def fill(self):
        x = normal(*self.shape)
        if not self.float8:
            self.exact = self.operand.copy_(x).float()
            return
        values, scales = quantized_rows(x)
        scales *= 0.25 + torch.rand_like(scales)
        self.exact = widened_rows(values, scales)
        self.operand[0].copy_(values)
        self.operand[1].copy_(scales)


class Weights:
    def __init__(self, form, *shape):
        self.shape, self.float8 = shape, form != "bf16"
        *groups, rows, columns = shape
        self.operand = empty(*shape)
        if self.float8:
            scales = empty(*groups, -(-rows // 128), columns // 128, dtype=torch.float32)
            self.operand = (empty(*shape, dtype=FLOAT8), scales)

    def fill(self):
        unit = self.shape[-1] ** -0.5
        if not self.float8:
            self.exact = self.operand.copy_(normal(*self.shape) * unit).float()
            return
        values, scales = self.operand
        values.copy_(normal(*self.shape) * 64)
        scales.uniform_(0.25 * unit / 64, 2 * unit / 64)
        self.exact = widened_rows(values, scales.repeat_interleave(128, -2)[..., : self.shape[-2], :])


@pytest.mark.parametrize("shape", [(1, 128), (37, 7168), (3, 50, 384)])
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("powers_of_two", [False, True])
def test_quantize(ops, shape, form, powers_of_two):
    x, out = empty(*shape), Tokens(form, *shape).operand

    def fill():
        x.copy_(normal(*shape) * normal(*shape[:-1], 1).exp())
        x[..., 1:2, :128] = 0

    def run():
        assert ops.quantize(x, out=out, power_of_two_scales=powers_of_two) is out

    def verify():
        values, scales = quantized_rows(x, powers_of_two)
        assert torch.equal(out[1], scales)
        assert torch.equal(out[0].float(), values.float())

    try_op(fill, run, verify, workspace=False)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (1, 2112, 7168, torch.bfloat16),
        (7, 576, 128, torch.bfloat16),
        (50, 1001, 1536, torch.float32),
        (130, 7168, 512, torch.bfloat16),
        (2049, 4096, 1024, torch.bfloat16),
        (300, 200, 4096, torch.float32),
    ],
)
def test_gemm(ops, form, m, n, k, dtype):
    a, b, out = Tokens(form, m, k), Weights(form, n, k), empty(m, n, dtype=dtype)

    def fill():
        out.fill_(NAN)
        a.fill()
        b.fill()

    try_op(
        fill,
        lambda **more: ops.gemm(a.operand, b.operand, out=out, **more),
        lambda: assert_near(out, a.exact @ b.exact.T, ROUNDING),
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("groups", "most", "alignment"), [(8, 600, 128), (40, 20, 16), (300, 120, 16)])
def test_grouped_gemm(ops, form, groups, most, alignment):
    m, n, k = groups * -(-most // alignment) * alignment + 5, 320, 512
    a, b, out = Tokens(form, m, k), Weights(form, groups, n, k), empty(m, n)
    m_indices, runs = empty(m, dtype=torch.int32), []

    def fill():
        indices = []
        runs.clear()
        for group in random.sample(range(groups), groups - 2):
            rows = random.randint(1, most)
            runs.append((group, slice(len(indices), len(indices) + rows)))
            indices += [group] * rows + [-1] * (-rows % alignment)
        m_indices.copy_(numbers(indices + [-1] * (m - len(indices))))
        out.fill_(NAN)
        a.fill()
        b.fill()

    def verify():
        expected = torch.cat([a.exact[rows] @ b.exact[group].T for group, rows in runs])
        assert_near(out[m_indices >= 0], expected, ROUNDING)
        assert out[runs[-1][1].stop + 15 :].isnan().all()

    try_op(fill, lambda **more: ops.grouped_gemm(a.operand, b.operand, m_indices, out=out, **more), verify)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("groups", "m", "expected_m"), [(1, 16, None), (6, 528, None), (32, 1024, 8), (4, 2048, 200)]
)
def test_masked_gemm(ops, form, groups, m, expected_m):
    n, k = 1024, 384
    a, b, out = Tokens(form, groups, m, k), Weights(form, groups, n, k), empty(groups, m, n)
    masked_m = empty(groups, dtype=torch.int32)

    def fill():
        counts = [random.randint(1, min(m, 2 * (expected_m or m))) for _ in range(groups)]
        masked_m.copy_(numbers([*counts, m, 0][-groups:] if groups > 2 else counts))
        out.fill_(NAN)
        a.fill()
        b.fill()

    def run(**more):
        ops.masked_gemm(a.operand, b.operand, masked_m, out=out, expected_m=expected_m, **more)

    def verify():
        rows = torch.arange(m, device=GPU)
        wanted = rows < masked_m[:, None]
        assert_near(out[wanted], (a.exact @ b.exact.mT)[wanted], ROUNDING)
        assert out[rows >= (masked_m[:, None] + 15) // 16 * 16].isnan().all()

    try_op(fill, run, verify)


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize(
    ("tokens", "experts", "choices", "id_type"),
    [(1, 8, 2, torch.int64), (16, 33, 8, torch.int32), (17, 130, 6, torch.int64), (1500, 9, 4, torch.int32)],
)
def test_fused_moe(ops, form, tokens, experts, choices, id_type):
    hidden, inner = 512, 384
    gate_up, down = Weights(form, experts, 2 * inner, hidden), Weights(form, experts, hidden, inner)
    x, out = empty(tokens, hidden), empty(tokens, hidden)
    ids, weights = empty(tokens, choices, dtype=id_type), empty(tokens, choices, dtype=torch.float32)

    def fill():
        out.fill_(NAN)
        x.copy_(normal(tokens, hidden))
        # Both -1 and `experts` are other ranks' experts.
        ids.copy_(normal(tokens, experts + 2).topk(choices).indices - 1)
        weights.uniform_(0.1, 1)
        gate_up.fill()
        down.fill()

    def as_input(rows):
        return widened_rows(*quantized_rows(rows)) if gate_up.float8 else rows.bfloat16().float()

    def verify():
        gate, up = (as_input(x) @ gate_up.exact.mT).chunk(2, dim=-1)
        activated = torch.nn.functional.silu(gate) * up
        outputs = as_input(activated) @ down.exact.mT
        shares = ((ids == torch.arange(experts, device=GPU)[:, None, None]) * weights).sum(-1)[..., None]
        slack = 0
        if gate_up.float8:
            # FP8 tensor cores keep some 14 bits of a sum, so a value nearly halfway between two of FP8's may
            # go to either. Each such step then moves the output along a column of `down`.
            scales = quantized_rows(activated)[1].repeat_interleave(128, -1)
            doubt = 1e-3 * (gate.abs() + up.abs() + activated.abs())
            low, high = (
                ((activated + side) / scales).clamp(-448, 448).to(FLOAT8) for side in (-doubt, doubt)
            )
            steps = (high.float() - low.float()) * scales * shares * down.exact.norm(dim=1, keepdim=True)
            slack = steps.square().sum((0, 2)).sqrt()
        assert_near(out, (outputs * shares).sum(0), 2 * ROUNDING, slack)

    def run(**more):
        ops.fused_moe(x, gate_up.operand, down.operand, ids, weights, out=out, **more)

    try_op(fill, run, verify)
