"""LoRA's flags, routes and refusals. tests/engine/adapters_test.cc has the arithmetic."""

import json

import numpy as np
import pytest
from running_server import assert_fails_naming, serving
from safetensors.numpy import save_file
from scripted_model import chat_template, write_encoder, write_model

COMMON = ["--load-format", "dummy", "--device", "cpu", "--threads", 1]
LAYER = "base_model.model.model.layers.0."
GREEDY = {"max_tokens": 6, "temperature": 0}
CHAT = [{"role": "user", "content": "Hello"}]


def factors(module=LAYER + "mlp.down_proj", rank=4, inputs=64, seed=0):
    draw = np.random.default_rng(seed).standard_normal
    return {
        f"{module}.lora_A.weight": draw((rank, inputs), np.float32),
        f"{module}.lora_B.weight": draw((64, rank), np.float32),
    }


def write_adapter(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    settings = json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4} | config)
    (folder / "adapter_config.json").write_text(settings + "\r\n", "utf-8-sig")
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, chat_template("qwen"))
    return folder


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    names = ["one", "two"]
    return {
        name: write_adapter(tmp_path_factory.mktemp(name), factors(seed=names.index(name))) for name in names
    }


@pytest.fixture(scope="module")
def tuned(binary, model, paths):
    flags = ["--served-model-name", "base", "--max-loras-per-batch", 2, "--max-loaded-loras", 3]
    flags += ["--lora-target-modules", "qkv_proj", "down_proj"]
    named = [
        f"one={paths['one']}",
        json.dumps({"lora_name": "two", "lora_path": paths["two"], "pinned": True}),
    ]
    with serving(binary, model, "--lora-paths", *named, *COMMON, *flags) as server:
        yield server


def tokens(server, **fields):
    body = {"prompt": "Hello", "return_token_ids": True} | GREEDY | fields
    return server.json("/v1/completions", body)["choices"][0]["token_ids"]


def refusal(server, path, body):
    response = server.request(path, body)
    assert response.status == 400, response.text
    return response.text


def test_every_way_to_choose(tuned, model):
    base, one, two = (tokens(tuned, model=name) for name in ("base", "one", "two"))
    assert base != one != two != base
    assert tokens(tuned) == tokens(tuned, model="default") == tokens(tuned, model=str(model)) == base
    assert tokens(tuned, model="base:one") == tokens(tuned, model="any:one") == one
    assert tokens(tuned, model="any", lora_path="one") == one
    body = {"text": ["Hello"] * 3, "sampling_params": {"max_new_tokens": 6, "temperature": 0}}
    replies = tuned.json("/generate", body | {"lora_path": ["two", None, "one"]})
    assert [reply["output_ids"] for reply in replies] == [two, base, one]


@pytest.mark.parametrize(
    ("path", "body", "part"),
    [
        ("/v1/chat/completions", {"messages": CHAT} | GREEDY, lambda reply: reply["choices"]),
        ("/v1/messages", {"messages": CHAT} | GREEDY, lambda reply: reply["content"]),
        (
            "/v1/responses",
            {"input": "Hello", "max_output_tokens": 6, "temperature": 0},
            lambda reply: reply["output"][0]["content"],
        ),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}, lambda reply: reply["scores"]),
    ],
)
def test_no_route_passes_over_an_adapter(tuned, path, body, part):
    body = body | {"logit_bias": dict.fromkeys(range(ord("a"), ord("z")), 50)}
    by_name = part(tuned.json(path, body | {"model": "one"}))
    assert by_name == part(tuned.json(path, body | {"model": "base", "lora_path": "one"}))
    assert by_name != part(tuned.json(path, body | {"model": "base"}))
    for choice in ({"model": "gone"}, {"model": "base:gone"}, {"lora_path": "gone"}):
        assert "gone, and no such adapter is loaded" in refusal(tuned, path, body | choice)
    assert "different adapters" in refusal(tuned, path, body | {"model": "one", "lora_path": "two"})


