"""Has each quantiser's own code pack one small matrix, and records what that code reads back from it."""

import importlib
import importlib.util
import json
import sys
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

ROWS, COLUMNS = 16, 128
TYPE_NAMES = {
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
}

# The quantization_config, the module's tensors, and the values that they stand for.
Packed = tuple[dict[str, Any], dict[str, torch.Tensor], torch.Tensor]


def import_alone(name: str) -> Any:
    """Skips the enclosing packages' own code, which needs a GPU or an older transformers."""
    root, *inner = name.split(".")
    if root in sys.modules:
        folder = Path(sys.modules[root].__path__[0])
    else:
        spec = importlib.util.find_spec(root)
        assert spec is not None and spec.origin is not None, f"{root} is not installed"
        folder = Path(spec.origin).parent
    for depth in range(len(inner)):
        package = types.ModuleType(".".join([root, *inner[:depth]]))
        package.__path__ = [str(folder.joinpath(*inner[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def random_weight() -> torch.Tensor:
    torch.manual_seed(0)
    sizes = 2 ** torch.empty(ROWS, COLUMNS // 16).uniform_(-6, -3)
    return torch.randn(ROWS, COLUMNS) * sizes.repeat_interleave(16, dim=1)


def affine_linear(
    bits: int, group: int, symmetric: bool = False
) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A module whose weights lie on a grid, with the grid's scales and zero points as [rows, groups].

    The packers need a multiple of 32 rows, of which the first are kept.
    """
    rows = 2 * ROWS
    torch.manual_seed(0)
    scales = (torch.empty(rows, COLUMNS // group).uniform_(0.1, 0.3) / 2**bits).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    codes = torch.randint(0, 2**bits, (rows, COLUMNS))
    linear = torch.nn.Linear(COLUMNS, rows, bias=False)
    linear.weight.data = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    return linear, scales, zeros


def first_gptq_rows(module: Any, bits: int) -> dict[str, torch.Tensor]:
    return {
        "qweight": module.qweight[:, :ROWS],
        "qzeros": module.qzeros[:, : ROWS * bits // 32],
        "scales": module.scales.half()[:, :ROWS],
        "g_idx": module.g_idx,
    }


def gptq(bits: int, group: int, act_order: bool = False, symmetric: bool = False) -> Packed:
    maker = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    linear, scales, zeros = affine_linear(bits, COLUMNS if group < 0 else group, symmetric)
    module = maker.QuantLinear(bits, group, COLUMNS, 2 * ROWS, False)
    order = torch.randperm(COLUMNS) if act_order else torch.arange(COLUMNS)
    linear.weight.data = linear.weight.data[:, order]
    module.pack(linear, scales, zeros, module.g_idx[order])
    tensors = first_gptq_rows(module, bits)
    module.scales = module.scales.float()
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order}
    return config | {"sym": symmetric}, tensors, module(torch.eye(COLUMNS)).T[:ROWS]


def gptq_v2() -> Packed:
    """GPTQModel's two methods run on a bare module, since its constructors need many more packages."""
    utilities = [f"utils.{name}" for name in ("backend", "env", "logger", "planar_packing", "safe")]
    for name in ["adapter.adapter", "models._const", "quantization", *utilities]:
        sys.modules[f"gptqmodel.{name}"] = MagicMock()
    maker = import_alone("gptqmodel.nn_modules.qlinear").PackableQuantLinear
    module = maker.__new__(maker)
    torch.nn.Module.__init__(module)
    vars(module).update(bits=4, maxq=15, pack_factor=8, pack_dtype_bits=32, planar=False, in_features=COLUMNS)
    vars(module).update(pack_np_dtype="int32", pack_np_math_dtype="uint32", dequant_dtype=torch.int8)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    vars(module).update(wf_unsqueeze_zero=shifts[None, None, :], wf_unsqueeze_neg_one=shifts[None, :, None])
    module._init_wf_unsqueeze_buffers = lambda: None
    linear, scales, zeros = affine_linear(4, 32)
    zeros[0] = 0  # which is what the first format cannot hold
    module.pack_original(linear, scales, zeros, torch.arange(COLUMNS, dtype=torch.int32) // 32)
    tensors = first_gptq_rows(module, 4)
    module.scales = module.scales.float()
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    return config | {"checkpoint_format": "gptq_v2"}, tensors, module.dequantize_weight().T[:ROWS]


def awq() -> Packed:
    maker = import_alone("awq.utils.packing_utils")
    helpers = sys.modules["awq.utils.utils"] = types.ModuleType("awq.utils.utils")
    helpers.__dict__["get_best_device"] = lambda: "cpu"
    linear, scales, zeros = affine_linear(4, 32)
    module = import_alone("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    values = maker.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, 32).T
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    halves = {name: tensor[:, : tensor.shape[1] // 2] for name, tensor in module.state_dict().items()}
    return config, halves, values[:ROWS]


def compressed(preset: str, layout: str, group: int | None = None) -> Packed:
    maker = importlib.import_module("compressed_tensors.quantization")
    helpers = importlib.import_module("compressed_tensors.quantization.utils")
    compressors = importlib.import_module("compressed_tensors.compressors")
    scheme = maker.preset_name_to_scheme(preset, ["Linear"])
    if group is not None:
        scheme.weights.group_size = group
    weight = random_weight().bfloat16()
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or COLUMNS))
    state = {"weight": weight}
    if preset.startswith("NVFP4"):
        state["weight_global_scale"] = helpers.generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = helpers.calculate_qparams(
        groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale")
    )
    compressor = compressors.BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    if preset.startswith("NVFP4"):  # whose decompress would round to BF16
        unpack = importlib.import_module("compressed_tensors.compressors.nvfp4.helpers").unpack_fp4_from_uint8
        values = maker.dequantize(
            unpack(tensors["weight_packed"], ROWS, COLUMNS, torch.float32),
            tensors["weight_scale"].float(),
            args=scheme.weights,
            global_scale=tensors["weight_global_scale"],
        )
    else:
        scale = tensors["weight_scale"]
        exact = tensors | {"weight_scale": scale.float() if scale.is_floating_point() else scale}
        values = compressor.decompress(exact, scheme)["weight"]
    settings = {"targets": ["Linear"], "weights": scheme.weights.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "ignore": ["lm_head"]}
    return config | {"config_groups": {"group_0": settings}}, tensors, values


def compressed_act_order() -> Packed:
    """Later releases no longer write act-order, so the maker packs columns that are scattered here."""
    config, tensors, values = compressed("W4A16", "pack-quantized", 32)
    helpers = importlib.import_module("compressed_tensors.compressors.pack_quantized.helpers")
    order = torch.randperm(COLUMNS)
    codes = helpers.unpack_from_int32(tensors["weight_packed"], 4, values.shape)
    tensors["weight_packed"] = helpers.pack_to_int32(codes[:, order], 4)
    tensors["weight_g_idx"] = (order // 32).int()
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    return config, tensors, values[:, order]


def modelopt(algorithm: str) -> Packed:
    """The tensors' names are those that ModelOpt's export gives them."""
    module = importlib.import_module(f"modelopt.torch.quantization.qtensor.{algorithm.lower()}_tensor")
    maker = getattr(module, f"{algorithm}QTensor")
    if algorithm == "NVFP4":
        packed, scale, outer = maker.quantize(random_weight(), 16)
        tensors = {"weight_scale": scale, "weight_scale_2": outer}
        values = packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    else:
        packed, scale = maker.quantize(random_weight())
        tensors = {"weight_scale": scale}
        values = packed.dequantize(scale=scale)
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return config, tensors | {"weight": packed._quantized_data}, values


CASES: dict[str, Callable[[], Packed]] = {
    "gptq_4": partial(gptq, 4, 32),
    "gptq_4_symmetric": partial(gptq, 4, 64, symmetric=True),
    "gptq_8_symmetric": partial(gptq, 8, 32, symmetric=True),
    "gptq_v2": gptq_v2,
    "gptq_8_by_row": partial(gptq, 8, -1),
    "gptq_4_act_order": partial(gptq, 4, 32, act_order=True),
    "gptq_8_act_order": partial(gptq, 8, 64, act_order=True),
    "awq": awq,
    "compressed_w4a16": partial(compressed, "W4A16", "pack-quantized", 64),
    "compressed_w4a16_asymmetric": partial(compressed, "W4A16_ASYM", "pack-quantized", 32),
    "compressed_w4a16_act_order": compressed_act_order,
    "compressed_w8a16": partial(compressed, "W8A16", "pack-quantized"),
    "compressed_w8a8": partial(compressed, "W8A8", "int-quantized"),
    "compressed_nvfp4": partial(compressed, "NVFP4", "nvfp4-pack-quantized"),
    "compressed_mxfp8": partial(compressed, "MXFP8", "mxfp8-quantized"),
    "modelopt_nvfp4": partial(modelopt, "NVFP4"),
    "modelopt_mxfp8": partial(modelopt, "MXFP8"),
}


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    data = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return {"dtype": TYPE_NAMES.get(tensor.dtype, "I64"), "shape": list(tensor.shape), "hex": data.hex()}


def main() -> None:
    torch.set_grad_enabled(False)
    folder = Path(__file__).parent / "expected" / "packed"
    folder.mkdir(exist_ok=True)
    probe = torch.arange(1, COLUMNS + 1).double().sin()
    for name in sys.argv[1:] or CASES:
        config, tensors, values = CASES[name]()
        expected = {
            "quantization_config": config,
            "tensors": {key: describe(tensor) for key, tensor in tensors.items()},
            "products_with_sines": (values.double() @ probe).tolist(),
        }
        (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
