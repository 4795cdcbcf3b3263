"""SGLang's own routes, held to /v1/completions, which is compared with transformers elsewhere."""

import json
import math
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

TEXT = "The capital of France is"
GREEDY = {"temperature": 0, "max_new_tokens": 4}


def completion(server, **fields):
    body = {"prompt": TEXT, "temperature": 0, "max_tokens": 4, "return_token_ids": True} | fields
    return server.json("/v1/completions", body)["choices"][0]


def stream(server, body):
    *events, done, rest = server.request("/generate", body | {"stream": True}).text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_text_and_ids_give_the_completion(server, tokenizer):
    expected = completion(server)
    ids = tokenizer.encode(TEXT)
    for prompt in ({"text": TEXT}, {"input_ids": ids}):
        unset = {"lora_path": None, "return_routed_experts": False, "logprob_start_len": -1}
        asked = {"sampling_params": GREEDY, "rid": "mine", "return_prompt_token_ids": True}
        answer = server.json("/generate", prompt | unset | asked)
        assert answer["prompt_token_ids"] == ids
        assert (answer["text"], answer["output_ids"]) == (expected["text"], expected["token_ids"])
        meta = answer["meta_info"]
        assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", len(ids), 4)
        assert meta["finish_reason"] == {"type": "length", "length": 4}
        assert meta["e2e_latency"] > 0
        assert meta["num_retractions"] == 0


def test_put_and_a_stop_string(server):
    body = {"text": TEXT, "sampling_params": {"temperature": 0, "stop": "Paris", "max_new_tokens": None}}
    answer = json.loads(server.request("/generate", body, method="PUT").text)
    assert (answer["text"], answer["meta_info"]["finish_reason"]) == (
        " ",
        {"type": "stop", "matched": "Paris"},
    )


@pytest.mark.parametrize(("keep", "text"), [(False, " "), (True, " Paris")])
def test_stop_regex(server, keep, text):
    stops = {"stop_regex": ["[0-9]", r"P\w+s"], "no_stop_trim": keep}
    answer = server.json("/generate", {"text": TEXT, "sampling_params": GREEDY | stops})
    assert answer["text"] == text
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": r"P\w+s"}
    choice = completion(server, **stops)
    assert (choice["text"], choice["finish_reason"], choice["matched_stop"]) == (text, "stop", r"P\w+s")


def test_a_batch_with_values_for_each_prompt(server):
    body = {
        "text": [TEXT, "One, two,"],
        "sampling_params": [GREEDY | {"n": 2}, GREEDY | {"max_new_tokens": 1}],
        "return_logprob": [False, True],
        "rid": "job",
    }
    answers = server.json("/generate", body)
    second = completion(server, prompt="One, two,", max_tokens=1)["text"]
    assert [answer["text"] for answer in answers] == [completion(server)["text"]] * 2 + [second]
    assert [answer["meta_info"]["id"] for answer in answers] == ["job_0", "job_0", "job_1"]
    assert ["output_token_logprobs" in answer["meta_info"] for answer in answers] == [False, False, True]
    last_events = {event["index"]: event["text"] for event in stream(server, body)}
    assert last_events == {index: answer["text"] for index, answer in enumerate(answers)}
    assert len(server.json("/generate", {"input_ids": [[5]], "sampling_params": {"max_new_tokens": 0}})) == 1


def test_a_stream_is_cumulative(server):
    body = {"text": 'He said "é\n', "sampling_params": GREEDY, "return_logprob": True, "logprob_start_len": 0}
    whole = server.json("/generate", body)
    events = stream(server, body)
    assert [event["meta_info"]["finish_reason"] is None for event in events] == [True, True, True, False]
    for count, event in enumerate(events, 1):
        assert whole["text"].startswith(event["text"])
        assert event["output_ids"] == whole["output_ids"][:count]
        meta = event["meta_info"]
        assert meta["completion_tokens"] == meta["output_token_logprobs_length"] == count
        assert meta["output_token_logprobs"] == whole["meta_info"]["output_token_logprobs"][:count]
        assert meta["input_token_logprobs"] == whole["meta_info"]["input_token_logprobs"]
    assert events[-1]["text"] == whole["text"]


@pytest.mark.parametrize("start", [-1, 0, 3, 4, 5])
def test_logprobs(server, tokenizer, start):
    ids = tokenizer.encode(TEXT)
    expected = completion(server, echo=True, logprobs=2, max_tokens=1)["logprobs"]
    asked = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    body = {"text": TEXT, "sampling_params": GREEDY | {"max_new_tokens": 1}, "logprob_start_len": start}
    meta = server.json("/generate", body | asked)["meta_info"]
    positions = range(len(ids) if start < 0 else start, len(ids))
    assert meta["input_token_logprobs"] == [
        [
            None if at == start else pytest.approx(expected["token_logprobs"][at]),
            ids[at],
            expected["tokens"][at],
        ]
        for at in positions
    ]
    assert meta["output_token_logprobs"][0][::2] == [pytest.approx(expected["token_logprobs"][-1]), " Paris"]
    tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    assert [top and {text: value for value, _, text in top} for top in tops] == [
        None if at == start else pytest.approx(expected["top_logprobs"][at]) for at in positions
    ] + [pytest.approx(expected["top_logprobs"][-1])]


