"""A model that adds BOS and recommends top_k 1, behind a key, with a small cache."""

import json

import openai
import pytest
from running_server import serving

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PING = [{"role": "user", "content": "ping"}]
BOS = "<|endoftext|>"
TEMPLATE = (
    "{{ bos_token }}{{ greeting }}{% if enable_thinking is defined %}{{ enable_thinking }}{% endif %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def folder(edited_smol):
    bos, text = {"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    adds_bos = {"type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text, text]}
    adds_bos["special_tokens"] = {BOS: {"id": BOS, "ids": [0], "tokens": [BOS]}}
    return edited_smol(
        tokenizer={"post_processor": adds_bos},
        tokenizer_config={"chat_template": TEMPLATE, "bos_token": BOS},
        special_tokens_map={"bos_token": BOS},
        generation_config={"top_k": 1, "do_sample": True},
    )


@pytest.fixture(scope="module")
def guarded(binary, folder):
    flags = ["--api-key", "sesame", "--max_total_tokens=512", "--max-model-len", "4K", "--device", "cpu"]
    flags += ["--trust-remote-code", "--enable-metrics", "-tp", "1", "--dtype", "bfloat16"]
    flags += ["--default-chat-template-kwargs", '{"greeting": "Hello"}']
    with serving(binary, "--model-path", folder, *flags) as running:
        yield running


@pytest.fixture
def client(connect, guarded):
    return connect(guarded, "sesame")


@pytest.fixture
def chat_prompt(client, tokenizer):
    def render(**extra):
        extra |= {"return_token_ids": True, "max_tokens": 0}
        answer = client.chat.completions.create(model="any", messages=PING, extra_body=extra)
        return tokenizer.decode(answer.choices[0].prompt_token_ids)

    return render


def test_the_key(connect, guarded):
    for key in ("sesam", "sesamesesame"):
        with pytest.raises(openai.AuthenticationError):
            connect(guarded, key).models.list()
    statuses = [guarded.request(path).status for path in ("/v1/models", "/health", "/metrics")]
    assert statuses == [401, 200, 200]


def test_exactly_one_bos(client, chat_prompt):
    assert chat_prompt() == BOS + "Helloping"
    answer = client.completions.create(model="any", prompt="ping pong", echo=True, logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert "".join(choice.logprobs.tokens) == BOS + "ping pong"
    assert (choice.text, choice.logprobs.text_offset[:3]) == ("ping pong", [0, 0, 4])


def test_template_variables(chat_prompt):
    assert chat_prompt(chat_template_kwargs={"greeting": "Hi"}) == BOS + "Hiping"
    assert chat_prompt(reasoning_effort="none") == BOS + "HelloFalseping"
    own = {"enable_thinking": True}
    assert chat_prompt(reasoning_effort="none", chat_template_kwargs=own) == BOS + "HelloTrueping"


def test_tools_reach_the_template_as_written(chat_prompt):
    properties = {"zeta": {"description": "größe < 5 & it's new"}, "alpha": {"type": "number"}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    assert chat_prompt(tools=tools) == f"{BOS}Hello{json.dumps(tools, ensure_ascii=False)}ping"
    assert chat_prompt(tools=tools, tool_choice="none") == BOS + "Helloping"


def test_generation_config_yields_to_the_request(client):
    def distinct_replies(**extra):
        answer = client.chat.completions.create(
            model="any", messages=PING, n=4, max_tokens=6, extra_body=extra
        )
        return len({choice.message.content for choice in answer.choices})

    assert distinct_replies() == 1
    assert distinct_replies(top_k=50, seed=1) > 1


def test_a_prompt_larger_than_the_cache(client):
    with pytest.raises(openai.BadRequestError, match="512 tokens"):
        client.completions.create(model="any", prompt=[5] * 900)
    assert client.completions.create(model="any", prompt="hi", max_tokens=1).usage.completion_tokens == 1


def test_the_default_limit_gives_way(client):
    def reply_length(prompt, **extra):
        answer = client.completions.create(
            model="any", prompt=prompt, extra_body={"ignore_eos": True} | extra
        )
        return answer.usage.completion_tokens

    assert reply_length([5] * 508) == 4
    assert reply_length("hi", min_tokens=20) == 20
