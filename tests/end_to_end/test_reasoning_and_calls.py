"""Reasoning and function calls through the `openai` client, from a model whose replies are scripted."""

import contextlib
import json
import re
import subprocess

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from running_server import OFFLINE, PATIENCE, serving
from scripted_model import STYLES, chat_template, serving_script, write_model

PROPERTIES = {"sku": {"type": "string"}, "note": {"type": "string"}, "qty": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": {"properties": PROPERTIES}}}]
QUESTION = [{"role": "user", "content": "Hi"}]
ARGUMENTS = {"sku": "00420", "note": "false", "qty": 7}


def written_call(style, arguments=ARGUMENTS):
    from transformers.utils.chat_template_utils import render_jinja_template

    call = {"name": "order", "arguments": arguments}
    return render_jinja_template([[]], chat_template=STYLES[style], f=call)[0][0]


class ScriptedModel:
    def __init__(self, server, client):
        self.server, self.tokenizer, self.client = server, server.tokenizer, client

    def arguments(self, reply, messages=QUESTION, tools=TOOLS, **fields):
        self.server.say(reply)
        return {"model": "scripted", "messages": messages, "tools": tools, **fields}

    def whole(self, reply, **fields):
        return self.client.chat.completions.create(**self.arguments(reply, **fields))

    def chunks(self, reply, **fields):
        return list(self.client.chat.completions.create(stream=True, **self.arguments(reply, **fields)))

    def read(self, reply, **fields):
        """Reasoning, content, calls and finish reason, which the client must find the same in a stream."""
        state = ChatCompletionStreamState()
        for chunk in self.chunks(reply, **fields):
            state.handle_chunk(chunk)
        readings = [
            (
                getattr(choice.message, "reasoning_content", None),
                choice.message.content or None,
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []],
                choice.finish_reason,
            )
            for choice in self.whole(reply, **fields).choices + state.current_completion_snapshot.choices
        ]
        assert readings == [readings[0]] * 2 * fields.get("n", 1)
        return readings[0]


@pytest.fixture(scope="module")
def start(build_dir, tmp_path_factory, connect):
    @contextlib.contextmanager
    def started(template, reasoning="auto", calls="auto"):
        folder = tmp_path_factory.mktemp("scripted")
        with serving_script(build_dir, folder, template, reasoning, calls) as server:
            yield ScriptedModel(server, connect(server))

    return started


@pytest.fixture(scope="module")
def model(start):
    with start(chat_template("qwen")) as started:
        yield started


@pytest.mark.parametrize("style", STYLES)
def test_the_format_is_recognised_from_the_template(start, style):
    with start(chat_template(style)) as model:
        reasoning, content, calls, finish = model.read("<think>Hm.</think>" + written_call(style) * 2)
    assert (reasoning, content, finish) == ("Hm.", None, "tool_calls")
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [("order", ARGUMENTS)] * 2


def test_a_call_goes_back_into_the_conversation(model):
    message = model.whole(written_call("qwen") * 2).choices[0].message
    assert message.content is None
    ids = {call.id for call in message.tool_calls}
    assert len(ids) == 2
    assert all(re.fullmatch("call_[0-9a-f]{24}", call_id) for call_id in ids)
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": ids.pop(), "content": "done"}]
    choice = model.whole("Ordered.", messages=history, extra_body={"return_token_ids": True}).choices[0]
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "Ordered.",
        None,
        "stop",
    )
    assert written_call("qwen") * 2 in model.tokenizer.decode(choice.prompt_token_ids)


def test_a_call_cut_short_ends_with_length(model):
    reply = written_call("qwen", {"sku": "x" * 300})
    assert model.read(reply, max_tokens=12) == (None, reply[:12], [], "length")
    assert model.read(reply, max_tokens=55) == (None, None, [("order", '{"sku": "xxx')], "length")


