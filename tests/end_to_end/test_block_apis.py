"""Anthropic Messages and OpenAI Responses through their makers' clients."""

import json

import anthropic
import openai
import pytest
from running_server import PATIENCE
from scripted_model import serving_script

QUESTION = [{"role": "user", "content": "Name three colours."}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "weather", "description": "Looks up the weather", "input_schema": SCHEMA}
FUNCTION = {
    "type": "function",
    "name": "weather",
    "description": "Looks up the weather",
    "parameters": SCHEMA,
}
GREEDY = {"temperature": 0}

# Each string is a token.
CALLING = ["<think>", "Look ", "it up.", "</think>", "One ", "moment.", "<tool_call>"]
CALLING += ['{"name": "weather", "arguments": {"city"', ': "Oslo"}}', "</tool_call><tool_call>"]
CALLING += ['{"name": "weather", "arguments": {"city": "Åre"}}', "</tool_call>"]
ANSWERING = ["It is ", "cold."]
TEMPLATE = (
    "{% if reveal %}{{ raise_exception({'messages': messages, 'tools': tools,"
    " 'thinking': enable_thinking | default(none)} | tojson) }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}"
)


@pytest.fixture(scope="module")
def scripted(build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = {"words": CALLING + ANSWERING, "max_position_embeddings": 512}
    with serving_script(build_dir, folder, TEMPLATE, "qwen3", "hermes", "sesame", **model) as running:
        yield running


def scripting(server):
    """Options for a client, by which the model calls whenever it is sent tools, and otherwise answers."""

    def before(request):
        body = json.loads(request.content or "{}")
        calls = body.get("tools") and body.get("tool_choice") != {"type": "none"}
        server.say("".join(CALLING if calls else ANSWERING))

    return {"event_hooks": {"request": [before]}}


def messages_of(server, key="sesame", **options):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=anthropic.DefaultHttpxClient(trust_env=False, **options),
    ).messages


@pytest.fixture
def messages(scripted):
    return messages_of(scripted, **scripting(scripted))


@pytest.fixture
def responses(connect, scripted):
    return connect(scripted, "sesame", **scripting(scripted)).responses


def revealed(create, **request):
    """What the chat template is given."""
    with pytest.raises((anthropic.BadRequestError, openai.BadRequestError)) as caught:
        create(model="any", extra_body={"chat_template_kwargs": {"reveal": True}}, **request)
    message = caught.value.response.json()["error"]["message"]
    return json.JSONDecoder().raw_decode(message[message.index('{"messages"') :])[0]


def chat_call(call_id, city):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": {"city": city}}}


def chat_result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text, "name": "weather"}


def conforms(value):
    """The clients build their objects without checking them."""
    type(value).model_validate(value.to_dict())
    return value


def test_a_real_model_says_what_it_says_in_chat(server, client):
    chat = client.chat.completions.create(
        model="any", messages=[{"role": "system", "content": "Be brief."}, *QUESTION], max_tokens=6, **GREEDY
    )
    text, prompt_tokens = chat.choices[0].message.content, chat.usage.prompt_tokens
    request = {"model": "any", "system": "Be brief.", "messages": QUESTION}
    messages = messages_of(server)
    message = conforms(messages.create(**request, max_tokens=6, extra_body=GREEDY))
    assert [block.text for block in message.content] == [text]
    assert message.usage.cache_read_input_tokens > 0
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == prompt_tokens
    assert message.usage.output_tokens == chat.usage.completion_tokens
    assert messages.count_tokens(**request).input_tokens == prompt_tokens

    response = client.responses.create(
        model="any", instructions="Be brief.", input=QUESTION[0]["content"], max_output_tokens=6, **GREEDY
    )
    assert (conforms(response).output_text, response.usage.input_tokens) == (text, prompt_tokens)


def test_a_last_assistant_message_is_continued(server, tokenizer):
    begun = [*QUESTION, {"role": "assistant", "content": "Red, green and"}]
    prompt = tokenizer.apply_chat_template(begun, continue_final_message=True, return_dict=False)
    assert messages_of(server).count_tokens(model="any", messages=begun).input_tokens == len(prompt)


