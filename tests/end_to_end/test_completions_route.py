import pytest

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

# The model carries on a pattern that it has seen a few times, which is how these tests choose its reply.
COLOURS = "red green blue black\n" * 6
SPLIT_CHARACTERS = "🦩 鱻 𝄞\n"


@pytest.fixture
def complete(client):
    def create(prompt, extra=None, **fields):
        fields = {"temperature": 0, "max_tokens": 4} | fields
        return client.completions.create(model="tests/smol", prompt=prompt, extra_body=extra, **fields)

    return create


def test_the_default_is_sixteen_tokens(server):
    answer = server.json("/v1/completions", {"prompt": "Once", "ignore_eos": True})
    assert (answer["object"], answer["usage"]["completion_tokens"]) == ("text_completion", 16)


def test_every_form_of_prompt(complete, tokenizer):
    prompts = ["The capital of France is", "1, 2, 3,"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    expected = [complete(prompt).choices[0].text for prompt in prompts]
    assert complete(ids[0]).choices[0].text == expected[0]
    for batch in (prompts, ids):
        answer = complete(batch, n=2)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in answer.choices] == [expected[0]] * 2 + [expected[1]] * 2
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids[0] + ids[1]), 16)


@pytest.mark.parametrize(
    ("fields", "text", "finish_reason", "matched"),
    [
        ({"stop": "een blu"}, "red gr", "stop", "een blu"),
        ({"stop": ["black!"]}, "red green blue black", "length", None),
        ({"stop": ["een blu"], "no_stop_trim": True}, "red green blu", "stop", "een blu"),
        ({"stop": ["een blu"], "include_stop_str_in_output": True}, "red green blu", "stop", "een blu"),
    ],
)
def test_stop_strings(complete, fields, text, finish_reason, matched):
    (whole,) = complete(COLOURS, fields).choices
    pieces = [chunk.choices[0] for chunk in complete(COLOURS, fields, stream=True)]
    assert whole.text == "".join(piece.text for piece in pieces) == text
    for ending in (whole, pieces[-1]):
        assert (ending.finish_reason, ending.matched_stop) == (finish_reason, matched)


def test_stop_token_ids(complete, tokenizer):
    (blue,) = tokenizer.encode(" blue")
    (choice,) = complete(COLOURS, {"stop_token_ids": [blue]}).choices
    assert (choice.text, choice.finish_reason, choice.matched_stop) == ("red green", "stop", blue)


def test_deltas_hold_whole_characters(complete, tokenizer):
    count = len(tokenizer.encode(SPLIT_CHARACTERS))
    assert count > len(SPLIT_CHARACTERS)
    chunks = list(complete(SPLIT_CHARACTERS * 5, max_tokens=count, stream=True, logprobs=0))
    assert "".join(chunk.choices[0].text for chunk in chunks) == SPLIT_CHARACTERS
    assert chunks[0].choices[0].logprobs.tokens[0].startswith("bytes:\\xf0")


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_tightest_filters_are_greedy(complete, fields):
    assert complete("Once", fields, temperature=5).choices[0].text == complete("Once").choices[0].text


def test_logit_bias(complete, tokenizer):
    (token,) = tokenizer.encode(" cricket")
    assert complete("Once", logit_bias={str(token): 100}).choices[0].text == " cricket" * 4


@pytest.mark.parametrize(("frequency", "presence"), [(2, 0), (0, 2)])
def test_penalties_are_taken_from_the_scores_of_repeated_tokens(complete, frequency, presence):
    fields = {"frequency_penalty": frequency, "presence_penalty": presence, "ignore_eos": True}
    scores = complete("Ha ha ha ha", fields, max_tokens=16, logprobs=20).choices[0].logprobs
    overruled = 0
    for index, top in enumerate(scores.top_logprobs):
        before = scores.tokens[:index]
        penalized = {
            token: logprob - frequency * before.count(token) - presence * (token in before)
            for token, logprob in top.items()
        }
        assert scores.tokens[index] == max(penalized, key=penalized.get)
        overruled += scores.tokens[index] != max(top, key=top.get)
    assert overruled > 0


def test_a_repetition_penalty_below_one_rewards_the_prompt(complete):
    assert complete("The", {"repetition_penalty": 0.5}).choices[0].text == "The" * 4


def test_echo_scores_the_prompt(complete):
    prompt = "Größe: the capital of France is"
    (choice,) = complete(prompt, echo=True, logprobs=2).choices
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == prompt + complete(prompt).choices[0].text
    assert scores.text_offset == [len("".join(scores.tokens[:index])) for index in range(len(scores.tokens))]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert all(len(top) == 2 for top in scores.top_logprobs[1:])

    # What was generated scores the same as a prompt, as evaluation harnesses rely on.
    (rescored,) = complete(choice.text, echo=True, logprobs=2, max_tokens=0).choices
    assert (rescored.text, rescored.logprobs) == (choice.text, scores)

    pieces = [chunk.choices[0] for chunk in complete(prompt, echo=True, logprobs=2, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    for column in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        joined = [value for piece in pieces for value in getattr(piece.logprobs, column)]
        assert joined == getattr(scores, column)


def test_echo_of_token_ids(complete, tokenizer):
    answer = complete(
        [tokenizer.encode("One"), tokenizer.encode("Two more")], echo=True, max_tokens=0, logprobs=0
    )
    assert [choice.text for choice in answer.choices] == ["One", "Two more"]
    assert [len(choice.logprobs.tokens) for choice in answer.choices] == [1, 2]


def test_a_reply_does_not_depend_on_its_batch_mates(complete):
    prompts = [f"{number} is a number that" for number in range(16)]
    alone = complete(prompts[7], {"cache_salt": "alone"}, logprobs=2).choices[0]
    among = complete(prompts, {"cache_salt": "among"}, logprobs=2).choices[7]
    assert (among.text, among.logprobs) == (alone.text, alone.logprobs)
