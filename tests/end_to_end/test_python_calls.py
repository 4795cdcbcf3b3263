"""katydid.Engine's calls, held to what the server answers for the same tiny model."""

import asyncio
import concurrent.futures
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from running_server import PATIENCE, serving
from scripted_model import chat_template, write_encoder, write_model

pytestmark = pytest.mark.unsanitized

TINY = {"load_format": "dummy", "device": "cpu", "threads": 1, "max_total_tokens": 8192}
SAMPLED = {"max_new_tokens": 12, "sampling_seed": 5, "ignore_eos": True}
PROMPTS = ["one", "two é", "three"]
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"fine": {"type": "boolean"}}, "required": ["fine"]}
TOOLS = [{"type": "function", "function": {"name": "check", "parameters": SCHEMA}}]


def as_flags(arguments):
    return [f"--{name}={value}" for name, value in arguments.items()]


def lasting(answer):
    """Without what differs from one time to the next."""
    if isinstance(answer, list):
        return [lasting(element) for element in answer]
    if not isinstance(answer, dict):
        return answer
    passing = ("id", "created", "e2e_latency", "cached_tokens")
    return {name: lasting(value) for name, value in answer.items() if name not in passing}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, chat_template("qwen", opening=""))
    return folder


@pytest.fixture(scope="module")
def engine(package, model):
    with package.Engine(model_path=model, **TINY) as running:
        yield running


@pytest.fixture(scope="module")
def server(binary, model):
    with serving(binary, model, *as_flags(TINY)) as running:
        yield running


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompt": "one"},
        {"prompt": PROMPTS},
        {"prompt": ["one"]},
        {"input_ids": [5, 6, 7], "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2},
        {"input_ids": [[5, 6], [7]], "return_logprob": True, "token_ids_logprob": [8, 9]},
        {"input_ids": [[5, 6], [7]], "return_logprob": [False, True], "token_ids_logprob": [[8], [9, 10]]},
        {"prompt": "one", "top_logprobs_num": 0, "image_data": None, "return_hidden_states": False},
        {"prompt": "one", "sampling_params": SAMPLED | {"n": 2, "spaces_between_special_tokens": True}},
        {"prompt": PROMPTS, "sampling_params": [SAMPLED | {"n": n, "max_new_tokens": n} for n in (2, 1, 3)]},
        {"prompt": "one", "sampling_params": SAMPLED | {"regex": "[ab]{3}", "logit_bias": {97: 2}}},
    ],
)
def test_generate_answers_as_the_server_does(engine, server, arguments):
    arguments = {"sampling_params": SAMPLED} | arguments
    body = {"text" if name == "prompt" else name: value for name, value in arguments.items()}
    expected = lasting(server.json("/generate", body))
    assert lasting(engine.generate(**arguments)) == expected
    assert lasting(asyncio.run(engine.async_generate(**arguments))) == expected


def test_a_schema_may_be_text_or_a_dict(engine):
    for schema in (SCHEMA, json.dumps(SCHEMA)):
        answer = engine.generate("one", {"json_schema": schema, "max_new_tokens": 200})
        assert json.loads(answer["text"]) in ({"fine": True}, {"fine": False})


def test_arrays_and_other_collections_stand_for_lists(engine):
    expected = lasting(engine.generate(input_ids=[[5, 6], [7, 8]], sampling_params=SAMPLED))
    sampling = SAMPLED | {"max_new_tokens": np.int64(12), "stop_token_ids": set()}
    for ids in (np.array([[5, 6], [7, 8]]), [np.array([5, 6]), range(7, 9)], ((5, 6), (7, 8))):
        assert lasting(engine.generate(input_ids=ids, sampling_params=sampling)) == expected
    with pytest.raises(TypeError, match="type bytes"):
        engine.generate(b"one")


def test_a_list_may_be_empty_or_longer_than_the_server_allows(engine):
    assert engine.generate([]) == engine.chat([]) == []
    answers = engine.generate(input_ids=[[5]] * 5000, sampling_params={"max_new_tokens": 1}, rid="many")
    assert [answer["meta_info"]["id"] for answer in answers] == [f"many_{index}" for index in range(5000)]


def test_streams_end_in_the_whole_answer(engine):
    async def collect(prompt):
        return [chunk async for chunk in await engine.async_generate(prompt, SAMPLED, stream=True)]

    wholes = lasting(engine.generate(PROMPTS, SAMPLED))
    for chunks in (list(engine.generate("one", SAMPLED, stream=True)), asyncio.run(collect("one"))):
        assert lasting(chunks[-1]) == wholes[0]
        assert all(wholes[0]["text"].startswith(chunk["text"]) for chunk in chunks)
    for chunks in (engine.generate(PROMPTS, SAMPLED, stream=True), asyncio.run(collect(PROMPTS))):
        assert {chunk.pop("index"): lasting(chunk) for chunk in chunks} == dict(enumerate(wholes))


