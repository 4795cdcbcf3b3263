"""What draft heads guess on seeded checkpoints, for tests/engine/draft_head_test.cc.

transformers has no prediction layers, so a model of one layer stands in for each; EAGLE3 is written out.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from hybrid_cases import FULL, multimodal, qwen
from recipes import describe_tensor, fit_to_family, random_tokens, write_config, write_weights
from safetensors.torch import load_file, save_file
from seeded_cases import Case, latent, llama_style, sparse

PROMPT, REPLY, DRAFTS = 21, 30, 3
HIDDEN, VOCABULARY, DRAFT_VOCABULARY = 64, 251, 120
EPSILON = 1e-6
# Every token takes both experts, so that no rounding changes a route.
EXPERTS = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "rms_norm_eps": EPSILON}


@dataclass
class Head:
    features: Callable[[Any], Any]  # from tokens, the model's hidden state at each
    run: Callable[
        [Any, Any], tuple[Any, Any]
    ]  # from tokens and the states before them: logits and new states
    tokens: list[int]  # the model's, for each of its own


def load(folder: Path, dtype: Any) -> Any:
    options = {"dtype": dtype, "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def norm(values: Any, gain: Any) -> Any:
    wide = values.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPSILON)).to(values.dtype) * gain


def chain(head: Head, tokens: list[int], forced: list[int] | None = None) -> tuple[list[int], Any]:
    """The drafts after `tokens`, and their log-probabilities. The first token has a zero state before it."""
    features = head.features(torch.tensor(tokens[:-1]))
    states = torch.cat([torch.zeros_like(features[:1]), features])
    drafts: list[int] = []
    logprobs = []
    for index in range(DRAFTS):
        logits, own = head.run(torch.tensor(tokens + drafts), states)
        scores = logits[-1].float().log_softmax(-1)
        choice = head.tokens.index(forced[index]) if forced else int(scores.argmax())
        drafts.append(head.tokens[choice])
        logprobs.append(scores[choice])
        states = torch.cat([states, own[-1:]])
    return drafts, torch.stack(logprobs)


def expected_chains(exact: Head, rough: Head) -> dict[str, Any]:
    """The reply takes 0 to DRAFTS drafts in turn, each time followed by a random token."""
    tokens = random_tokens(1, PROMPT + 1, VOCABULARY)
    for index, token in enumerate(random_tokens(2, REPLY, VOCABULARY)):
        if len(tokens) < PROMPT + REPLY:
            tokens += [*chain(exact, tokens)[0][: index % (DRAFTS + 1)], token]
    tokens = tokens[: PROMPT + REPLY]
    chains, error = [], 0.0
    for length in range(PROMPT + 1, len(tokens)):
        drafts, logprobs = chain(exact, tokens[:length])
        error = max(error, float((chain(rough, tokens[:length], drafts)[1] - logprobs).abs().max()))
        chains.append({"drafts": drafts, "logprobs": [round(value, 5) for value in logprobs.tolist()]})
    return {"prompt": PROMPT, "tokens": tokens, "bfloat16_error": round(error, 5), "chains": chains}


def prediction_case(
    folder: Path, case: Case, one_layer: dict[str, Any], names: dict[str, str]
) -> dict[str, Any]:
    """`names` has the checkpoint's name for each part of the prediction layer."""
    donor = folder / "donor"
    donor.mkdir()
    family = one_layer["model_type"]
    renamed = {}
    tensors = write_config(folder, case)
    for tensor in write_config(donor, Case(one_layer)):
        name = tensor["name"].replace("model.layers.0", names["layer"]).replace("model.norm", names["norm"])
        if name != tensor["name"]:
            renamed[tensor["name"]] = name
            tensors.append(tensor | {"name": name})
    for part in ("embedding_norm", "hidden_norm"):
        gain = fit_to_family(describe_tensor("norm.weight", [HIDDEN], 1), family)
        tensors.append(gain | {"name": names[part] + ".weight"})
    tensors.append(describe_tensor(names["join"] + ".weight", [HIDDEN, 2 * HIDDEN], 2 * HIDDEN))
    write_weights(folder, tensors, "BF16", reproducible=True)
    stored = load_file(folder / "model.safetensors")
    unused = {
        name: torch.zeros(VOCABULARY, HIDDEN) for name in ("model.embed_tokens.weight", "lm_head.weight")
    }
    save_file({own: stored[name] for own, name in renamed.items()} | unused, donor / "model.safetensors")

    def head(dtype: Any) -> Head:
        model, layer = load(folder, dtype), load(donor, dtype)
        gains = [
            stored[names[part] + ".weight"].to(dtype) + (1 if "qwen" in family else 0)
            for part in ("embedding_norm", "hidden_norm")
        ]

        def run(tokens: Any, states: Any) -> tuple[Any, Any]:
            joined = torch.cat(
                [norm(model.get_input_embeddings()(tokens), gains[0]), norm(states, gains[1])], -1
            )
            inputs = joined @ stored[names["join"] + ".weight"].to(dtype).T
            own = layer.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
            return model.lm_head(own), own

        return Head(
            lambda tokens: model.model(tokens[None], use_cache=False).last_hidden_state[0],
            run,
            list(range(VOCABULARY)),
        )

    manifest = {"config": case.config, "storage": "BF16", "shards": 1, "tensors": tensors}
    return manifest | expected_chains(head(torch.float32), head(torch.bfloat16))