def test_embeddings(binary, tmp_path):
    write_encoder(tmp_path, "BertModel")
    path = write_adapter(tmp_path / "a", factors("base_model.model.encoder.layer.0.attention.self.value"))
    with serving(binary, tmp_path, *COMMON, "--lora-modules", f"a={path}") as server:
        plain, adapted = (
            server.json("/v1/embeddings", {"input": "the", "model": name}) for name in ("", "a")
        )
        assert plain["data"] != adapted["data"]


def test_listing(tuned, paths):
    cards = tuned.json("/v1/models")["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("base", None),
        ("one", "base"),
        ("two", "base"),
    ]
    assert tuned.json("/v1/models/one")["root"] == paths["one"]
    assert tuned.json("/server_info")["max_lora_rank"] == 16


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_loading_and_unloading(tuned, paths, tmp_path, prefix):
    load, unload = f"{prefix}/load_lora_adapter", f"{prefix}/unload_lora_adapter"
    new = {"lora_name": "new", "lora_path": str(tmp_path)}
    for seed, twin in enumerate(paths):
        write_adapter(tmp_path, factors(seed=seed))
        assert tuned.json(load, new)["loaded_adapters"] == paths | {"new": str(tmp_path)}
        (tmp_path / "adapter_model.safetensors").write_bytes(b"")
        assert tokens(tuned, model="new", prompt="a" * 99) == tokens(tuned, model=twin, prompt="a" * 99)
        assert "already loaded" in refusal(tuned, load, new)
        assert "--max-loaded-loras" in refusal(tuned, load, new | {"lora_name": "fourth"})
        assert tuned.json(unload, new) == {"success": True, "error_message": "", "loaded_adapters": paths}
        assert "no such adapter" in refusal(tuned, "/v1/completions", {"prompt": "a", "model": "new"})
    assert "no adapter named new" in refusal(tuned, unload, new)
    assert "unpinned" in refusal(tuned, load, new | {"pinned": True})
    assert "own name" in refusal(tuned, load, new | {"lora_name": "base"})
    assert "lora_path" in refusal(tuned, load, {"lora_name": "new"})
    assert "adapter_model.safetensors" in refusal(tuned, load, new)


WHOLE = {"base_model.model.lm_head.weight": np.zeros((262, 64), np.float32)}
EMBEDDING = {"base_model.model.model.embed_tokens.lora_embedding_A": np.zeros((4, 262), np.float32)}


