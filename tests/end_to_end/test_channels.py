"""The channels of gpt-oss, from a model whose replies are scripted."""

import json

import openai
import pytest
from scripted_model import serving_script
from test_reasoning_and_calls import QUESTION, TOOLS, ScriptedModel

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
THOUGHT = "<|channel|>analysis<|message|>Say {so}.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = '<|channel|>commentary to=functions.order<|constrain|>json<|message|>{"qty": 7}'
CALLED = [("order", '{"qty": 7}')]
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "count", "schema": COUNT}}}
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


@pytest.fixture(scope="module")
def model(build_dir, tmp_path_factory, connect):
    with serving_script(build_dir, tmp_path_factory.mktemp("channels"), TEMPLATE, special=MARKERS) as server:
        yield ScriptedModel(server, connect(server))


def test_the_format_is_recognised_from_the_template(model):
    info = model.server.json("/model_info")
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("gpt-oss", "gpt-oss")


@pytest.mark.parametrize("tools", [openai.omit, TOOLS, STRICT], ids=["none", "free", "strict"])
def test_reasoning_and_an_answer(model, tools):
    assert model.read(THOUGHT + FINAL + "So.", tools=tools) == ("Say {so}.", "So.", [], "stop")
    assert model.read(FINAL + "So.", tools=tools) == (None, "So.", [], "stop")


def test_a_call_ends_the_turn_though_its_token_is_no_eos(model):
    invented = "<|call|><|start|>assistant" + FINAL + "It is ordered."
    assert model.read(THOUGHT + CALL + invented, tools=TOOLS) == ("Say {so}.", None, CALLED, "tool_calls")


def test_reasoning_tokens_are_counted(model):
    thought = model.tokenizer.encode(THOUGHT.removesuffix("<|start|>assistant")).ids
    assert model.whole(THOUGHT + FINAL + "So.").usage.completion_tokens_details.reasoning_tokens == len(
        thought
    )


@pytest.mark.parametrize(
    "fields",
    [{}, {"tool_choice": "required"}, {"tools": STRICT}, AS_JSON],
    ids=["auto", "required", "strict", "json"],
)
def test_a_call(model, fields):
    by_role = ' to=functions.order<|channel|>commentary json<|message|>{"qty": 7}'
    assert model.read(THOUGHT + CALL, **fields) == ("Say {so}.", None, CALLED, "tool_calls")
    assert model.read(by_role, **fields) == (None, None, CALLED, "tool_calls")


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_a_remark_before_a_call_is_content(model, tools):
    remark = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
    assert model.read(THOUGHT + remark + CALL, tools=tools) == ("Say {so}.", "On it.", CALLED, "tool_calls")


def test_a_response_format_binds_the_answer_alone(model):
    for header in FINAL, "<|channel|>final <|constrain|>json<|message|>":
        reading = model.read(THOUGHT + header + '{"n": 1}', tools=openai.omit, **AS_JSON)
        assert reading == ("Say {so}.", '{"n": 1}', [], "stop")


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (THOUGHT + FINAL + "One.", AS_JSON),
        ('{"n": 1}', AS_JSON),
        (THOUGHT + FINAL + "No.", {"tool_choice": "required"}),
        (THOUGHT + CALL.replace("7", '"7"'), {"tool_choice": "required"}),
        (FINAL + "A<|end|><|start|>assistant" + CALL.replace("order", "other"), {"tools": STRICT}),
    ],
)
def test_what_a_request_rules_out_cannot_be_said(model, reply, fields):
    with pytest.raises(openai.InternalServerError, match="does not allow"):
        model.whole(reply, **fields)


def test_reasoning_can_stay_in_the_content(model):
    fields = {"extra_body": {"separate_reasoning": False}}
    assert model.read(THOUGHT + FINAL + "So.", **fields) == (None, THOUGHT + FINAL + "So.", [], "stop")
    assert model.read(THOUGHT + CALL, **fields) == (None, THOUGHT, CALLED, "tool_calls")


def test_the_reasoning_behind_a_call_goes_back_to_the_model(model):
    message = model.whole(THOUGHT + CALL).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Done."}
    body = {"messages": [*QUESTION, json.loads(message.model_dump_json()), result], "tools": TOOLS}
    prompt = model.tokenizer.decode(model.server.json("/tokenize", body)["tokens"], skip_special_tokens=False)
    assert THOUGHT + " to=functions.order" in prompt