def test_a_slow_reader_skips_what_a_later_chunk_repeats(package, model):
    with package.Engine(model, max_running_requests=1, **TINY) as engine:
        stream = engine.generate("one", SAMPLED | {"max_new_tokens": 4000}, stream=True)
        next(stream)
        engine.generate("waits for the other", {"max_new_tokens": 1})
        lengths = [len(chunk["output_ids"]) for chunk in stream]
    assert (lengths[-1], len(lengths) < 2000) == (4000, True)


def test_chat_answers_as_the_server_does(engine, server):
    async def collect():
        return [chunk async for chunk in await engine.async_chat(HELLO, SAMPLED, stream=True)]

    fields = {"max_tokens": 12, "seed": 5, "ignore_eos": True}
    expected = lasting(server.json("/v1/chat/completions", {"messages": HELLO} | fields))
    assert lasting(engine.chat(HELLO, SAMPLED)) == lasting(engine.chat(HELLO, **fields)) == expected
    assert lasting(asyncio.run(engine.async_chat(HELLO, SAMPLED))) == expected
    first, second = engine.chat([HELLO, HELLO * 3], [SAMPLED, SAMPLED | {"max_new_tokens": 2}])
    assert (lasting(first), second["usage"]["completion_tokens"]) == (expected, 2)
    for chunks in (engine.chat(HELLO, SAMPLED, stream=True), asyncio.run(collect())):
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert text == expected["choices"][0]["message"]["content"]


def test_chat_calls_functions(engine):
    choice = {"type": "function", "function": {"name": "check"}}
    for answer in engine.chat([HELLO] * 2, tools=TOOLS, tool_choice=choice, max_tokens=300):
        (call,) = answer["choices"][0]["message"]["tool_calls"]
        assert (call["function"]["name"], *json.loads(call["function"]["arguments"])) == ("check", "fine")


def test_embed_answers_as_the_server_does(package, binary, tmp_path):
    write_encoder(tmp_path, "BertModel")
    with serving(binary, tmp_path, *as_flags(TINY)) as server:
        expected = lasting(server.json("/encode", {"text": ["the", "tee's"], "dimensions": 8}))
    with package.Engine(tmp_path, **TINY) as engine:
        assert lasting(engine.embed(["the", "tee's"], dimensions=8)) == expected
        assert lasting(engine.encode(input_ids=[1, 3, 2], dimensions=8)) == expected[0]
        assert lasting(asyncio.run(engine.async_encode("the", dimensions=8))) == expected[0]


