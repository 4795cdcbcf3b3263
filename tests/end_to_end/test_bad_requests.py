import contextlib
import json

import openai
import pytest
from running_server import wait_until

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "hi"}]}, COMPLETIONS: {"prompt": "hi"}}
VOCABULARY = 49152
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}

WIDE = dict.fromkeys(map(str, range(16385)), 0)

# The first field of each is the one at fault.
BAD_ON_BOTH = [
    {"n": 1_000_000},
    {"n": 0},
    {"n": 1.5},
    {"max_tokens": -1},
    {"max_tokens": 8192},
    {"max_tokens": 2**40},
    {"max_tokens": "4"},
    {"max_completion_tokens": -1},
    {"min_tokens": 5, "max_tokens": 4},
    {"temperature": -1},
    {"temperature": 1e300},
    {"temperature": "hot"},
    {"top_p": 0},
    {"top_k": -2},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"frequency_penalty": 3},
    {"presence_penalty": -3},
    {"seed": "x"},
    {"stop": [1]},
    {"stop": {}},
    {"stop": [""] * (2**18 + 1)},
    {"stop_token_ids": [-1]},
    {"stop_token_ids": [VOCABULARY]},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {str(VOCABULARY): 1}},
    {"logit_bias": {"word": 1}},
    {"logit_bias": {"1": None}},
    {"logit_bias": {"1": 1e300}},
    {"stream": "yes"},
    {"stream_options": True},
    {"response_format": {"type": "json_schema"}},
    {"response_format": "json"},
    {"regex": "a+", "json_schema": "{}"},
    {"ebnf": 7},
    {"json_schema": "{"},
    {"guided_json": {}},
    {"stop_regex": "(a"},
    {"stop_regex": [7]},
    {"stop_regex": ["a"] * 257},
    {"lora_path": "adapter"},
    {"model": "tests/smol:adapter"},
    {"best_of": 2},
    {"prompt_logprobs": 0},
    {"logprob_token_ids": [1]},
    {"session_params": {"id": "earlier"}},
    {"stop_token_ids": [1] * 2000},
    *({name: "x" * 2000} for name in ("cache_salt", "extra_key", "model", "rid", "request_id")),
]
BAD = [(route, fields) for route in VALID for fields in BAD_ON_BOTH]
BAD += [
    (COMPLETIONS, fields)
    for fields in [
        {"prompt": None},
        {"prompt": ""},
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": 5},
        {"prompt": [-1]},
        {"prompt": [VOCABULARY]},
        {"prompt": [[1], [VOCABULARY]]},
        {"prompt": [1, "a"]},
        {"prompt": [1] * 8192},
        {"prompt": "word " * 1_000_000},
        {"prompt": ["a"] * 5000},
        {"logprobs": VOCABULARY + 1},
        {"logprobs": -1},
        {"logprobs": True},
        {"suffix": "end"},
        {"top_logprobs": 2},
        {"echo": True, "logprobs": 32, "n": 1000, "prompt": [1] * 8000},
        {"return_token_ids": True, "n": 1000, "prompt": [[1] * 8000] * 4},
    ]
]
BAD += [
    (CHAT, fields)
    for fields in [
        {"messages": None},
        {"messages": []},
        {"messages": "hi"},
        {"messages": ["hi"]},
        {"messages": [{"content": "hi"}]},
        {"messages": [{"role": "user", "content": 5}]},
        {"messages": [{"role": "user", "content": "word " * 9000}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        {"top_logprobs": VOCABULARY + 1, "logprobs": True},
        {"top_logprobs": 2},
        {"logprobs": 2},
        {"input_ids": [VOCABULARY]},
        {"tools": [{"type": "function"}]},
        {"tool_choice": "required"},
        {"tool_choice": "required", "tools": [TOOL], "regex": "a+"},
        {"tool_choice": {"type": "function", "function": {"name": "absent"}}, "tools": [TOOL]},
        {"tools": [{"function": {"name": "f", "parameters": {"type": "word"}}}], "tool_choice": "required"},
        {"chat_template_kwargs": []},
        {"chat_template_kwargs": WIDE},
        {"documents": [{"text": WIDE}]},
        {"reasoning_effort": "utmost"},
    ]
]


@pytest.fixture(scope="module")
def bystander(server):
    """Checks that a stream which was open all along is still being served."""
    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with contextlib.closing(server.send(COMPLETIONS, body)) as connection:
        response = connection.getresponse()

        def check():
            assert (
                json.loads(response.readline().removeprefix(b"data: "))["choices"][0]["finish_reason"] is None
            )
            assert response.readline() == b"\n"
            assert server.metric("num_running_reqs") == 1

        yield check
        response.close()
    wait_until(lambda: server.metric("num_running_reqs") == 0)


@pytest.mark.parametrize(("route", "fields"), BAD, ids=lambda value: str(value)[:50])
def test_a_bad_field_is_named(server, bystander, route, fields):
    field = next(iter(fields))
    for stream in (False, True):
        response = server.request(route, VALID[route] | {"stream": stream} | fields)
        assert response.status == 400
        error = json.loads(response.text)
        assert (error["object"], error["code"]) == ("error", 400)
        assert error["param"].startswith(field)
        assert field in error["message"]
        assert error["error"]["message"] == error["message"]
    bystander()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"[" * 100_000,
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"top_p": NaN}',
        json.dumps(VALID[COMPLETIONS] | WIDE).encode(),
    ],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_json_object(server, bystander, body):
    response = server.request(COMPLETIONS, body)
    assert response.status == 400
    assert "body" in json.loads(response.text)["message"]
    bystander()


def test_wrong_routes_methods_and_media_types(server):
    assert server.request("/v1/nothing").status == 404
    assert server.request(CHAT).status == 405
    assert server.request("/v1/models", {}).status == 405
    response = server.request(CHAT, VALID[CHAT], {"Content-Type": "text/plain"})
    assert (response.status, "Content-Type" in response.text) == (400, True)


def test_the_client_raises_with_the_field(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as raised:
        client.chat.completions.create(model="any", max_completion_tokens=9000, stream=True, **VALID[CHAT])
    assert raised.value.param == "max_completion_tokens"
