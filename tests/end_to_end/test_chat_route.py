import json
import math

import pytest

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = [{"role": "user", "content": "Tell me a story."}]


@pytest.fixture
def chat(client):
    def create(messages=FRANCE, extra=None, **fields):
        fields = {"temperature": 0, "max_tokens": 16} | fields
        return client.chat.completions.create(
            model="tests/smol", messages=messages, extra_body=extra, **fields
        )

    return create


def test_a_streamed_conversation_remembers_its_turns(chat):
    messages = []
    for question, answer in [("What is the capital of France?", "Paris"), ("And of Italy?", "Rome")]:
        messages.append({"role": "user", "content": question})
        reply = "".join(chunk.choices[0].delta.content or "" for chunk in chat(messages, stream=True))
        assert answer in reply
        messages.append({"role": "assistant", "content": reply})


def test_a_whole_answer(chat, tokenizer):
    answer = chat(extra={"return_token_ids": True})
    (choice,) = answer.choices
    prompt = tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True)["input_ids"]
    assert (answer.object, answer.model, choice.message.role) == (
        "chat.completion",
        "tests/smol",
        "assistant",
    )
    assert choice.prompt_token_ids == prompt
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (choice.finish_reason, choice.matched_stop) == ("stop", tokenizer.eos_token_id)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(choice.token_ids))
    assert usage.total_tokens == len(prompt) + len(choice.token_ids)


def test_chunks_come_in_order_and_join_to_the_whole_answer(server):
    body = {"messages": STORY, "max_tokens": 8, "n": 2, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = server.json("/v1/chat/completions", body)
    response = server.request(
        "/v1/chat/completions", body | {"stream": True, "stream_options": {"include_usage": True}}
    )
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(last["id"], "chat.completion.chunk")}
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    assert whole["usage"]["completion_tokens"] == 16
    for expected in whole["choices"]:
        choices = [chunk["choices"][0] for chunk in chunks]
        opening, *middle, closing = [choice for choice in choices if choice["index"] == expected["index"]]
        assert opening["delta"] == {"role": "assistant", "content": ""}
        assert all(choice["finish_reason"] is None for choice in [opening, *middle])
        assert "".join(choice["delta"]["content"] for choice in middle) == expected["message"]["content"]
        logprobs = [entry for choice in middle for entry in choice["logprobs"]["content"]]
        assert logprobs == expected["logprobs"]["content"]
        assert (closing["delta"], closing["finish_reason"]) == ({}, "length")


def test_continuous_usage(chat):
    chunks = list(chat(STORY, max_tokens=4, stream=True, stream_options={"continuous_usage_stats": True}))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-1] == 4


def test_a_seed_repeats_and_choices_differ(chat):
    def texts(seed):
        answer = chat(STORY, temperature=1.5, max_tokens=8, n=3, seed=seed)
        assert [choice.index for choice in answer.choices] == [0, 1, 2]
        return [choice.message.content for choice in answer.choices]

    first = texts(2**63 - 1)
    assert len(set(first)) == 3
    assert texts(2**63 - 1) == first
    assert texts(2**63 - 2) != first
    assert texts(-1) != texts(-1)


def test_logprobs(chat):
    (choice,) = chat(STORY, max_tokens=5, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert len(values) == 3
        assert values == sorted(values, reverse=True)
        assert sum(map(math.exp, values)) <= 1.0001
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, values[0])


def test_cached_tokens_and_salts(chat):
    messages = [{"role": "system", "content": "You count crickets. " * 20}, *FRANCE]

    def ask(**extra):
        answer = chat(messages, max_tokens=3, logprobs=True, extra=extra)
        return answer.usage.prompt_tokens_details.cached_tokens, answer.choices[0].logprobs

    cold, warm = ask(cache_salt="one"), ask(cache_salt="one")
    assert cold[0] == 0
    assert warm[0] >= 80
    assert warm[1] == cold[1]
    assert ask(cache_salt="one", extra_key="two")[0] == 0


def test_max_completion_tokens_wins(chat):
    assert chat(STORY, max_tokens=9, max_completion_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize("extra", [{"min_tokens": 12}, {"ignore_eos": True}])
def test_going_past_the_natural_end(chat, extra):
    assert chat().usage.completion_tokens < 12
    assert chat(max_tokens=12, extra=extra).usage.completion_tokens == 12


def test_special_tokens_can_be_kept(chat):
    answer = chat(max_tokens=12, extra={"ignore_eos": True, "skip_special_tokens": False})
    assert "<|im_end|>" in answer.choices[0].message.content


@pytest.mark.parametrize("options", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_how_the_prompt_ends(chat, tokenizer, options):
    messages = [*FRANCE, {"role": "assistant", "content": "It is"}]
    (choice,) = chat(messages, max_tokens=1, extra=options | {"return_token_ids": True}).choices
    assert choice.prompt_token_ids == tokenizer.apply_chat_template(messages, **options)["input_ids"]


def test_fields_that_change_nothing_are_accepted(chat):
    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    harmless = {"unheard_of": [1], "regex": "", "lora_path": None, "top_k": None, "n": 1.0, "stop": [""]}
    harmless |= {"response_format": {"type": "text"}, "tool_choice": "auto", "tools": [], "rid": "mine"}
    answer = chat(parts, extra=harmless)
    assert answer.choices[0].message.content == chat().choices[0].message.content
    assert answer.id == "mine"