def deepseek_case(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    layer = f"model.layers.{config['num_hidden_layers']}"
    names = {
        "layer": layer,
        "norm": f"{layer}.shared_head.norm",
        "embedding_norm": f"{layer}.enorm",
        "hidden_norm": f"{layer}.hnorm",
        "join": f"{layer}.eh_proj",
    }
    return prediction_case(
        folder, Case(config), config | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, names
    )


def qwen_case(folder: Path) -> dict[str, Any]:
    text = qwen("Qwen3_5", "qwen3_5_text", mtp_num_hidden_layers=1)
    names = {
        "layer": "mtp.layers.0",
        "norm": "mtp.norm",
        "embedding_norm": "mtp.pre_fc_norm_embedding",
        "hidden_norm": "mtp.pre_fc_norm_hidden",
        "join": "mtp.fc",
    }
    case = Case(multimodal(text), renamed={"model.": "model.language_model."})
    return prediction_case(folder, case, text | {"num_hidden_layers": 1, "layer_types": [FULL]}, names)


def eagle3_layer(weights: dict[str, Any], embedded: Any, states: Any, theta: float) -> Any:
    def linear(name: str, values: Any) -> Any:
        return values @ weights[f"midlayer.{name}.weight"].T

    def heads(name: str) -> Any:
        return linear(f"self_attn.{name}", joined).reshape(len(states), -1, 16).transpose(0, 1)

    def rotated(values: Any) -> Any:
        angles = torch.arange(len(states))[:, None] * theta ** -(torch.arange(8) / 8)
        cosine, sine = angles.cos().to(values.dtype), angles.sin().to(values.dtype)
        first, second = values.chunk(2, -1)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)

    gains = [weights[f"midlayer.{name}.weight"] for name in ("input_layernorm", "hidden_norm")]
    joined = torch.cat([norm(embedded, gains[0]), norm(states, gains[1])], -1)
    attended = torch.nn.functional.scaled_dot_product_attention(
        rotated(heads("q_proj")), rotated(heads("k_proj")), heads("v_proj"), is_causal=True, enable_gqa=True
    )
    residual = states + linear("self_attn.o_proj", attended.transpose(0, 1).flatten(1))
    inputs = norm(residual, weights["midlayer.post_attention_layernorm.weight"])
    gated = torch.nn.functional.silu(linear("mlp.gate_proj", inputs)) * linear("mlp.up_proj", inputs)
    return residual + linear("mlp.down_proj", gated)


def eagle3_case(folder: Path) -> dict[str, Any]:
    """The draft's token i is the model's 2 * i + 1."""
    layers, theta = 8, 10.0
    config = llama_style("Llama", num_hidden_layers=layers)
    tensors = write_config(folder, Case(config))
    write_weights(folder, tensors, "BF16", reproducible=True)
    draft_config = llama_style("Llama", num_hidden_layers=1, num_key_value_heads=2, rope_theta=theta) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": DRAFT_VOCABULARY,
    }
    shapes = {
        "fc": [HIDDEN, 3 * HIDDEN],
        "midlayer.self_attn.q_proj": [HIDDEN, 2 * HIDDEN],
        "midlayer.self_attn.k_proj": [HIDDEN // 2, 2 * HIDDEN],
        "midlayer.self_attn.v_proj": [HIDDEN // 2, 2 * HIDDEN],
        "midlayer.self_attn.o_proj": [HIDDEN, HIDDEN],
        "midlayer.mlp.gate_proj": [104, HIDDEN],
        "midlayer.mlp.up_proj": [104, HIDDEN],
        "midlayer.mlp.down_proj": [HIDDEN, 104],
        "midlayer.input_layernorm": [HIDDEN],
        "midlayer.hidden_norm": [HIDDEN],
        "midlayer.post_attention_layernorm": [HIDDEN],
        "norm": [HIDDEN],
        "lm_head": [DRAFT_VOCABULARY, HIDDEN],
    }
    draft_tensors = [describe_tensor(f"{name}.weight", shape, shape[-1]) for name, shape in shapes.items()]
    draft = folder / "draft"
    draft.mkdir()
    write_weights(draft, draft_tensors, "BF16", reproducible=True)

    def head(dtype: Any) -> Head:
        model = load(folder, dtype)
        weights = {name: value.to(dtype) for name, value in load_file(draft / "model.safetensors").items()}

        def features(tokens: Any) -> Any:
            inputs = model(tokens[None], output_hidden_states=True, use_cache=False).hidden_states
            return (
                torch.cat([inputs[2][0], inputs[layers // 2][0], inputs[layers - 3][0]], -1)
                @ weights["fc.weight"].T
            )

        def run(tokens: Any, states: Any) -> tuple[Any, Any]:
            own = eagle3_layer(weights, model.get_input_embeddings()(tokens), states, theta)
            return norm(own, weights["norm.weight"]) @ weights["lm_head.weight"].T, own

        return Head(features, run, [2 * token + 1 for token in range(DRAFT_VOCABULARY)])

    manifest = {"config": config, "storage": "BF16", "shards": 1, "tensors": tensors}
    manifest |= {"draft_config": draft_config, "draft_tensors": draft_tensors}
    return manifest | expected_chains(head(torch.float32), head(torch.bfloat16))


def draft_cases() -> dict[str, dict[str, Any]]:
    makers: dict[str, Callable[[Path], dict[str, Any]]] = {
        "deepseek_v3": lambda folder: deepseek_case(folder, latent("DeepseekV3", **EXPERTS)),
        # Its indexers select every token, since a tie between two would otherwise decide the comparison.
        "glm": lambda folder: deepseek_case(folder, sparse("GlmMoeDsa", index_topk=64, **EXPERTS)),
        "qwen3_5": qwen_case,
        "eagle3": eagle3_case,
    }
    cases = {}
    for name, make in makers.items():
        with tempfile.TemporaryDirectory() as folder:
            cases[name] = make(Path(folder))
    return cases