def test_no_part_of_a_stop_regex_is_streamed(model):
    assert model.read("red 12 green 345 blue", extra_body={"stop_regex": r"\s\d{3}"}) == (
        None,
        "red 12 green",
        [],
        "stop",
    )


def test_a_prompt_that_opens_the_reasoning(model):
    reply = "two and two</think>4"
    assert model.read(reply, reasoning_effort="high", n=2) == ("two and two", "4", [], "stop")
    assert model.read("4", reasoning_effort="none") == (None, "4", [], "stop")
    ready = {"input_ids": model.tokenizer.encode("Hi<think>\n").ids}
    assert model.read(reply, extra_body=ready)[:2] == ("two and two", "4")
    begun = [*QUESTION, {"role": "assistant", "content": "<think>Well,"}]
    assert model.read(reply, messages=begun, extra_body={"continue_final_message": True})[:2] == (
        "two and two",
        "4",
    )


def test_reasoning_tokens_are_counted(model):
    for reply, count in [("<think>ab</think>cd", len("<think>ab</think>")), ("cd", 0)]:
        streamed = model.chunks(reply, stream_options={"include_usage": True})[-1]
        for usage in model.whole(reply).usage, streamed.usage:
            assert usage.reasoning_tokens == usage.completion_tokens_details.reasoning_tokens == count


@pytest.mark.parametrize(("prompt", "reply"), [("a", "<think>ab</think>cd"), ("a<think>", "ab</think>cd")])
def test_generate_counts_reasoning_tokens_and_leaves_the_text_alone(model, prompt, reply):
    model.server.say(reply)
    answer = model.server.json("/generate", {"text": prompt})
    assert (answer["text"], answer["meta_info"]["reasoning_tokens"]) == (reply, len(reply) - 2)


def test_text_is_parsed_on_request(model):
    for style, named in ("qwen", {}), ("qwen3_coder", {"tool_call_parser": "qwen3_coder"}):
        body = {"text": "Well.\n" + written_call(style) * 2, "tools": TOOLS} | named
        parsed = model.server.json("/parse_function_call", body)
        assert parsed["normal_text"] == "Well."
        assert [call | {"parameters": json.loads(call["parameters"])} for call in parsed["calls"]] == [
            {"tool_index": index, "name": "order", "parameters": ARGUMENTS} for index in range(2)
        ]
    for body in {"text": "<think>a</think>b"}, {"text": "a</think>b", "reasoning_parser": "deepseek-r1"}:
        assert model.server.json("/separate_reasoning", body) == {"reasoning_text": "a", "text": "b"}


@pytest.mark.parametrize("path", ["/parse_function_call", "/separate_reasoning"])
def test_parsing_names_a_bad_field(model, path):
    parser = "tool_call_parser" if path == "/parse_function_call" else "reasoning_parser"
    for body, param in ({}, "text"), ({"text": 7}, "text"), ({"text": "a", parser: "unheard-of"}, parser):
        response = model.server.request(path, body)
        assert (response.status, json.loads(response.text)["param"]) == (400, param)


def test_odd_tools_do_not_stop_parsing(model):
    tools = [
        None,
        7,
        {"function": []},
        {"function": {"name": 1}},
        {"function": {"name": "order", "parameters": 2}},
    ]
    body = {"text": written_call("qwen3_coder"), "tools": tools, "tool_call_parser": "qwen3_coder"}
    assert [call["name"] for call in model.server.json("/parse_function_call", body)["calls"]] == ["order"]


def test_reasoning_can_stay_in_the_content_or_come_at_once(model):
    reply = "<think>abc</think>d"
    assert model.read(reply, extra_body={"separate_reasoning": False})[:2] == (None, reply)
    for stream_reasoning, expected in [(True, ["a", "b", "c"]), (False, ["abc"])]:
        chunks = model.chunks(reply, extra_body={"stream_reasoning": stream_reasoning})
        pieces = [getattr(chunk.choices[0].delta, "reasoning_content", None) for chunk in chunks]
        assert [piece for piece in pieces if piece] == expected
    assert model.read(reply, max_tokens=9, extra_body={"stream_reasoning": False}) == (
        "ab",
        None,
        [],
        "length",
    )


