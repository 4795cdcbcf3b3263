"""What transformers makes of encoders and of pooled decoders. generate.py runs this."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from recipes import describe_tensor, random_tokens, write_weights

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERY = "How do katydids make their sound?"
TEXTS = [
    "Male katydids sing by rubbing a scraper on one front wing against a file on the other.",
    "Hi",
    "The ferry to the island leaves at 7:45, weather permitting; tickets cost €12.",
    "Größere Laubheuschrecken zirpen nachts. 螽斯在夜里鸣叫 🦗",
    "def chirp(n):\n    return 'katy-did ' * n",
    "Crickets and their relatives hear through small drums on their front legs. " * 14,
    # Too long for either encoder.
    "The keeper wrote in her log every evening, and noted each insect that sang by the lamp. " * 30,
]

BERT = {
    "model_type": "bert",
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 200,
}
QWEN = BERT | {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 32}
# The config, and the pooling that modules.json would ask for.
SEEDED: dict[str, tuple[dict[str, Any], str]] = {
    "bert_mean": (BERT | {"architectures": ["BertModel"]}, "mean"),
    "bert_first": (BERT | {"architectures": ["BertModel"], "hidden_act": "relu", "layer_norm_eps": 0.05}, ""),
    "bert_classifier": (BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 24}, ""),
    "qwen3_last": (QWEN | {"architectures": ["Qwen3Model"]}, ""),
}
# To either side of the sizes at which a GPU changes kernel or starts a new tile.
LENGTHS = [1, 2, 8, 9, 37, 129, 200]


def pooled(model: Any, inputs: dict[str, Any], pooling: str) -> Any:
    output = model(**inputs)
    if "logits" in output:
        return output.logits[0].float()
    rows = output.last_hidden_state[0].float()
    row = rows.mean(0) if pooling == "mean" else rows[0 if model.config.model_type == "bert" else -1]
    return torch.nn.functional.normalize(row, dim=0)


def rounded(values: Any) -> list[float]:
    return [round(value, 6) for value in values.tolist()]


def seeded_values(config: dict[str, Any], pooling: str) -> dict[str, Any]:
    kind = getattr(transformers, config["architectures"][0])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "config.json").write_text(json.dumps(config))
        outline = kind(transformers.AutoConfig.from_pretrained(folder))
        tensors = [
            describe_tensor(name, list(p.shape), p.shape[-1]) for name, p in outline.named_parameters()
        ]
        write_weights(folder, tensors, "BF16", reproducible=True)
        exact, coarse = (
            kind.from_pretrained(folder, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
        )

    sequences, errors = [], []
    for length in LENGTHS:
        sequence: dict[str, Any] = {"tokens": random_tokens(length, length, config["vocab_size"])}
        inputs = {"input_ids": torch.tensor([sequence["tokens"]])}
        if "num_labels" in config:
            sequence["second_text"] = (length + 1) // 3
            inputs["token_type_ids"] = (torch.arange(length) >= sequence["second_text"]).long()[None]
        values = pooled(exact, inputs, pooling)
        errors.append(pooled(coarse, inputs, pooling) - values)
        sequences.append(sequence | {"pooled": rounded(values)})
    error = torch.cat(errors)
    return {
        "config": config,
        "storage": "BF16",
        "shards": 1,
        "tensors": tensors,
        "pooling": pooling,
        "bfloat16_error": {
            "root_mean_square": float(error.square().mean().sqrt()),
            "largest": float(error.abs().max()),
        },
        "sequences": sequences,
    }


def trained_values() -> dict[str, Any]:
    def load(name: str, kind: Any) -> tuple[Any, Any]:
        return transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(
            name, dtype=torch.float32
        )

    cutting = {"return_tensors": "pt", "truncation": True}
    # As its modules.json and sentence_bert_config.json say.
    tokenize, model = load(EMBEDDER, transformers.AutoModel)
    embeddings = [rounded(pooled(model, tokenize(text, max_length=256, **cutting), "mean")) for text in TEXTS]
    tokenize, model = load(RERANKER, transformers.AutoModelForSequenceClassification)
    scores = [rounded(pooled(model, tokenize(QUERY, text, **cutting), ""))[0] for text in TEXTS]
    tokenize, model = load(DECODER, transformers.AutoModel)
    last_token = [rounded(pooled(model, tokenize(text, return_tensors="pt"), "")) for text in TEXTS[:2]]
    return {
        "query": QUERY,
        "texts": TEXTS,
        "embeddings": embeddings,
        "scores": scores,
        "last_token": last_token,
    }
