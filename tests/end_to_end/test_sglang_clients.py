"""SGLang's benchmark, front-end language and router, as PyPI has them."""

import concurrent.futures
import contextlib
import json
import re
import socket
import subprocess
from pathlib import Path

import pytest
from running_server import OFFLINE, PATIENCE, Endpoint, serving, wait_until

pytestmark = pytest.mark.clients

QUESTION = [{"role": "user", "content": "Name a colour."}]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def continuation(server, prompt):
    body = {"text": prompt, "sampling_params": {"max_new_tokens": 8, "temperature": 0}}
    return server.json("/generate", body)["text"]


@pytest.mark.parametrize("backend", ["sglang", "sglang-oai", "sglang-oai-chat"])
def test_bench_serving(clients_python, server, smol, tmp_path, backend):
    generated = server.metric("generation_tokens_total")
    flags = ["--backend", backend, "--base-url", server.url, "--model", smol, "--flush-cache"]
    flags += ["--dataset-name", "random-ids", "--random-input-len", 16, "--random-output-len", 8]
    flags += ["--random-range-ratio", 1, "--num-prompts", 6, "--warmup-requests", 1]
    run(
        clients_python,
        "-m",
        "sglang.bench_serving",
        *flags,
        "--output-details",
        "--output-file",
        "out",
        cwd=tmp_path,
    )
    result = json.loads((tmp_path / "out").read_text())
    assert (result["completed"], result["output_lens"], result["errors"]) == (6, [8] * 6, [""] * 6)
    assert all(result["generated_texts"])
    assert min(result["ttfts"]) > 0
    assert server.metric("generation_tokens_total") == generated + (1 + 6) * 8


def test_the_front_end_language(clients_python, server):
    results = json.loads(run(clients_python, Path(__file__).with_name("sglang_programs.py"), server.url))
    assert results["gen"] == "".join(results["streamed"]) == continuation(server, "Once upon a time")
    assert results["select"] == [" Paris", " Rome"]
    assert results["fork"] == [
        continuation(server, f"Here are some facts. {x} is") for x in ("Grass", "Snow")
    ]
    assert re.fullmatch(r"(\d{1,3}\.){3}\d{1,3}", results["regex"])
    assert re.fullmatch(r"[-+]?\d+", results["int"])


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def routing(python, workers, policy, log_file):
    port, metrics_port = free_ports(2)
    command = [
        python,
        "-m",
        "sglang_router.launch_router",
        "--policy",
        policy,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    command += ["--worker-urls", *(worker.url for worker in workers)]
    with (
        open(log_file, "w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=OFFLINE) as process,
    ):
        router = Endpoint(port)

        def all_healthy():
            assert process.poll() is None, log_file.read_text()
            with contextlib.suppress(ConnectionError):
                return sum(worker["is_healthy"] for worker in router.json("/workers")["workers"]) == len(
                    workers
                )
            return False

        try:
            wait_until(all_healthy)
            yield router
        finally:
            process.kill()


@pytest.mark.parametrize("policy", ["round_robin", "cache_aware", "power_of_two"])
def test_the_router_in_front_of_two_servers(clients_python, binary, smol, connect, tmp_path, policy):
    flags = [smol, "--device", "cpu", "--served-model-name", "smol", "--threads", 1]
    asked = {"model": "smol", "messages": QUESTION, "max_tokens": 4, "temperature": 0}
    prompts = [f"{word} is" for word in ("Grass", "Snow", "Coal", "Milk", "The sky", "Blood")]
    with (
        serving(binary, *flags) as first,
        serving(binary, *flags) as second,
        routing(clients_python, [first, second], policy, tmp_path / "log") as router,
        concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool,
    ):
        texts = list(pool.map(lambda prompt: continuation(router, prompt), prompts))
        chat = connect(router).chat.completions
        whole = chat.create(**asked).choices[0].message.content
        streamed = "".join(
            chunk.choices[0].delta.content or "" for chunk in chat.create(stream=True, **asked)
        )
        served = [worker.metric("num_requests_total") for worker in (first, second)]
        assert sum(served) == len(prompts) + 2
        assert policy != "round_robin" or served[0] == served[1]
        assert texts == list(pool.map(lambda prompt: continuation(first, prompt), prompts))
        assert whole == streamed == connect(first).chat.completions.create(**asked).choices[0].message.content

        # What it learnt by asking.
        for worker in router.json("/workers")["workers"]:
            assert (worker["model_id"], worker["metadata"]["model_path"]) == ("smol", str(smol))

        # Under the other policies it may try the same server again.
        if policy == "round_robin":
            second.process.terminate()
            second.process.wait(PATIENCE)
            assert [continuation(router, prompt) for prompt in prompts[:2]] == texts[:2]