def test_calls_are_read_only_when_the_request_allows_them(model):
    reply = written_call("qwen")
    assert model.read(reply, tool_choice="none") == (None, reply, [], "stop")
    assert model.read(reply, tools=openai.omit) == (None, reply, [], "stop")
    assert len(model.read(reply * 2, tool_choice="auto", parallel_tool_calls=False)[2]) == 1


def test_every_token_keeps_its_logprob_in_a_stream(model):
    reply = "<think>a</think>" + written_call("qwen")
    scored = [chunk.choices[0].logprobs for chunk in model.chunks(reply, logprobs=True)]
    assert "".join(entry.token for each in scored if each for entry in each.content) == reply + "</s>"


def test_only_the_special_tokens_that_are_markers_reach_the_parser(start):
    with start(chat_template("mistral", "[THINK]")) as model:
        reply = "[THINK]a<pad>[/THINK]b<pad>[TOOL_CALLS]order[ARGS]{}"
        assert model.read(reply) == ("a", "b", [("order", "{}")], "tool_calls")
        assert re.fullmatch("[0-9A-Za-z]{9}", model.whole(reply).choices[0].message.tool_calls[0].id)


def test_named_parsers_override_the_template(start):
    with start(chat_template("qwen", ""), "deepseek-r1", "mistral") as model:
        assert model.read("a</think>[TOOL_CALLS]order[ARGS]{}") == (
            "a",
            None,
            [("order", "{}")],
            "tool_calls",
        )


def test_a_template_with_no_reasoning_leaves_the_tags_alone(start):
    with start(chat_template("qwen", "")) as model:
        assert model.read("<think>a</think>b")[:2] == (None, "<think>a</think>b")


def test_the_flags_choose_parsers(binary, tmp_path):
    write_model(tmp_path, chat_template("qwen"))
    flags = [
        "--load-format",
        "dummy",
        "--device",
        "cpu",
        "--max-total-tokens",
        "4096",
        "--enable-auto-tool-choice",
    ]
    with serving(
        binary, tmp_path, *flags, "--tool-call-parser", "glm47", "--reasoning-parser", "none"
    ) as server:
        info = server.json("/model_info")
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("glm47", None)
    command = [binary, "serve", tmp_path, "--reasoning-parser", "unheard-of"]
    refused = subprocess.run(command, capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE)
    assert refused.returncode != 0
    assert re.search("--reasoning-parser.*qwen3", refused.stderr)


def test_allowed_tools_leave_text_free(model):
    tools = [*TOOLS, {"type": "function", "function": {"name": "wait"}}]

    def only(name):
        listed = [{"type": "function", "function": {"name": name}}]
        return {
            "tools": tools,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": listed}},
        }

    assert model.read("No need.", **only("wait")) == (None, "No need.", [], "stop")
    assert [name for name, _ in model.read(written_call("qwen"), **only("order"))[2]] == ["order"]
    with pytest.raises(openai.InternalServerError, match="does not allow"):
        model.whole(written_call("qwen"), **only("wait"))


@pytest.mark.parametrize("style", ["qwen", "qwen3_coder", "llama3", "mistral", "glm45"])
def test_a_strict_tool_allows_text_and_sound_calls_only(start, style):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with start(chat_template(style)) as model:
        assert model.read("<think>Hm.</think>No <b>need.", tools=tools) == ("Hm.", "No <b>need.", [], "stop")
        reply = written_call(style) if style == "llama3" else "Well.\n" + written_call(style)
        ((_, arguments),) = model.read(reply, tools=tools)[2]
        assert json.loads(arguments) == ARGUMENTS
        # A script pays no heed to masks, so the reply fails where a model would have been steered.
        with pytest.raises(openai.InternalServerError, match="does not allow"):
            model.whole(written_call(style, {"qty": "many"}), tools=tools)
