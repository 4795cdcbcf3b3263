"""Thousands of streams that come and go, each held to the reply that its request gets on an idle server."""

import asyncio
import collections
import json
import random
import re
import resource
import socket
import statistics
import struct
import time
from pathlib import Path

import pytest
from running_server import PATIENCE, serving, wait_until
from scripted_model import write_model

pytestmark = pytest.mark.soak

STREAMS = 2000
# The rest make up for those that are between two requests.
CLIENTS = STREAMS + 200
MINUTES = 5
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:"
# The cache is too small for all of them, so that some wait.
FLAGS = ["--max-running-requests", CLIENTS, "--max-total-tokens", "96K", "--incremental-streaming-output"]
FLAGS += ["--load-format", "dummy", "--device", "cpu", "--threads", 1]

Case = collections.namedtuple("Case", "path request text tokens")


def said(answer):
    """The text and the tokens in an answer or an event, of any of the three routes."""
    if "output_ids" in answer:
        return answer["text"], answer["output_ids"]
    (choice,) = answer["choices"]
    message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
    return message.get("content") or "", choice.get("token_ids") or []


def make_case(server, seed):
    draw = random.Random(seed)
    prompt = f"Theme {seed % 8}. " * 4 + draw.randbytes(draw.randint(1, 20)).hex()
    # Many of one length peak together, which the cache has no room for.
    length = min(draw.randint(16, 300), 150)
    # With a stop, the scheduler cannot count on a reply's length, and admits more than may fit.
    stop = {"stop_regex": "[0-9]{3}"} if seed % 4 == 0 else {"stop": "never"}
    sampling = {"sampling_seed": seed, "ignore_eos": True} | stop
    if seed % 10 == 0:
        sampling["regex"] = "([a-z]+ )+[0-9]"
    openai = sampling | {"max_tokens": length, "return_token_ids": True}
    path, body = [
        ("/generate", {"text": prompt, "sampling_params": sampling | {"max_new_tokens": length}}),
        ("/v1/completions", openai | {"prompt": prompt}),
        ("/v1/chat/completions", openai | {"messages": [{"role": "user", "content": prompt}]}),
    ][seed % 3]
    streamed = json.dumps(body | {"stream": True})
    head = (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nConnection: close\r\n"
    )
    request = f"{head}Content-Length: {len(streamed)}\r\n\r\n{streamed}".encode()
    return Case(path, request, *said(server.json(path, body)))


def check(case, received, whole):
    """Returns how many tokens came."""
    assert b"HTTP/1.1 200".startswith(received[:12]), received
    events = re.findall(rb"^data: (.*)\n\n", received, re.M)
    if done := events[-1:] == [b"[DONE]"]:
        events.pop()
    assert done or not whole
    pieces = [said(json.loads(event)) for event in events]
    text, tokens = "".join(text for text, _ in pieces), [token for _, some in pieces for token in some]
    if done:
        assert (text, tokens) == (case.text, case.tokens)
    assert (text, tokens) == (case.text[: len(text)], case.tokens[: len(tokens)])
    return len(tokens)


async def stream(port, case, draw):
    """How it ended, and what had arrived."""
    ending = draw.choices(["whole", "midway", "early", "while sending"], [10, 7, 2, 1])[0]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(case.request[: draw.randrange(len(case.request)) if ending == "while sending" else None])
    received = b""
    if ending == "whole":
        received = await reader.read()
    elif ending == "midway":
        wanted = draw.randint(1, len(case.tokens))
        while wanted > 0 and (more := await reader.read(1 << 16)):
            received += more
            wanted -= more.count(b"data: ")
    else:
        await asyncio.sleep(draw.random() ** 4)
    if draw.random() < 0.5:  # a reset in place of an orderly close
        writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )
    writer.close()
    return ending, received


def resident_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status).group(1)) // 1024


def descriptors(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


async def soak(server, cases):
    start = time.monotonic()
    counts, loads, memory, paused = collections.Counter(), [], [0] * MINUTES, []

    def minute():
        return int((time.monotonic() - start) / 60)

    async def client(draw):
        while minute() < MINUTES:
            case = draw.choice(cases)
            ending, received = await asyncio.wait_for(stream(server.port, case, draw), PATIENCE)
            counts["tokens"] += check(case, received, ending == "whole")
            counts[ending] += 1

    def watch():
        while (now := minute()) < MINUTES:
            loads.append(server.json("/get_load")[0]["num_reqs"])
            memory[now] = max(memory[now], resident_megabytes(server))
            time.sleep(0.5)

    def retract():
        """Whether or not the cache ever fills, replies must be seen to survive preemption."""
        for due in range(30, 60 * MINUTES, 60):
            time.sleep(max(0, start + due - time.monotonic()))
            server.json("/pause_generation", {"mode": "in_place"})
            paused.append(server.metric("num_running_reqs"))
            server.json("/pause_generation", {"mode": "retract"})
            server.json("/continue_generation", {})

    clients = (client(random.Random(seed)) for seed in range(CLIENTS))
    await asyncio.gather(asyncio.to_thread(watch), asyncio.to_thread(retract), *clients)
    return counts, loads, memory, sum(paused)


def test_streams_come_and_go_and_leave_nothing_behind(binary, tmp_path, capsys):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    write_model(tmp_path, TEMPLATE, num_hidden_layers=2, hidden_size=128, intermediate_size=512)
    with serving(binary, tmp_path, *FLAGS) as server:
        idle_descriptors = descriptors(server)
        cases = [make_case(server, seed) for seed in range(240)]
        assert len({case.text for case in cases}) > 230
        counts, loads, memory, paused = asyncio.run(soak(server, cases))
        preemptions = server.metric("num_retracted_requests_total")

        with capsys.disabled():
            print(f"\nstreams by ending, and tokens checked: {dict(counts)}")
            print(f"open in the engine: median {statistics.median(loads):.0f}, most {max(loads)}")
            print(f"preemptions: {preemptions:.0f}, at most {paused:.0f} of them by a pause")
            print(f"most resident MiB in each minute: {memory}")
        wait_until(lambda: server.json("/get_load")[0]["num_reqs"] == 0)
        assert server.metric("num_used_tokens") == server.metric("num_failed_requests_total") == 0
        wait_until(lambda: descriptors(server) == idle_descriptors)
        assert max(loads) >= STREAMS
        assert preemptions > 0
        # The first minute touches the cache's pages.
        assert max(memory[2:]) <= 1.05 * memory[1]
