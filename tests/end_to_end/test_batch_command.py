import fcntl
import json
import os
import pty
import signal
import subprocess

import pytest
from openai.types.chat import ChatCompletion
from running_server import OFFLINE, PATIENCE, wait_until

CHAT = {"messages": [{"role": "user", "content": "Name a café drink."}], "temperature": 0, "max_tokens": 4}
COMPLETION = {"prompt": "One, two,", "temperature": 0, "max_tokens": 2}


def line(name, body=COMPLETION, url="/v1/completions", **changes):
    request = {"custom_id": name, "method": "POST", "url": url, "body": body} | changes
    return json.dumps(request, ensure_ascii=False)


@pytest.fixture
def batch(binary, smol, tmp_path):
    class Batch:
        input = tmp_path / "requests.jsonl"
        output = tmp_path / "results.jsonl"
        command = [binary, "batch", smol, "--device", "cpu", "-i", input, "-o", output]

        def run(self, lines=None, *flags):
            if lines is not None:
                self.input.write_text("\n".join(lines) + "\n")
            command = [*self.command, *flags]
            return subprocess.run(command, capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE)

        def results(self):
            return [json.loads(text) for text in self.output.read_text().splitlines()]

    return Batch()


def test_results_are_the_servers_for_a_file_saved_on_windows(batch, server):
    lines = [line("chat", CHAT, "/v1/chat/completions"), "", " \t", line(7, method="post")]
    batch.input.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    finished = batch.run()
    assert (finished.returncode, "2/2 requests" in finished.stderr) == (0, True), finished.stderr
    results = {result["custom_id"]: result for result in batch.results()}
    for name, path, body in [("chat", "/v1/chat/completions", CHAT), (7, "/v1/completions", COMPLETION)]:
        assert (results[name]["error"], results[name]["response"]["status_code"]) == (None, 200)
        assert results[name]["response"]["body"]["choices"] == server.json(path, body)["choices"]
    ChatCompletion.model_validate(results["chat"]["response"]["body"])


def test_random_seed_gives_each_request_the_same_draws_in_any_order_and_after_resuming(batch):
    sampled = {"prompt": ["Once", "Once"], "temperature": 2, "max_tokens": 6}
    lines = [line(index, sampled) for index in range(8)]

    def texts(chosen, seed):
        assert batch.run(chosen, "--random-seed", str(seed)).returncode == 0
        results = sorted(batch.results(), key=lambda result: result["custom_id"])
        return [choice["text"] for result in results for choice in result["response"]["body"]["choices"]]

    whole = texts(lines, 1)
    batch.output.unlink()
    texts(lines[5:], 1)
    assert (texts(lines[::-1], 1), len(set(whole))) == (whole, 16)
    batch.output.unlink()
    assert not set(texts(lines[:1], 2)) & set(whole)


def test_any_generating_route_works(batch, server):
    body = {"text": "One, two,", "sampling_params": {"temperature": 0, "max_new_tokens": 2}}
    assert batch.run([line("good", body, "/generate"), line("bad", {"text": 1}, "/generate")]).returncode == 1
    results = {result["custom_id"]: result for result in batch.results()}
    assert results["good"]["response"]["body"]["text"] == server.json("/generate", body)["text"]
    assert results["bad"]["error"]["message"].startswith("text ")


def test_a_bad_line_gets_its_own_error_and_can_be_mended(batch):
    faults = [
        ('{"custom_id": "cut', "not valid JSON"),
        ("[]", "object"),
        (line(None), "custom_id"),
        (line("good"), "line 1"),
        (line("get", method="GET"), "method"),
        (line("url", url="/flush_cache"), "url"),
        (line("empty", None), "body"),
        (line("stream", COMPLETION | {"stream": True}), "stream"),
        (line("cold", COMPLETION | {"temperature": -1}), "temperature"),
    ]
    finished = batch.run([line("good"), *(text for text, _ in faults)])
    assert finished.returncode == 1
    assert "9 of 10 requests failed, the first on line 2" in finished.stderr
    errors = {result["error"]["line"]: result for result in batch.results() if result["error"]}
    for number, (_, cause) in enumerate(faults, 2):
        assert cause in errors[number]["error"]["message"]
    assert errors[10]["response"]["status_code"] == 400
    (good,) = [result for result in batch.results() if not result["error"]]

    assert batch.run([line("cold"), line("good")]).returncode == 0
    kept, mended = batch.results()
    assert (kept, mended["custom_id"], mended["error"]) == (good, "cold", None)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_carries_on(batch, ending):
    lines = [line(f"request-{index}") for index in range(4)]
    batch.input.write_text(
        "\n".join([*lines, line("long", COMPLETION | {"max_tokens": 40, "ignore_eos": True})])
    )
    with subprocess.Popen([*batch.command, "--max-running-requests", "1"], env=OFFLINE) as process:
        wait_until(lambda: batch.output.exists() and "\n" in batch.output.read_text())
        process.send_signal(ending)
    before = batch.output.read_text().rpartition("\n")[0]
    batch.output.write_text(before + '\n{"id":"batch_req_12')
    assert batch.run().returncode == 0
    assert batch.output.read_text().startswith(before)
    assert sorted(result["custom_id"] for result in batch.results()) == [
        "long",
        *(f"request-{index}" for index in range(4)),
    ]
    whole = batch.output.read_text()
    assert "already answers 5 of 5" in batch.run().stderr
    assert batch.output.read_text() == whole


def test_other_work_is_never_overwritten(batch):
    def assert_refused(cause, lines=None, *flags):
        before = batch.output.read_text()
        finished = batch.run(lines, *flags)
        assert (finished.returncode, cause in finished.stderr) == (1, True), finished.stderr
        assert batch.output.read_text() == before

    assert batch.run([line("a")]).returncode == 0
    assert_refused("different request or model", None, "--served-model-name", "another")
    assert_refused("different request or model", [line("a", COMPLETION | {"prompt": "Other"})])
    assert_refused("no requests", [""])
    assert_refused("one request on each line", json.dumps([json.loads(line("a"))], indent=2).splitlines())
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused("another batch", [line("a")])
    batch.output.write_text(line("a"))
    assert_refused("other than batch results")


def test_pipes_carry_the_files_while_a_terminal_shows_a_bar(binary, smol):
    screen, terminal = pty.openpty()
    command = [binary, "batch", smol, "--device", "cpu", "-i", "-"]
    output = subprocess.check_output(
        command, input=line("a"), stderr=terminal, text=True, env=OFFLINE, timeout=PATIENCE
    )
    shown = ""
    while "1/1" not in shown:
        shown += os.read(screen, 65536).decode()
    os.close(terminal)
    os.close(screen)
    assert "#] 1/1 requests" in shown
    assert json.loads(output)["response"]["body"]["usage"]["completion_tokens"] == 2
