"""Aborting, pausing and priorities, and who may use the routes that manage a server."""

import contextlib
import json
import re

import pytest
from running_server import serving, wait_until

ROUTES = ("/flush_cache", "/abort_request", "/pause_generation", "/continue_generation")
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def small(edited_smol):
    """Arguments for a model that loads and runs quickly."""
    folder = edited_smol(config={"num_hidden_layers": 1})
    return [folder, "--load-format", "dummy", "--device", "cpu", "--threads", "1"]


@pytest.fixture(scope="module")
def narrow(binary, small):
    flags = ["--max-running-requests", "1", "--enable-priority-scheduling", "--incremental-streaming-output"]
    with serving(binary, *small, *flags, "--watchdog-timeout", "0.001") as running:
        yield running


def load(server):
    return server.json("/v1/loads?include=core")["loads"][0]


def begin(server, path="/generate", **body):
    """A connection whose request has reached the engine."""
    before = server.json("/get_load")[0]["num_reqs"]
    connection = server.send(path, {"text": "Once upon a time", "sampling_params": ENDLESS} | body)
    wait_until(lambda: server.json("/get_load")[0]["num_reqs"] > before)
    return connection


def finish(connection):
    with contextlib.closing(connection):
        return json.loads(connection.getresponse().read())


def settle(server):
    wait_until(lambda: server.json("/get_load")[0]["num_reqs"] == 0)


def test_abort_by_prefix_and_all(narrow):
    running, queued = begin(narrow, rid="a-1"), begin(narrow, rid="a-2")
    other = begin(narrow, "/v1/completions", prompt="Hi", max_tokens=8000, ignore_eos=True, rid="b")
    assert narrow.request("/flush_cache").status == 400
    for rid in ("unknown", "a-"):
        response = narrow.request("/abort_request", {"rid": rid})
        assert (response.status, response.text) == (200, "")
    assert [finish(each)["meta_info"]["finish_reason"]["type"] for each in (running, queued)] == ["abort"] * 2
    wait_until(lambda: (load(narrow)["num_running_reqs"], load(narrow)["num_waiting_reqs"]) == (1, 0))
    with contextlib.closing(narrow.send("/flush_cache?timeout=300")) as flush:
        narrow.request("/abort_request", {"abort_all": True})
        assert finish(other)["choices"][0]["finish_reason"] == "abort"
        assert flush.getresponse().status == 200
    settle(narrow)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_pause_changes_no_reply(narrow, mode):
    sampling = {"max_new_tokens": 60, "ignore_eos": True, "sampling_seed": 1}
    expected = narrow.json("/generate", {"text": "Hi", "sampling_params": sampling})["output_ids"]
    connection = narrow.send("/generate", {"text": "Hi", "sampling_params": ENDLESS | {"sampling_seed": 1}})
    wait_until(lambda: load(narrow)["num_running_reqs"] == 1)
    narrow.json("/pause_generation", {"mode": mode})
    assert load(narrow)["num_running_reqs"] == (mode == "in_place")
    assert narrow.metric("num_retracted_reqs") == (mode == "retract")
    assert narrow.request("/flush_cache").status == (400 if mode == "in_place" else 200)
    generated = narrow.metric("generation_tokens_total")
    narrow.json("/continue_generation", {})
    wait_until(lambda: narrow.metric("generation_tokens_total") > generated + 60)
    assert narrow.metric("num_retracted_reqs") == 0
    narrow.request("/abort_request", {"abort_all": True})
    answer = finish(connection)
    assert answer["meta_info"]["num_retractions"] == (mode == "retract")
    assert answer["meta_info"]["finish_reason"]["type"] == "abort"
    assert answer["output_ids"][:60] == expected
    settle(narrow)


def test_a_pause_aborts_by_default(narrow):
    connection = begin(narrow)
    narrow.json("/pause_generation", {})
    answer = finish(connection)
    narrow.json("/continue_generation", {})
    assert answer["meta_info"]["finish_reason"]["type"] == "abort"
    settle(narrow)


def test_priorities_order_the_queue(narrow):
    narrow.json("/pause_generation", {})
    low, high = begin(narrow, rid="low", priority=1), begin(narrow, rid="high", priority=2)
    loads = narrow.json("/v1/loads")
    assert (loads["loads"][0]["num_waiting_reqs"], loads["aggregate"]["total_tokens"]) == (2, 8)
    wait_until(lambda: re.search(r"0 running, 2 queued, .* tokens/s.*, paused", narrow.log()))
    assert narrow.request("/health").status == 200
    generated = narrow.metric("generation_tokens_total")
    narrow.json("/continue_generation", {})
    wait_until(lambda: narrow.metric("generation_tokens_total") > generated)
    narrow.request("/abort_request", {"rid": "low"})
    assert finish(low)["output_ids"] == []
    narrow.request("/abort_request", {"rid": "high"})
    assert finish(high)["output_ids"] != []
    settle(narrow)


@pytest.mark.parametrize(
    "flags", [[], ["--enable-priority-scheduling", "--schedule-low-priority-values-first"]]
)
def test_a_higher_value_does_not_pass(binary, small, flags):
    with serving(binary, *small, "--max-running-requests", "1", *flags) as server:
        server.json("/pause_generation", {})
        first, second = begin(server, priority=1), begin(server, priority=2)
        server.json("/continue_generation", {})
        wait_until(lambda: server.metric("generation_tokens_total") > 0)
        server.json("/pause_generation", {"mode": "in_place"})
        server.request("/abort_request", {"abort_all": True})
        assert [bool(finish(each)["output_ids"]) for each in (first, second)] == [True, False]


def test_incremental_streaming(narrow):
    body = {"text": "Hi", "sampling_params": {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True}}
    whole = narrow.json("/generate", body)
    lines = narrow.request("/generate", body | {"stream": True}).text.split("\n\n")[:-2]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [event["output_ids"] for event in events] == [[token] for token in whole["output_ids"]]
    assert "".join(event["text"] for event in events) == whole["text"]


@pytest.mark.parametrize("path", ROUTES)
def test_web_pages_cannot_manage(narrow, path):
    for method in ("POST", "GET", "OPTIONS"):
        for headers in ({"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}):
            assert narrow.request(path, method=method, headers=headers).status == 403
    assert narrow.request("/model_info", headers={"Origin": "null"}).status == 200


@pytest.mark.parametrize(
    ("flags", "managing", "reading"),
    [
        # The statuses with no key, the ordinary key and the admin key.
        (["--host", "0.0.0.0"], [403, 403, 403], [200, 200, 200]),
        (["--host", "0.0.0.0", "--api-key", "sesame"], [401, 200, 401], [401, 200, 401]),
        (["--admin-api-key", "rhubarb"], [401, 401, 200], [200, 200, 200]),
        (["--api-key", "sesame", "--admin-api-key", "rhubarb"], [401, 401, 200], [401, 200, 200]),
    ],
)
def test_keys(binary, small, flags, managing, reading):
    keys = [{}, {"Authorization": "Bearer sesame"}, {"Authorization": "Bearer rhubarb"}]
    with serving(binary, *small, *flags) as server:
        for path in ROUTES:
            assert [server.request(path, {"rid": "a"}, key).status for key in keys] == managing
            assert server.request(path, {}, keys[2] | {"Origin": "null"}).status == 403
        answers = [server.request("/server_info", headers=key) for key in keys]
        assert [answer.status for answer in answers] == reading
        assert not re.search("sesame|rhubarb", answers[1].text)