@pytest.mark.parametrize(
    ("tensors", "config", "reason"),
    [
        (factors(inputs=96), {}, "has shape [4, 96] and not [4, 64]"),
        (factors(rank=8), {}, "gives it rank 4"),
        (factors(rank=32), {"r": 32}, "--max-lora-rank is 16"),
        (factors(LAYER + "mlp.up_proj"), {}, "--lora-target-modules leaves out"),
        (factors(LAYER + "mlp.experts.0.up_proj"), {}, "routed experts"),
        (factors("base_model.model.lm_head"), {}, "only these can be adapted: q_proj, k_proj"),
        (factors("base_model.model.model.layers.7.mlp.down_proj"), {}, "does not have"),
        (factors() | WHOLE, {}, "replaces one of the model's own"),
        (factors() | EMBEDDING, {}, "adapts an embedding"),
        (dict(list(factors().items())[:1]), {}, "has no tensor"),
        ({name: value * np.inf for name, value in factors().items()}, {}, "not all finite"),
        ({}, {}, "adapts no module"),
        (factors(), {"use_dora": True}, "DoRA"),
        (factors(), {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (factors(), {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        (factors(), {"bias": "all"}, "biases"),
        (factors(), {"init_lora_weights": "pissa"}, "pissa"),
        (factors(), {"alora_invocation_tokens": [1]}, "activated LoRA"),
        (factors(), {"peft_type": "IA3"}, "only LORA"),
        (factors(), {"rank_pattern": {"(": 4}}, "not a regular expression"),
    ],
)
def test_what_does_not_fit_is_refused(tuned, paths, tmp_path, tensors, config, reason):
    body = {"lora_name": "bad", "lora_path": write_adapter(tmp_path, tensors, **config)}
    answer = json.loads(refusal(tuned, "/load_lora_adapter", body))
    assert reason in answer["error_message"]
    assert (answer["success"], answer["loaded_adapters"]) == (False, paths)


def test_commands(katydid, model, paths, tmp_path):
    def generate(*flags):
        return katydid("generate", model, "Hello", *COMMON, "--temperature", 0, "--max-tokens", 40, *flags)

    config = tmp_path / "flags.yaml"
    config.write_text(
        f"lora-paths:\n  - one={paths['one']}\n  - two={paths['two']}\nlora-target-modules: [q_proj]\n"
    )
    assert_fails_naming(katydid("serve", model, *COMMON, "--port", 0, "--config", config), "leaves out")
    assert (
        generate().stdout == generate("--enable-lora").stdout != generate("--lora-paths", paths["one"]).stdout
    )
    assert_fails_naming(generate("--lora-paths", *paths.values()), "uses one adapter")
    assert_fails_naming(generate("--lora-paths", model), "looks like a whole model")
    assert_fails_naming(generate("--enable-lora", "--lora-target-modules", "lm_head"), "lm_head")
    assert_fails_naming(generate("--enable-lora", "--max-lora-rank", 513), "--max-lora-rank")
    timed = katydid("bench", "throughput", model, *COMMON, "--output-len", 4, "--lora-paths", *paths.values())
    assert timed.returncode == 0, timed


def test_a_name_that_means_the_model_is_refused(tuned, model, paths):
    for name in ("base", "default", str(model)):
        body = {"lora_name": name, "lora_path": paths["one"]}
        assert "the model's own name" in refusal(tuned, "/load_lora_adapter", body)


def test_an_unknown_setting_is_not_passed_over_in_silence(binary, model, tmp_path):
    path = write_adapter(tmp_path / "rate=1e-4", factors(), use_novelty=True, quiet_one=False)
    with serving(binary, model, *COMMON, "--lora-paths", path) as server:
        assert server.json("/v1/models")["data"][1]["id"] == path
        assert "sets use_novelty" in server.log()
        assert "quiet_one" not in server.log()


def test_a_batch_is_not_resumed_with_another_adapter(katydid, model, paths, tmp_path):
    line = {"custom_id": "1", "url": "/v1/completions", "body": {"model": "sql", "prompt": "a"} | GREEDY}
    (tmp_path / "in").write_text(json.dumps(line))

    def run(*flags):
        return katydid("batch", model, *COMMON, "-i", tmp_path / "in", "-o", tmp_path / "out", *flags)

    assert_fails_naming(run("--lora-paths", f"sql={paths['one']}", "--served-model-name", "sql"), "own name")
    assert run("--lora-paths", f"sql={paths['one']}").returncode == 0
    assert_fails_naming(run("--lora-paths", f"sql={paths['two']}"), "a different request or model")


def test_python_gives_each_prompt_its_adapter(package, model, paths, tuned):
    names = ["one", None, "two"]
    greedy = {"max_new_tokens": 6, "temperature": 0}
    named = [f"{name}={path}" for name, path in paths.items()]
    with package.Engine(model, load_format="dummy", device="cpu", threads=1, lora_paths=named) as engine:
        answers = engine.generate(["Hello"] * 3, greedy, lora_path=names)
        assert [one["output_ids"] for one in answers] == [
            tokens(tuned, model=name or "base") for name in names
        ]
        chats = engine.chat([CHAT] * 3, greedy, lora_path=names)
        alone = [engine.chat(CHAT, greedy, lora_path=name) for name in names]
        assert [one["choices"] for one in chats] == [one["choices"] for one in alone]
        assert len({str(one["choices"]) for one in chats}) == 3
