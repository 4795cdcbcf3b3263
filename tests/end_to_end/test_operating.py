import contextlib
import signal

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from running_server import PATIENCE, serving, wait_until
from scripted_model import write_model

ENDLESS = {"prompt": "Once upon", "max_tokens": 4000, "ignore_eos": True}


def test_models(client):
    (model,) = client.models.list().data
    assert (model.id, model.max_model_len) == ("tests/smol", 8192)
    assert client.models.retrieve("tests/smol") == model
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("another")
    assert raised.value.code == "model_not_found"


def test_the_log_tells_of_load_unless_asked_not_to_and_of_ignored_flags(binary, tmp_path):
    write_model(tmp_path, None)
    flags = [tmp_path, "--load-format", "dummy", "--device", "cpu", "--threads", 1]
    # The quiet one starts first, so its line would be due first.
    with (
        serving(binary, *flags, "--disable-log-stats", "--attention-backend", "fa3") as quiet,
        serving(binary, *flags, "--trust-remote-code", "--mamba-full-memory-ratio", 0.9) as usual,
    ):
        for server in quiet, usual:
            server.json("/generate", {"text": "a"})
        wait_until(lambda: "0 running, 0 queued" in usual.log())
        assert "0 queued" not in quiet.log()
        assert "--attention-backend has no effect" in quiet.log()
        assert "--trust-remote-code has no effect" in usual.log()


def test_health(server):
    response = server.request("/health")
    assert (response.status, response.text) == (200, "")


def test_browsers_are_let_in(server):
    asked = {"Access-Control-Request-Headers": "authorization"}
    response = server.request("/v1/chat/completions", method="OPTIONS", headers=asked)
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert response.headers["Access-Control-Allow-Headers"] == "authorization"


def test_metrics_count_a_request(server):
    def scrape():
        families = list(text_string_to_metric_families(server.request("/metrics").text))
        samples = [sample for family in families for sample in family.samples]
        assert {sample.labels["model_name"] for sample in samples} == {"tests/smol"}
        return {sample.name: sample.value for sample in samples if sample.labels.get("le", "+Inf") == "+Inf"}

    before = scrape()
    server.json("/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 5, "ignore_eos": True})
    after = scrape()
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 5,
        "num_requests_total": 1,
        "time_to_first_token_seconds_count": 1,
        "time_to_first_token_seconds_bucket": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
        "queue_time_seconds_count": 1,
    }
    assert {name: after[f"sglang:{name}"] - before[f"sglang:{name}"] for name in expected} == expected


@pytest.mark.parametrize("stream", [True, False])
def test_disconnects_free_the_cache(server, stream):
    aborted = server.metric("num_aborted_requests_total")
    generated = server.metric("generation_tokens_total")
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            connection = server.send("/v1/completions", ENDLESS | {"stream": stream})
            stack.callback(connection.close)
            if stream:
                assert stack.enter_context(connection.getresponse()).readline().startswith(b"data: ")
        wait_until(lambda: server.metric("num_running_reqs") == 20)
        assert server.metric("num_used_tokens") > 0
    wait_until(lambda: server.metric("num_running_reqs") == server.metric("num_used_tokens") == 0)
    assert server.metric("num_aborted_requests_total") == aborted + 20
    assert server.metric("generation_tokens_total") < generated + 4000


@pytest.fixture
def busy(binary, tmp_path):
    """A server, and its stream of a reply that would take hours."""
    write_model(tmp_path, None, max_position_embeddings=2**19)
    flags = ["--load-format", "dummy", "--device", "cpu", "--threads", 1, "--max-total-tokens", "512K"]
    with serving(binary, tmp_path, *flags, status=None) as server:
        body = ENDLESS | {"stream": True, "max_tokens": 500_000}
        yield server, server.send("/v1/completions", body).getresponse()


def last_event(response):
    *_, last, done, _ = response.read().decode().split("\n\n")
    assert done == "data: [DONE]"
    return last


def begin_draining(server):
    server.process.terminate()
    wait_until(lambda: server.request("/health").status == 503)


def test_an_interrupt_ends_streams_and_the_process_cleanly(busy):
    server, response = busy
    server.process.send_signal(signal.SIGINT)
    assert "shutting down" in last_event(response)
    assert server.process.wait(PATIENCE) == 0


def test_termination_waits_for_the_open_requests(busy):
    server, response = busy
    begin_draining(server)
    assert server.request("/v1/completions", ENDLESS).status == 503
    generated = server.metric("generation_tokens_total")
    wait_until(lambda: server.metric("generation_tokens_total") > generated + 100)
    server.request("/abort_request", {"abort_all": True})
    assert '"finish_reason":"abort"' in last_event(response)
    assert server.process.wait(PATIENCE) == 0


def test_a_second_signal_does_not_wait(busy):
    server, _ = busy
    begin_draining(server)
    server.process.terminate()
    assert server.process.wait(PATIENCE) == 128 + signal.SIGTERM