def test_messages_think_and_call_alike_whole_and_streamed(messages):
    request = {"model": "any", "messages": QUESTION, "tools": [TOOL], "max_tokens": 50}
    with messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (conforms(messages.create(**request)), streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Look it up.", "One moment.")
        assert thinking.signature
        assert [(call.name, call.input) for call in calls] == [
            ("weather", {"city": c}) for c in ("Oslo", "Åre")
        ]
        assert calls[0].id != calls[1].id
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(CALLING) + 1)

    events = [conforms(event) for event in messages.create(**request, stream=True)]
    outline = [(e.type, getattr(e, "index", None)) for e in events if e.type != "content_block_delta"]
    blocks = [(f"content_block_{stage}", index) for index in range(4) for stage in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize(
    ("extra", "ending"),
    [
        ({}, ("It is cold.", "end_turn", None)),
        ({"max_tokens": 1}, ("It is ", "max_tokens", None)),
        ({"stop_sequences": ["s co"]}, ("It i", "stop_sequence", "s co")),
        ({"tools": [TOOL], "tool_choice": {"type": "none"}}, ("It is cold.", "end_turn", None)),
    ],
)
def test_why_a_message_stops(messages, extra, ending):
    request = {"model": "any", "messages": QUESTION, "max_tokens": 50} | extra
    with messages.stream(**request) as stream:
        for message in (messages.create(**request), stream.get_final_message()):
            assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_call_cut_short_is_not_passed_off_as_whole(messages, responses):
    message = messages.create(model="any", messages=QUESTION, tools=[TOOL], max_tokens=8)
    assert (message.stop_reason, list(message.content[-1].input)) == ("max_tokens", ["invalid_json"])
    request = {"model": "any", "input": "Weather?", "tools": [FUNCTION], "max_output_tokens": 8}
    last = list(responses.create(**request, stream=True))[-1]
    assert last.type == "response.incomplete"
    for response in (responses.create(**request), last.response):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_message_history_reaches_the_template(messages):
    first = messages.create(model="any", messages=QUESTION, tools=[TOOL], max_tokens=50)
    oslo, are = (block.id for block in first.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": oslo, "content": [{"type": "text", "text": "-3"}]},
        {"type": "tool_result", "tool_use_id": are, "content": "no station", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    system = ["x-anthropic-billing-header: cch=1f3a;", "Be brief.", "Be kind."]
    seen = revealed(
        messages.create,
        system=[{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system],
        messages=[
            *QUESTION,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": results},
        ],
        tools=[TOOL],
        thinking={"type": "disabled"},
        max_tokens=1,
    )
    turn = {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up."}
    assert seen["messages"] == [
        {"role": "system", "content": "Be brief.\nBe kind."},
        *QUESTION,
        turn | {"tool_calls": [chat_call(oslo, "Oslo"), chat_call(are, "Åre")]},
        chat_result(oslo, "-3"),
        chat_result(are, "Error: no station"),
        {"role": "user", "content": "Well?"},
    ]
    function = {"name": "weather", "description": TOOL["description"], "parameters": SCHEMA}
    assert (seen["tools"], seen["thinking"]) == ([{"type": "function", "function": function}], False)


def test_a_prompt_beyond_the_context_is_counted_but_not_answered(messages):
    request = {"model": "any", "messages": [{"role": "user", "content": "word " * 600}]}
    assert messages.count_tokens(**request).input_tokens > 600
    with pytest.raises(anthropic.BadRequestError, match="512"):
        messages.create(**request, max_tokens=1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [None]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": []}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 'content[0].type "image"'),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "role assistant"),
        ({"system": 7}, "system"),
        ({"stop_sequences": [str(n) for n in range(300)]}, "stop_sequences"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format"),
        ({"output_config": {"effort": "some"}}, "output_config.effort"),
        ({"top_p": 7}, "top_p"),
        ({"n": 2}, "n must be 1"),
    ],
)
def test_refused_messages(scripted, change, named):
    body = {"messages": QUESTION, "max_tokens": 5, "stream": True} | change
    response = scripted.request("/v1/messages", body, {"x-api-key": "sesame"})
    answer = json.loads(response.text)
    assert (response.status, answer["type"], answer["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert named in answer["error"]["message"]


def test_a_wrong_key(scripted, connect):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        messages_of(scripted, "sesam").count_tokens(model="any", messages=QUESTION)
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError):
        connect(scripted, "sesam").responses.retrieve("resp_1")


def test_responses_reason_and_call_alike_whole_and_streamed(responses):
    request = {"model": "any", "input": "Weather?", "tools": [FUNCTION]}
    with responses.stream(**request) as stream:
        streamed = stream.get_final_response()
    for response in (conforms(responses.create(**request)), streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Look it up.", "One moment.")
        assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Åre"}]
        assert (response.status, response.usage.output_tokens) == ("completed", len(CALLING) + 1)
        assert response.usage.output_tokens_details.reasoning_tokens == CALLING.index("</think>") + 1

    events = [conforms(event) for event in responses.create(**request, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "output_item.added content_part.added {}.done content_part.done output_item.done"
    call = "output_item.added function_call_arguments.done output_item.done"
    items = f"{text.format('reasoning_text')} {text.format('output_text')} {call} {call}"
    outline = [event.type.removeprefix("response.") for event in events if not event.type.endswith("delta")]
    assert outline == f"created in_progress {items} completed".split()
    for index, item in enumerate(events[-1].response.output):
        deltas = [e.delta for e in events if e.type.endswith("delta") and e.item_id == item.id]
        assert "".join(deltas) == (item.arguments if index > 1 else item.content[0].text)


def test_a_stored_conversation_equals_one_sent_whole(responses):
    opening = [{"role": "developer", "content": "Be kind."}, *QUESTION]
    first = responses.create(model="any", input=opening, tools=[FUNCTION], instructions="For one turn.")
    oslo, are = (item.call_id for item in first.output[2:])
    results = [{"type": "function_call_output", "call_id": call, "output": "-3"} for call in (oslo, are)]
    *_, last = responses.create(model="any", input=results, previous_response_id=first.id, stream=True)
    second = last.response

    turn = {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up."}
    expected = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        *QUESTION,
        turn | {"tool_calls": [chat_call(oslo, "Oslo"), chat_call(are, "Åre")]},
        chat_result(oslo, "-3"),
        chat_result(are, "-3"),
        {"role": "assistant", "content": "It is cold."},
        *QUESTION,
    ]
    for request in (
        {"input": QUESTION, "previous_response_id": second.id},
        {"input": [*opening, *first.output, *results, *second.output, *QUESTION]},
    ):
        assert revealed(responses.create, instructions="Be brief.", **request)["messages"] == expected


def test_responses_are_kept_until_deleted_unless_store_is_false(responses):
    kept = responses.create(model="any", input="Hello", metadata={"ticket": "7"})
    assert responses.retrieve(kept.id) == kept
    assert kept.metadata == {"ticket": "7"}
    with pytest.raises(openai.BadRequestError, match="background"):
        responses.cancel(kept.id)
    with pytest.raises(openai.BadRequestError, match="stream"):
        responses.retrieve(kept.id, stream=True)
    responses.delete(kept.id)
    for gone in (kept, responses.create(model="any", input="Hello", store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            responses.create(model="any", input="And?", previous_response_id=gone.id)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "word " * 600}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"metadata": {"note": "x" * 70_000}}, "metadata"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "text.format"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_output_tokens": 600}, "max_output_tokens"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
    ],
)
def test_refused_responses(responses, change, param):
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(model="any", input="Hello", extra_body=change)
    assert caught.value.param == param
    assert param in caught.value.body["message"]


def test_one_call_at_a_time(messages, responses):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = messages.create(model="any", messages=QUESTION, tools=[TOOL], tool_choice=choice, max_tokens=50)
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use"]
    response = responses.create(model="any", input="Weather?", tools=[FUNCTION], parallel_tool_calls=False)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]


def test_an_aborted_stream_does_not_pass_for_a_whole_one(server, client):
    endless = {"model": "any", "stream": True, "extra_body": {"ignore_eos": True}}
    stream = messages_of(server).create(messages=QUESTION, max_tokens=4000, **endless)
    assert server.request("/abort_request", {"rid": next(stream).message.id}).status == 200
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        list(stream)

    stream = client.responses.create(input=QUESTION, **endless)
    assert server.request("/abort_request", {"rid": next(stream).response.id}).status == 200
    last = conforms(list(stream)[-1])
    assert (last.type, last.response.error.message) == ("response.failed", "the request was aborted")
