"""Constraints on every route: on a trained model, and on one whose tokens are bytes drawn at random."""

import concurrent.futures
import contextlib
import datetime
import json
import re
import select
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from running_server import PATIENCE, serving
from schema_cases import BOOLEAN, ENFORCED, INTEGER, NULL, REFUSED, STRING, array, record
from scripted_model import SPECIAL, STYLES, chat_template, write_model

QUESTION = [{"role": "user", "content": "Order two apples for Ann."}]
# Makes a random walk close what it opens.
CLOSING = {ord(character): 3 for character in '"]},'} | {256: 3}
ORDER = {
    "type": "object",
    "properties": {
        "sku": STRING | {"pattern": "^0[0-9]{2}.$"},
        "size": {"enum": ["small", "7"]},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "qty": INTEGER | {"minimum": 1, "maximum": 9},
        "rush": {"allOf": [{"$ref": "#/$defs/flag"}]},
        "lines": array({"$ref": "#/$defs/line"}, maxItems=2),
    },
    "required": ["sku", "size", "qty"],
    "additionalProperties": False,
    "$defs": {"line": record(gift=BOOLEAN), "flag": {"type": ["boolean", "null"]}},
}
SCHEMAS = {"order": ORDER, "wait": {"type": "object", "maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": ORDER}},
    {"type": "function", "function": {"name": "wait"}},
]


class Line(pydantic.BaseModel):
    fruit: Literal["apple", "pear"]
    count: int = pydantic.Field(ge=1, le=20)


class Order(pydantic.BaseModel):
    customer: str = pydantic.Field(max_length=12)
    due: datetime.date | None
    lines: list[Line] = pydantic.Field(min_length=1, max_length=2)


def validate(value, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "case", "schema": schema}}


@pytest.fixture(scope="module")
def start(binary, tmp_path_factory):
    @contextlib.contextmanager
    def started(style):
        folder = tmp_path_factory.mktemp("random")
        write_model(folder, chat_template(style))
        with serving(binary, folder, "--load-format", "dummy", "--device", "cpu", "--threads", 1) as running:
            yield running

    return started


@pytest.fixture(scope="module")
def walker(start):
    with start("qwen") as running:
        yield running


def walk(server, n=8, **sampling):
    """The texts of the choices that ended by themselves."""
    sampling = {"n": n, "temperature": 50, "max_new_tokens": 300, "sampling_seed": 1} | sampling
    sampling["logit_bias"] = {token: 50 * bias for token, bias in CLOSING.items()}
    choices = server.json("/generate", {"text": "a", "sampling_params": sampling})
    assert {choice["meta_info"]["finish_reason"]["type"] for choice in choices} <= {"stop", "length"}
    return [choice["text"] for choice in choices if choice["meta_info"]["finish_reason"]["type"] == "stop"]


@pytest.mark.parametrize("schema", ENFORCED, ids=lambda schema: json.dumps(schema)[:60])
def test_random_output_fits_the_schema(walker, schema):
    texts = walk(walker, n=8, json_schema=json.dumps(schema))
    assert texts
    for text in texts:
        validate(json.loads(text), schema)


def test_a_trained_model_fits_a_hundred_schemas(client):
    def finishes(schema):
        choice = client.chat.completions.create(
            model="any", messages=QUESTION, response_format=as_format(schema), max_tokens=40, seed=1
        ).choices[0]
        if choice.finish_reason != "length":
            validate(json.loads(choice.message.content), schema)
        return choice.finish_reason != "length"

    assert len(ENFORCED) >= 100
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert sum(pool.map(finishes, ENFORCED)) > len(ENFORCED) / 2