def test_threads_and_tasks_share_an_engine(engine):
    async def gather(prompts):
        return await asyncio.gather(*(engine.async_generate(prompt, SAMPLED) for prompt in prompts))

    # More than a process usually has descriptors.
    prompts = [str(number) for number in range(1100)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        in_tasks = [pool.submit(asyncio.run, gather(part)) for part in (prompts[:50], prompts[50:])]
        in_a_list = pool.submit(engine.generate, prompts, SAMPLED)
    assert lasting(in_tasks[0].result() + in_tasks[1].result()) == lasting(in_a_list.result())


def test_random_seed_makes_a_list_repeatable(package, model):
    def texts():
        with package.Engine(model, random_seed=7, **TINY) as engine:
            sampling = {"max_new_tokens": 12, "ignore_eos": True}
            streamed = {chunk["index"]: chunk for chunk in engine.generate(["a"] * 2, sampling, stream=True)}
            answers = [*engine.generate(["a"] * 200, sampling), streamed[0], streamed[1]]
            return [tuple(answer["output_ids"]) for answer in answers]

    first = texts()
    assert (texts(), len(set(first))) == (first, 202)


@pytest.mark.parametrize(
    ("call", "arguments", "field", "message"),
    [
        ("generate", {}, "prompt", "either prompt or input_ids"),
        ("generate", {"prompt": [5, 6]}, "prompt", "ids go in input_ids"),
        ("generate", {"prompt": ["a", "b" * 5000]}, "prompt", r"^prompt\[1\]: .*4096"),
        ("generate", {"prompt": PROMPTS, "rid": ["a"]}, "rid", "each of the 3 prompts"),
        ("generate", {"prompt": "a", "sampling_params": {"top_p": 2}}, "top_p", "at most 1"),
        (
            "generate",
            {"prompt": "a", "sampling_params": {"topp": 1}},
            "sampling_params.topp",
            "topp is unknown",
        ),
        ("generate", {"prompt": "a", "sampling_params": {"top_p": np.nan}}, None, "NaN"),
        ("generate", {"prompt": "a", "temperature": 0}, "temperature", "temperature is unknown"),
        ("generate", {"prompt": "a", "image_data": "a.png"}, "image_data", "not supported"),
        (
            "generate",
            {"prompt": ["a"], "sampling_params": [{"x": 1}], "stream": True},
            "sampling_params.x",
            "x",
        ),
        ("chat", {"messages": HELLO, "sampling_params": {"topp": 1}}, "topp", "topp is unknown"),
        ("chat", {"messages": HELLO, "sampling_params": SAMPLED, "max_tokens": 1}, "max_tokens", "twice"),
        ("chat", {"messages": [HELLO], "stream": True}, "messages", "one conversation"),
        ("chat", {"messages": "Hello"}, "messages", "array"),
        ("embed", {"prompt": "a"}, "model", "is-embedding"),
    ],
)
def test_a_bad_request_names_its_fault(package, engine, call, arguments, field, message):
    with pytest.raises(package.InvalidRequest, match=message) as caught:
        list(getattr(engine, call)(**arguments))
    assert pickle.loads(pickle.dumps(caught.value)).field == field
    assert engine.generate("one", SAMPLED)["meta_info"]["completion_tokens"] == 12


def test_arguments_are_the_flags_of_serve(package, model):
    arguments = {
        "model": str(model),
        "json_model_override_args": {"max_position_embeddings": 96},
        "tensor_parallel_size": 1,
        "mem_fraction_static": 0.5,
        "trust_remote_code": True,
        "disable_cuda_graph": False,
        "enable_prefix_caching": False,
        "quantization": None,
        "served_model_name": "--café",
        "incremental_streaming_output": True,
    }
    with package.Engine(**arguments, **TINY) as engine:
        for _ in range(2):
            chunks = list(
                engine.generate("a" * 70, {"max_new_tokens": None, "ignore_eos": True}, stream=True)
            )
        assert sum(len(chunk["output_ids"]) for chunk in chunks) == 96 - 70
        assert chunks[-1]["meta_info"]["cached_tokens"] == 0
        assert engine.chat(HELLO, max_tokens=1)["model"] == "--café"


def test_bad_arguments_are_refused_by_name(package, model):
    for name, value in [("tp_sise", 1), ("enable_nothing", False), ("nothing", None), ("help", True)]:
        with pytest.raises(TypeError, match=f"'{name}'"):
            package.Engine(model, **{name: value})
    for arguments, message in [
        ({"model_path": None}, "name a model"),
        ({"model_path": model / "absent"}, "absent"),
        ({"context_length": "long"}, "--context-length.* must be an integer"),
        ({"disable_radix_cache": "yes"}, "disable_radix_cache: .* true or false"),
        ({"device": ["cpu", "cuda"]}, "device: .* one value"),
        ({"reasoning_parser": "mine"}, "mine is not supported"),
    ]:
        with pytest.raises(package.Error, match=message):
            package.Engine(**{"model_path": model, **TINY, **arguments})


def test_a_list_shows_its_progress_unless_told_not_to(engine, capfd):
    engine.generate("one", SAMPLED)
    engine.generate(PROMPTS, SAMPLED, progress=False)
    assert capfd.readouterr() == ("", "")
    engine.generate(PROMPTS, SAMPLED)
    assert re.search(r"generate: 3/3 prompts.*\n$", capfd.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--version"], 0), (["bench"], 2), (["generate", b"/absent\xff", "a"], 1)]
)
def test_the_package_holds_the_command(binary, package_environment, arguments, status):
    def run(*command):
        result = subprocess.run(
            [*command, *arguments], capture_output=True, env=package_environment, timeout=PATIENCE
        )
        return result.returncode, result.stdout, result.stderr.splitlines()[-1:]

    expected = run(binary)
    assert (run(sys.executable, "-m", "katydid"), expected[0]) == (expected, status)


def test_the_module_needs_only_the_c_library_and_shows_only_itself(package):
    module = package._native.__file__
    needed = re.findall(r"NEEDED\s+(\S+?)\.so", subprocess.check_output(["objdump", "-p", module], text=True))
    assert {name for name in needed if not name.startswith("ld-linux")} == {"libc", "libm"}
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", module], text=True)
    assert symbols.split()[2::3] == ["PyInit__native"]
