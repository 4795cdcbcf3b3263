"""Refusals, which come before any use of the GPU. So the tensors here only claim to be on one."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

TYPES = {
    "bf16": (4, 16),
    "f32": (2, 32),
    "f64": (2, 64),
    "fp8": (10, 8),
    "u8": (1, 8),
    "i32": (0, 32),
    "i64": (0, 64),
}


class Description(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("type", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p * 2),
    ]


class Claim:
    # No machine has this GPU, so a call that is wrongly let through touches nothing.
    GPU = 999

    def __init__(self, dtype, *shape, strides=None, gpu=GPU, address=4096):
        self.dtype, self.shape, self.strides, self.gpu, self.address = dtype, shape, strides, gpu, address

    def but(self, dtype=None, shape=None, **more):
        return Claim(dtype or self.dtype, *(shape or self.shape), **more)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, stream=None):
        sizes = ctypes.c_int64 * len(self.shape)
        strides = sizes(*self.strides) if self.strides else None
        dtype = (*TYPES[self.dtype], 1, 0)
        self.kept = Description(
            self.address, (2, self.gpu), len(self.shape), dtype, sizes(*self.shape), strides
        )
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return prototype(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(self.kept), b"dltensor", None)


def scaled(*shape, rows=1):
    return Claim("fp8", *shape), Claim("f32", *shape[:-2], -(-shape[-2] // rows), shape[-1] // 128)


PAGED = {"block_table": Claim("i32", 2, 8), "cache_seqlens": Claim("i32", 2)}
CALLS = {
    "quantize": {"x": Claim("bf16", 4, 256), "out": scaled(4, 256)},
    "gemm": {"a": scaled(4, 256), "b": scaled(200, 256, rows=128), "out": Claim("bf16", 4, 200)},
    "grouped_gemm": {
        "a": Claim("bf16", 32, 256),
        "b": Claim("bf16", 3, 200, 256),
        "m_indices": Claim("i32", 32),
        "out": Claim("bf16", 32, 200),
    },
    "masked_gemm": {
        "a": scaled(3, 32, 256),
        "b": scaled(3, 200, 256, rows=128),
        "masked_m": Claim("i32", 3),
        "out": Claim("f32", 3, 32, 200),
    },
    "fused_moe": {
        "x": Claim("bf16", 5, 256),
        "gate_up": scaled(3, 256, 256, rows=128),
        "down": scaled(3, 256, 128, rows=128),
        "topk_ids": Claim("i64", 5, 2),
        "topk_weights": Claim("f32", 5, 2),
        "out": Claim("bf16", 5, 256),
    },
    "paged_attention": {
        "q": Claim("bf16", 2, 3, 8, 64),
        "k_cache": Claim("bf16", 9, 16, 2, 64),
        "v_cache": Claim("bf16", 9, 16, 2, 64),
        **PAGED,
        "sinks": Claim("f32", 8),
        "out": Claim("bf16", 2, 3, 8, 64),
    },
    "mla": {
        "q": Claim("bf16", 5, 16, 576),
        "kv_cache": Claim("bf16", 9, 64, 1, 576),
        **PAGED,
        "cu_seqlens_q": Claim("i32", 3),
        "softmax_scale": 0.1,
        "out": Claim("bf16", 5, 16, 512),
    },
    "sparse_mla": {
        "q": Claim("bf16", 5, 16, 576),
        "kv_cache": Claim("u8", 9, 64, 1, 656),
        "indices": Claim("i32", 5, 1, 128),
        "softmax_scale": 0.1,
        "out": Claim("bf16", 5, 16, 512),
    },
    "index_scores": {
        "q": Claim("fp8", 2, 2, 32, 128),
        "k_cache": Claim("u8", 9, 64, 1, 132),
        "weights": Claim("f32", 4, 32),
        **PAGED,
        "out": Claim("f32", 4, 512),
    },
    "top_k": {"scores": Claim("f32", 4, 512), **PAGED, "page_size": 64, "out": Claim("i32", 2, 2, 64)},
    "sample": {
        "logits": Claim("f32", 4, 100),
        "seeds": Claim("i64", 4),
        "positions": 7,
        "top_p": Claim("f32", 4),
        "out": Claim("i32", 4),
    },
}
# These may have any strides.
STRIDED = {
    ("quantize", "out[1]"),
    ("gemm", "a[1]"),
    ("masked_gemm", "a[1]"),
    ("sample", "seeds"),
    ("sample", "top_p"),
}


def tensors_of(arguments):
    """Each tensor, its name in messages, and how to put another in its place."""
    for name, value in arguments.items():
        if isinstance(value, Claim):
            yield name, value, lambda other, name=name: {name: other}
        elif isinstance(value, tuple):
            yield name, value[0], lambda other, name=name, value=value: {name: (other, value[1])}
            yield f"{name}[1]", value[1], lambda other, name=name, value=value: {name: (value[0], other)}


@pytest.fixture(scope="module")
def refusal(katydid):
    def error_of(op, **changes):
        with pytest.raises(katydid.Error) as caught:
            getattr(katydid.ops, op)(**CALLS[op] | {"stream": 0} | changes)
        return caught.value

    return error_of


@pytest.fixture(scope="module")
def blamed(katydid, refusal):
    if "without CUDA" in str(refusal("gemm")):
        pytest.skip("this build has no CUDA")

    def field_of(op, **changes):
        error = refusal(op, **changes)
        assert isinstance(error, katydid.InvalidRequest), error
        assert str(error).startswith(f"`{error.field}` must")
        return error.field

    return field_of


@pytest.mark.parametrize("op", CALLS)
def test_a_right_call_says_why_it_has_no_gpu(refusal, op):
    assert str(refusal(op)).startswith("cannot use a GPU: ")


@pytest.mark.parametrize("op", CALLS)
def test_a_wrong_device_or_object_is_named(refusal, op):
    for index, (name, tensor, replaced) in enumerate(tensors_of(CALLS[op])):
        assert f"`{name}` must be on a CUDA GPU; it is on the CPU" in str(
            refusal(op, **replaced(np.zeros(4)))
        )
        assert refusal(op, **replaced("text")).field == name
        if index > 0:
            assert f"`{name}` must be on GPU 999" in str(refusal(op, **replaced(tensor.but(gpu=998))))


@pytest.mark.parametrize("op", CALLS)
def test_a_wrong_dtype_rank_or_stride_is_named(blamed, op):
    for name, tensor, replaced in tensors_of(CALLS[op]):
        assert blamed(op, **replaced(tensor.but("f64"))) == name
        assert blamed(op, **replaced(Claim(tensor.dtype))) == name
        assert blamed(op, **replaced(tensor.but(shape=(1, 1, 1, 1, 1)))) == name
        if (op, name) not in STRIDED:
            spaced = [2 * math.prod(tensor.shape[after + 1 :]) for after in range(len(tensor.shape))]
            assert blamed(op, **replaced(tensor.but(strides=spaced))) == name


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("quantize", "x", Claim("bf16", 4, 200)),
        ("quantize", "out", Claim("fp8", 4, 256)),
        ("gemm", "a", scaled(4, 128)),
        ("gemm", "a", Claim("bf16", 4, 256)),
        ("gemm", "a", (*scaled(4, 256), None)),
        ("gemm", "b", Claim("fp8", 200, 256)),
        ("gemm", "out", Claim("bf16", 5, 200)),
        ("gemm", "out", Claim("bf16", 4, 200, address=4098)),
        ("gemm", "stream", None),
        ("gemm", "workspace", Claim("f32", 64)),
        ("grouped_gemm", "b", Claim("bf16", 3, 200, 100)),
        ("grouped_gemm", "m_indices", Claim("i32", 31)),
        ("masked_gemm", "a", scaled(3, 30, 256)),
        ("masked_gemm", "expected_m", 0),
        ("fused_moe", "down", Claim("bf16", 3, 256, 128)),
        ("fused_moe", "topk_ids", Claim("i32", 5, 33)),
        ("paged_attention", "q", Claim("bf16", 2, 3, 7, 64)),
        ("paged_attention", "k_cache", Claim("bf16", 9, 12, 2, 64)),
        ("paged_attention", "v_cache", Claim("bf16", 9, 16, 2, 64, strides=(2048, 64, 1024, 1))),
        ("paged_attention", "cache_seqlens", Claim("i32", 3)),
        ("paged_attention", "block_table", Claim("i32", 3, 8)),
        ("paged_attention", "window", 0),
        ("paged_attention", "k_scale", 2),
        ("mla", "cu_seqlens_q", Claim("i32", 2)),
        ("mla", "softmax_scale", math.nan),
        ("mla", "softmax_scale", Claim("f32")),
        ("sparse_mla", "kv_cache", Claim("u8", 9, 64, 1, 576)),
        ("sparse_mla", "indices", Claim("i32", 4, 128)),
        ("index_scores", "out", Claim("f32", 4, 500)),
        ("top_k", "page_size", 48),
        ("top_k", "page_size", None),
        ("sample", "temperature", -1),
        ("sample", "top_k", 1.5),
        ("sample", "min_p", Claim("f32", 3)),
    ],
)
def test_other_faults_are_named(blamed, op, name, value):
    assert blamed(op, **{name: value}) == name


def test_importing_needs_no_pytorch(katydid):
    program = "import sys, katydid.ops; assert not {'torch', 'numpy'} & set(sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(katydid.__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
