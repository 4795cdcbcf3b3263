"""The same weights in the files that each side reads."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
from numpy.typing import NDArray

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Those of Llama-3.2-1B.
RANDOM_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def trained_model() -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            TRAINED, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"]
        )
    )


def read_tensors(folder: Path) -> dict[str, NDArray[np.uint16]]:
    """As the bits of BF16, which numpy lacks."""
    data = np.memmap(folder / "model.safetensors", np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    return {
        name: data[start:][slice(*entry["data_offsets"])].view(np.uint16).reshape(entry["shape"])
        for name, entry in header.items()
    }


def random_model(folder: Path) -> Path:
    """The trained model's kinds of tensors and its tokenizer, at a larger size."""
    if (folder / "config.json").exists():
        return folder
    source = trained_model()
    folder.mkdir(parents=True, exist_ok=True)
    hidden, inner, layers, heads, key_heads, vocabulary = RANDOM_SIZES.values()
    modules = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        **{f"self_attn.{name}_proj": [hidden, hidden] for name in "qo"},
        **{f"self_attn.{name}_proj": [hidden // heads * key_heads, hidden] for name in "kv"},
        **{f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")},
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"embed_tokens": [vocabulary, hidden], "norm": [hidden]}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in modules.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # A prime number of them, so that rows do not repeat.
    draws = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for index, shape in enumerate(shapes.values()):
            values = np.roll(draws, index) if len(shape) == 2 else np.ones(shape, np.float32)
            np.resize((values.view(np.uint32) >> 16).astype(np.uint16), shape).tofile(file)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | RANDOM_SIZES)
    )
    return folder


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    tokens = sorted(tokenizer["vocab"], key=tokenizer["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens += [f"[{index}]" for index in range(len(tokens), config["vocab_size"])]
    writer.add_token_list(tokens)
    # llama-server fails a request whose reply is not UTF-8, so tokens with bytes beyond ASCII print nothing.
    beyond_ascii = re.compile("[^!-~\u0100-\u0120]")
    writer.add_token_types(
        [gguf.TokenType.UNUSED if beyond_ascii.search(token) else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(
        [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, bits in read_tensors(folder).items():
        target = names.get_name(name, try_suffixes=[".weight"])
        if bits.ndim == 1:
            writer.add_tensor(target, (bits.astype(np.uint32) << 16).view(np.float32))
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels
            bits = bits.reshape(-1, 2, half_head, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peer_file(folder: Path, stem: Path, kind: str) -> Path:
    """`kind` is BF16, or one that llama-quantize makes from that."""
    path = stem.with_name(f"{stem.name}-{kind}.gguf")
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            write_gguf(folder, partial)
        else:
            command = ["llama-quantize", str(peer_file(folder, stem, "BF16")), str(partial), kind]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path