def test_score(server, tokenizer):
    items = [" France is", " Italy is"]
    body = {
        "text": ["The capital of" + item for item in items],
        "return_logprob": True,
        "top_logprobs_num": 32,
    }
    answers = server.json("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
    tops = [{id_: value for value, id_, _ in each["meta_info"]["output_top_logprobs"][0]} for each in answers]
    labels = sorted(tops[0].keys() & tops[1].keys())[:2]
    expected = [[math.exp(top[label]) for label in labels] for top in tops]

    def scores(**fields):
        body = {"query": "The capital of", "items": items, "label_token_ids": labels} | fields
        return server.json("/v1/score", body)["scores"]

    assert scores() == [pytest.approx(row) for row in expected]
    assert scores(apply_softmax=True) == [
        pytest.approx([each / sum(row) for each in row]) for row in expected
    ]
    swapped = {"query": tokenizer.encode(items[0]), "items": [tokenizer.encode("The capital of")]}
    assert scores(item_first=True, **swapped) == [pytest.approx(expected[0])]


def test_tokenize_and_detokenize(server, tokenizer):
    texts = ["größe <|im_end|> 🦗", ""]
    ids = [tokenizer.encode(text) for text in texts]
    messages = [{"role": "user", "content": "Hi"}]
    for prefix in ("", "/v1"):
        one = server.json(prefix + "/tokenize", {"prompt": texts[0]})
        assert one == {"tokens": ids[0], "count": len(ids[0]), "max_model_len": 8192}
        several = server.json(prefix + "/tokenize", {"prompt": texts})
        assert (several["tokens"], several["count"]) == (ids, [len(ids[0]), 0])
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert server.json(prefix + "/tokenize", {"messages": messages})["tokens"] == chat
        kept = server.json(prefix + "/detokenize", {"tokens": ids, "skip_special_tokens": False})
        assert kept == {"text": texts}
        assert server.json(prefix + "/detokenize", {"tokens": ids[0]}) == {"text": "größe  🦗"}
        assert server.json(prefix + "/detokenize", {"tokens": []}) == {"text": ""}


def test_information(server, smol):
    for prefix in ("/", "/get_"):
        model = server.json(prefix + "model_info")
        assert (model["model_path"], model["tokenizer_path"]) == (str(smol), str(smol))
        assert (model["architectures"], model["is_generation"]) == (["LlamaForCausalLM"], True)
        assert model["model_type"] == "llama"
        info = server.json(prefix + "server_info")
        assert (info["schedule_policy"], info["enable_deterministic_inference"]) == ("lpm", False)
        assert (info["served_model_name"], info["port"], info["dp_size"]) == ("tests/smol", server.port, 1)
        assert info["max_total_num_tokens"] == server.metric("max_total_num_tokens")
        assert (info["max_total_tokens"], info["disable_radix_cache"]) == (128 * 1024, False)
        assert info["startup_time"]["scheduler_e2e"] > 0


def test_loads_as_json_and_as_prometheus_text(server):
    (load,) = server.json("/v1/loads")["loads"]
    families = text_string_to_metric_families(server.request("/v1/loads?format=prometheus").text)
    gauges = {sample.name: sample.value for family in families for sample in family.samples}
    assert set(gauges) == {f"sglang_{name}" for name in load if name != "dp_rank"}
    assert gauges["sglang_max_total_num_tokens"] == load["max_total_num_tokens"] == 128 * 1024


def test_flush_cache(server):
    body = {"text": f"{uuid.uuid4()} " * 2, "sampling_params": {"max_new_tokens": 0}}

    def cached():
        return server.json("/generate", body)["meta_info"]["cached_tokens"]

    assert cached() == 0
    assert cached() > 0
    assert server.request("/flush_cache?timeout=60", method="POST").status == 200
    assert cached() == 0


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/generate", {}, "input_ids"),
        ("/generate", {"text": "a", "input_ids": [1]}, "input_ids"),
        ("/generate", {"text": []}, "text"),
        ("/generate", {"text": ["a", None]}, "text[1]"),
        ("/generate", {"text": ["a"] * 4097}, "4096"),
        ("/generate", {"input_ids": [[1], [-1]]}, "input_ids[1]"),
        ("/generate", {"text": ["a", "b"], "sampling_params": [{}]}, "sampling_params"),
        ("/generate", {"text": "a", "sampling_params": 5}, "sampling_params"),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 9000}}, "max_new_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"max_tokens": 5}}, "max_new_tokens"),
        ("/generate", {"text": "a", "sampling_params": {"n": 1000000}}, "n must"),
        ("/generate", {"text": "a", "sampling_params": {"regex": "(a"}}, "sampling_params.regex"),
        ("/generate", {"text": "a", "regex": "a+"}, "regex"),
        ("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [-1]}, "token_ids_logprob"),
        ("/generate", {"text": "a", "return_logprob": True, "top_logprobs_num": 99}, "top_logprobs_num"),
        ("/generate", {"text": "a", "return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ("/v1/score", {"query": "a", "items": ["b"]}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [999999]}, "label_token_ids"),
        ("/v1/score", {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items[0]"),
        ("/v1/score", {"items": ["b"], "label_token_ids": [1]}, "query"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": [5]}, "prompt[0]"),
        ("/tokenize", b"{", "body"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/detokenize", {"tokens": [[1], [999999]]}, "tokens[1]"),
        ("/abort_request", {"rid": ""}, "rid"),
        ("/pause_generation", {"mode": "sleep"}, "mode"),
        ("/flush_cache?timeout=nan", None, "timeout"),
        ("/v1/loads?dp_rank=1", None, "dp_rank"),
    ],
)
def test_bad_requests(server, path, body, named):
    response = server.request(path, body)
    assert response.status == 400
    assert named in json.loads(response.text)["error"]["message"]