@pytest.mark.parametrize(("schema", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_what_cannot_be_enforced_is_refused(walker, connect, schema, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        connect(walker).chat.completions.create(
            model="any", messages=QUESTION, response_format=as_format(schema), stream=True
        )
    assert caught.value.param == "response_format"
    assert cause in caught.value.body["message"]


@pytest.mark.parametrize(
    ("field", "source", "cause"),
    [
        ("regex", "(a", "parenthesis"),
        ("regex", r"\Aa", "not recognized"),
        ("regex", "(" * 200_000, "parenthesis"),
        (
            "json_schema",
            json.dumps(STRING | {"pattern": "(" * 200_000 + "a" + ")" * 200_000 + "["}),
            "pattern",
        ),
        ("json_schema", "{", "not valid JSON"),
        ("ebnf", "root ::= missing", "missing"),
        ("ebnf", "root ::= root", "no reply"),
        ("structural_tag", "{}", "format"),
        ("structural_tag", '{"format": {"type": "wish"}}', "wish"),
        ("structural_tag", '{"format": {"type": "json_schema", "json_schema": {"not": {}}}}', "not"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_constraints(walker, field, source, cause):
    response = walker.request("/generate", {"text": "a", "sampling_params": {field: source}})
    assert response.status == 400
    assert json.loads(response.text)["param"] == f"sampling_params.{field}"
    assert cause in response.text


def test_a_slow_compilation_is_stopped_and_holds_nobody_up(server):
    rules = "".join(f'\nr{i} ::= [^{chr(0x100 + i)}]* "{i}" r{i + 1}?' for i in range(10_000))
    body = {"prompt": "a", "max_tokens": 1, "ebnf": f'root ::= r0{rules}\nr10000 ::= "a"'}
    quick = {"prompt": "a", "max_tokens": 2, "regex": "bc"}
    server.json("/v1/completions", quick)
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(contextlib.closing(server.send("/v1/completions", body))) for _ in range(20)
        ]
        server.json("/v1/completions", quick)
        assert not select.select([connection.sock for connection in slow], [], [], 0)[0]
        for connection in slow:
            response = connection.getresponse()
            assert (response.status, b"too complex" in response.read()) == (400, True)


def test_a_grammar_that_is_slow_to_follow_fails_alone(walker):
    sampling = {
        "ebnf": 'root ::= x "!"\nx ::= x x x | x x | "a"',
        "max_new_tokens": 4000,
        "logit_bias": {97: 99},
    }
    response = walker.request("/generate", {"text": "a", "sampling_params": sampling})
    assert (response.status, "too complex" in response.text) == (500, True)
    assert walk(walker, n=2, regex="ok") == ["ok", "ok"]


def test_regex_ebnf_and_tags(walker):
    for regex in [r"(yes|no), \d{2}\.", r"^.{3}$", r"[é-ü]\ \@"]:
        texts = walk(walker, regex=regex)
        assert len(texts) == 8
        assert all(re.fullmatch(regex, text) for text in texts)
    assert set(walk(walker, n=32, ebnf='\ufeffroot ::= "(" x ")"\r\n\r\nx ::= "a" | "b"\r\n')) == {
        "(a)",
        "(b)",
    }
    older = {"structures": [{"begin": "<f>", "schema": NULL, "end": "</f>"}], "triggers": ["<f"]}
    assert all(
        text.startswith("<f>null</f>")
        for text in walk(walker, structural_tag=json.dumps(older | {"at_least_one": True})) or [""]
    )
    tag = {"type": "tag", "begin": "[ARGS]", "content": {"type": "regex", "pattern": "x"}, "end": "!"}
    assert set(walk(walker, structural_tag=json.dumps({"format": tag}))) == {"[ARGS]x!"}


def test_whitespace_is_bounded(client, tokenizer):
    schema = record(ok=BOOLEAN)
    bias = {tokenizer.encode(space)[0]: 20 for space in " \n"}
    choice = client.chat.completions.create(
        model="any", messages=QUESTION, response_format=as_format(schema), logit_bias=bias, max_tokens=200
    ).choices[0]
    assert choice.finish_reason == "stop"
    validate(json.loads(choice.message.content), schema)


def test_forced_text_streams_whole_characters_and_stops(client):
    def deltas(regex, **fields):
        chunks = client.completions.create(
            model="any", prompt="a", max_tokens=40, stream=True, extra_body={"regex": regex}, **fields
        )
        return [chunk.choices[0].text for chunk in chunks]

    assert "".join(deltas("🦩 鱻 𝄞")) == "🦩 鱻 𝄞"
    assert "".join(deltas("red green blue black", stop="een blu")) == "red gr"
    assert "".join(deltas("red green blue black", stop="black!")) == "red green blue black"


def test_openai_parses_pydantic_models(client):
    asked = {"model": "any", "temperature": 0}
    message = (
        client.chat.completions.parse(messages=QUESTION, response_format=Order, **asked).choices[0].message
    )
    assert isinstance(message.parsed, Order)
    assert isinstance(client.responses.parse(input=QUESTION, text_format=Line, **asked).output_parsed, Line)

    tools = [openai.pydantic_function_tool(Order), openai.pydantic_function_tool(Line)]
    named = {"type": "function", "function": {"name": "Line"}}
    choice = client.chat.completions.parse(
        messages=QUESTION, tools=tools, tool_choice=named, **asked
    ).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert [type(call.function.parsed_arguments) for call in choice.message.tool_calls] == [Line]

    tool = {"type": "function", "name": "add", "parameters": Line.model_json_schema()}
    (call,) = client.responses.create(
        input=QUESTION, tools=[tool], tool_choice={"type": "function", "name": "add"}, **asked
    ).output
    Line.model_validate_json(call.arguments)


def test_anthropic_streams_a_forced_call_and_follows_a_format(server):
    messages = anthropic.Anthropic(
        base_url=server.url,
        api_key="none",
        max_retries=0,
        timeout=PATIENCE,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ).messages
    asked = {"model": "any", "messages": QUESTION, "max_tokens": 200, "extra_body": {"temperature": 0}}
    tools = [{"name": "add", "input_schema": Line.model_json_schema()}]
    for choice in {"type": "tool", "name": "add"}, {"type": "any", "disable_parallel_tool_use": True}:
        with messages.stream(tools=tools, tool_choice=choice, **asked) as stream:
            message = stream.get_final_message()
        assert (message.stop_reason, [block.name for block in message.content]) == ("tool_use", ["add"])
        Line.model_validate(message.content[0].input)

    output = {"format": {"type": "json_schema", "schema": Line.model_json_schema()}}
    Line.model_validate_json(messages.create(output_config=output, **asked).content[0].text)
    output["format"]["schema"] = {"not": {}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format"):
        messages.create(output_config=output, **asked)


def chat_walk(client, bias=None, **fields):
    biases = {token: 50 * value for token, value in (CLOSING | (bias or {})).items()}
    return client.chat.completions.create(
        **{"model": "any", "messages": QUESTION, "n": 24, "temperature": 50, "seed": 1, "max_tokens": 1500}
        | {"logit_bias": biases}
        | fields
    ).choices


def called(choice):
    for call in choice.message.tool_calls:
        validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])
    return [call.function.name for call in choice.message.tool_calls]


@pytest.mark.parametrize("style", STYLES)
def test_forced_calls_in_every_format(start, connect, style):
    with start(style) as running:
        client = connect(running)
        # A reply that is continued cannot begin to reason, which a random walk would never finish.
        fields = {"tools": TOOLS, "extra_body": {"continue_final_message": True}}
        fields["messages"] = [*QUESTION, {"role": "assistant", "content": "So"}]
        choices = chat_walk(client, {256: 0}, tool_choice="required", **fields)
        choices = [choice for choice in choices if choice.finish_reason != "length"]
        assert {(choice.finish_reason, choice.message.content) for choice in choices} == {
            ("tool_calls", None)
        }
        names = [called(choice) for choice in choices]
        assert {name for some in names for name in some} == set(SCHEMAS)
        assert max(map(len, names)) > 1

        named = {"type": "function", "function": {"name": "order"}}
        assert [called(choice) for choice in chat_walk(client, tool_choice=named, **fields)] == [
            ["order"]
        ] * 24

        (cut,) = chat_walk(client, tool_choice=named, n=1, max_tokens=12, **fields)
        assert cut.finish_reason == "length"


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_allowed_tools_narrow_the_choice(walker, connect):
    client = connect(walker)
    messages = [*QUESTION, {"role": "assistant", "content": "So"}]
    fields = {"messages": messages, "extra_body": {"continue_final_message": True}, "tools": TOOLS}
    for name in SCHEMAS:
        choices = chat_walk(client, tool_choice=allowed("required", name), **fields)
        assert {each for choice in choices for each in called(choice)} == {name}

    choices = chat_walk(
        client, tool_choice=allowed("auto", "wait"), response_format=as_format(NULL), **fields
    )
    calls = [call for choice in choices for call in choice.message.tool_calls or []]
    assert {call.function.name for call in calls} == {"wait"}
    assert "stop" in {choice.finish_reason for choice in choices}

    response = client.responses.create(
        model="any",
        input="Hi",
        tools=[{"type": "function", **tool["function"]} for tool in TOOLS],
        tool_choice={
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "wait"}],
        },
        # Taking every chance to end leaves none to reason.
        extra_body={"logit_bias": {256: 99, ord("o"): 90, ord("}"): 90}, "seed": 1},
    )
    assert [(item.type, item.name) for item in response.output] == [("function_call", "wait")]

    for choice in allowed("required", "absent"), allowed("required"), allowed("some", "wait"):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            chat_walk(client, tool_choice=choice, **fields)


def test_reasoning_is_free_and_comes_first(binary, tmp_path, connect):
    write_model(tmp_path, chat_template("mistral", opening="[THINK]"))
    with serving(binary, tmp_path, "--load-format", "dummy", "--device", "cpu", "--threads", 1) as running:
        closing = {256 + SPECIAL.index("[/THINK]"): 3}
        fields = {"reasoning_effort": "high"}
        answers = chat_walk(
            connect(running), closing, response_format=as_format(record(ok=BOOLEAN)), **fields
        )
        calls = chat_walk(connect(running), closing, tools=TOOLS, tool_choice="required", **fields)
        sampling = {"regex": "[0-9]{2}", "max_new_tokens": 2000, "n": 8, "sampling_seed": 1}
        body = {"text": "[THINK]", "sampling_params": sampling | {"logit_bias": closing}}
        at_once = running.json("/generate", body)
        afterwards = running.json("/generate", body | {"require_reasoning": True})
    assert all(re.fullmatch("[0-9]{2}", answer["text"]) for answer in at_once)
    assert all(re.fullmatch(r"(?s).*\[/THINK]\n*[0-9]{2}", answer["text"]) for answer in afterwards)
    for choice in answers:
        validate(json.loads(choice.message.content), record(ok=BOOLEAN))
    assert all(called(choice) for choice in calls)
    assert all(any(choice.message.reasoning_content for choice in choices) for choices in (answers, calls))


def test_a_format_leaves_room_for_calls(walker, connect):
    messages = [*QUESTION, {"role": "assistant", "content": "So"}]
    fields = {"messages": messages, "extra_body": {"continue_final_message": True}, "tools": TOOLS[1:]}
    choices = chat_walk(connect(walker), response_format=as_format({"const": 1}), **fields)
    assert {(choice.message.content, choice.finish_reason) for choice in choices} == {
        ("1", "stop"),
        (None, "tool_calls"),
    }
