"""Servers of several ranks, mostly under a real mpirun. tests/engine has more on the ranks of one process."""

import collections
import contextlib
import functools
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from mpi_job import is_open_mpi, launching, on_first_of_two_machines, sparing_survivors
from running_server import OFFLINE, PATIENCE, assert_fails_naming, serving, wait_until
from scripted_model import write_model

pytestmark = pytest.mark.unsanitized  # MPI's libraries leak, and hide their locks

DENSE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32768,
}
EXPERTS = DENSE | {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "dense": DENSE,
    "experts": EXPERTS | {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8},
    "sparse": EXPERTS
    | {"architectures": ["GlmMoeDsaForCausalLM"], "first_k_dense_replace": 1, "n_routed_experts": 8}
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
    | {"v_head_dim": 32, "index_topk": 12, "index_n_heads": 4, "index_head_dim": 32},
    "hybrid": EXPERTS
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 32}
    | {"linear_value_head_dim": 32, "num_experts": 8, "shared_expert_intermediate_size": 128},
    "draft": {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}
    | {"max_position_embeddings": 32768},
}
FAMILIES = ["dense", "experts", "sparse", "hybrid"]
# The processes, their flags, and what drafts. A dense model goes without the --ep.
LAYOUTS = [
    (2, "--tp 2", "STANDALONE"),
    (4, "--tp 4", "NGRAM"),
    (2, "--tp 4 --ep 2", "NGRAM"),
    (2, "--tp 2 --ep 2 --enable-dp-attention", "NGRAM"),
    (4, "--tp 4 --ep 4 --dp 2 --enable-dp-attention", "STANDALONE"),
    (2, "--dp 2", "NGRAM"),
    (4, "--tp 2 --dp 2", "STANDALONE"),
]
COMMON = ["--load-format", "dummy", "--device", "cpu", "--threads", 1, "--page-size", 8]
PATTERN = "([a-f][0-9]-){6}!"
WATCHDOG = 6


def request(theme, length, **sampling):
    prompt = [*random.Random(theme).choices(range(256), k=length), ord(" ")]
    usual = {"max_new_tokens": 20, "sampling_seed": theme, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": usual | sampling, "return_logprob": True}


REQUESTS = [
    request(0, 30, temperature=0),
    request(1, 40, logit_bias={ord("a"): 30, ord("b"): 28}),
    request(0, 50, frequency_penalty=1),
    request(1, 60, regex=PATTERN),
    request(2, 300, top_p=0.8),  # enough for sums that travel in slices
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, config in MODELS.items():
        write_model(folders[name], None, **config)
    return folders


@pytest.fixture(scope="module")
def one_rank(binary, models):
    @functools.cache
    def replies(family):
        with serving(binary, models[family], *COMMON) as server:
            return [server.json("/generate", body) for body in REQUESTS]

    return replies


@pytest.fixture
def serve(binary, models):
    """serve("--tp 2") is the command of one process."""

    def command(flags, family="dense", drafts=None, watchdog=PATIENCE):
        flags = re.sub(r"--ep \d", "", flags) if family == "dense" else flags
        line = [binary, "serve", models[family], *COMMON, *flags.split(), "--watchdog-timeout", watchdog]
        line += ["--speculative-algorithm", drafts] if drafts else []
        line += ["--speculative-draft-model-path", models["draft"]] if drafts == "STANDALONE" else []
        return [*line, "--port", 0]

    return command


@pytest.fixture
def machines(tmp_path):
    with on_first_of_two_machines(tmp_path) as two:
        yield two


@contextlib.contextmanager
def endless_stream(server):
    """Gives the response once it has begun."""
    body = request(9, 20, max_new_tokens=30000) | {"stream": True, "return_logprob": False, "rid": "endless"}
    with contextlib.closing(server.send("/generate", body)) as connection:
        response = connection.getresponse()
        assert response.readline().startswith(b"data: ")
        yield response


def last_event(response):
    """Sifts the lines as they come. Doing all at the end can outlast a failed server's last answers."""
    (last,) = collections.deque((line for line in response if line.startswith(b"data: {")), maxlen=1)
    return json.loads(last.removeprefix(b"data: "))


def assert_agrees(server, expected):
    with endless_stream(server) as stream:
        connections = [server.send("/generate", body) for body in REQUESTS]
        assert server.request("/abort_request", {"rid": "endless"}).status == 200
        assert last_event(stream)["meta_info"]["finish_reason"]["type"] == "abort"
    cold = []
    for connection in connections:
        with contextlib.closing(connection):
            cold.append(json.load(connection.getresponse()))
    wait_until(lambda: server.metric("num_running_reqs") == 0)
    warm = [server.json("/generate", body) for body in REQUESTS]

    def logprobs(reply):
        return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]

    for reply, alone in zip(cold + warm, expected * 2, strict=True):
        assert reply["output_ids"] == alone["output_ids"]
        # Sums are made in another order, which now and then moves an FP16 key or value by one place.
        assert logprobs(reply) == pytest.approx(logprobs(alone), abs=1e-3)
    assert re.fullmatch(PATTERN, cold[3]["text"])
    counts = [reply["meta_info"] for reply in warm]
    assert sum(meta["cached_tokens"] for meta in counts) > 0.75 * sum(
        meta["prompt_tokens"] for meta in counts
    )
    assert sum(meta.get("spec_num_correct_drafts", 0) for meta in counts) > 0


@pytest.mark.parametrize(("processes", "flags", "drafts"), LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_processes_agree_with_one_rank(serve, one_rank, family, processes, flags, drafts):
    with launching([serve(flags, family, drafts)] * processes) as job:
        server = job.server()
        assert_agrees(server, one_rank(family))
        loads = server.json("/v1/loads")["loads"]
        assert len(loads) == (2 if flags.endswith("--dp 2") else 1)
        assert all(load["cache_hit_rate"] > 0 for load in loads)
        job.shut_down()


@pytest.mark.parametrize(
    ("family", "layout"), list(zip(FAMILIES, [LAYOUTS[6], LAYOUTS[2], LAYOUTS[4], LAYOUTS[1]], strict=True))
)
def test_so_do_two_machines(serve, one_rank, machines, family, layout):
    processes, flags, drafts = layout
    with launching([serve(flags, family, drafts)] * processes, machines.mpirun_flags(processes // 2)) as job:
        server = job.server()
        assert server.json("/server_info")["nnodes"] == 2
        before = machines.bytes_received()
        assert_agrees(server, one_rank(family))
        assert machines.bytes_received() > before + 10_000
        job.shut_down()


def test_one_process_needs_no_launcher(binary, models, one_rank):
    flags = ["--tp", 4, "--ep", 2, "--dp", 2, "--enable-dp-attention", "--speculative-algorithm", "NGRAM"]
    with serving(binary, models["experts"], *COMMON, *flags, "--watchdog-timeout", PATIENCE) as server:
        assert_agrees(server, one_rank("experts"))


def test_one_process_ends_when_a_step_does_not(binary, models):
    flags = ["--tp", 2, "--watchdog-timeout", 0.3, "--chunked-prefill-size", 30000]
    with serving(binary, models["dense"], *COMMON, *flags, status=1) as server:
        response = server.request("/generate", request(1, 30000))
        assert response.status >= 500, response.text
        assert server.process.wait(PATIENCE) == 1


@pytest.mark.parametrize("flags", ["--tp 2 --enable-dp-attention", "--dp 2"])
def test_a_retraction_and_a_flush_reach_every_process(serve, one_rank, flags):
    with launching([serve(flags, "hybrid")] * 2) as job:
        server = job.server()
        long = request(0, 30, temperature=0, max_new_tokens=30000)
        connections = [server.send("/generate", long | {"cache_salt": salt}) for salt in "ab"]
        wait_until(lambda: server.metric("num_running_reqs") == 2)
        server.json("/pause_generation", {"mode": "retract"})
        assert server.request("/flush_cache").status == 200
        generated = server.metric("generation_tokens_total")
        server.json("/continue_generation", {})
        wait_until(lambda: server.metric("generation_tokens_total") > generated + 400)
        server.request("/abort_request", {"abort_all": True})
        replies = []
        for connection in connections:
            with contextlib.closing(connection):
                replies.append(json.load(connection.getresponse()))
        assert [reply["meta_info"]["num_retractions"] for reply in replies] == [1, 1]
        shorter, longer = sorted((reply["output_ids"] for reply in replies), key=len)
        assert longer[: len(shorter)] == shorter
        assert longer[:20] == one_rank("hybrid")[0]["output_ids"]
        job.shut_down()


def test_the_layout_is_reported_and_idle_processes_sleep(serve):
    def processor_seconds(pid):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    with launching([serve("--tp 2 --dp 2 --enable-expert-parallel", "experts")] * 2) as job:
        server = job.server()
        layout = {"tp_size": 2, "dp_size": 2, "ep_size": 2, "enable_dp_attention": False, "nnodes": 1}
        assert layout.items() <= server.json("/server_info").items()
        assert "layout: 2 replicas of 2 ranks, 2 expert groups, in 2 processes on 1 machine" in job.log()
        assert [load["dp_rank"] for load in server.json("/v1/loads?dp_rank=1")["loads"]] == [1]
        assert len(server.json("/get_load")) == 2
        before, start = [processor_seconds(job.pid(index)) for index in (0, 1)], time.monotonic()
        time.sleep(1.5)
        for index in (0, 1):
            assert processor_seconds(job.pid(index)) - before[index] < (time.monotonic() - start) / 8
        job.shut_down()


def test_open_requests_finish_when_every_process_is_told_to_end(serve):
    with launching([serve("--tp 2")] * 2) as job:
        server = job.server()
        body = request(1, 20, max_new_tokens=500) | {"stream": True, "return_logprob": False}
        with contextlib.closing(server.send("/generate", body)) as connection:
            response = connection.getresponse()
            response.readline()
            job.signal(1, signal.SIGTERM)
            job.signal(0, signal.SIGTERM)
            assert last_event(response)["meta_info"]["completion_tokens"] == 500
        assert job.statuses() == [0, 0]


def assert_fails_openly(job, server, stream, cause):
    """The first process is alive, and must tell its clients."""
    if stream is not None:
        assert re.search(cause, last_event(stream)["error"]["message"]), job.log()
    wait_until(lambda: server.request("/health").status == 503)
    assert job.status(0) == 1
    assert re.search(f"katydid: .*{cause}", job.log())


@pytest.mark.parametrize(
    ("processes", "flags", "number", "busy"),
    [
        (2, "--tp 2", signal.SIGKILL, True),
        (4, "--tp 4", signal.SIGKILL, False),
        (4, "--tp 2 --dp 2", signal.SIGSTOP, True),
        (2, "--tp 2", signal.SIGSTOP, False),
    ],
)
def test_a_lost_follower_ends_the_job(serve, processes, flags, number, busy):
    last = processes - 1
    with launching([serve(flags, watchdog=WATCHDOG)] * processes, sparing_survivors()) as job:
        server = job.server()
        with endless_stream(server) if busy else contextlib.nullcontext() as stream:
            job.signal(last, number)
            lost_at = time.monotonic()
            assert_fails_openly(job, server, stream, f"process {last} on ")
        assert [job.status(index) for index in range(last)] == [1] * last
        assert time.monotonic() - lost_at < 2 * WATCHDOG  # half of which allows for a crowded machine
        if number == signal.SIGSTOP:
            job.signal(last, signal.SIGCONT)
        assert job.status(last) != 0


@pytest.mark.parametrize(("number", "busy"), [(signal.SIGKILL, False), (signal.SIGSTOP, True)])
def test_so_does_a_lost_leader(serve, number, busy):
    with launching([serve("--tp 2", watchdog=WATCHDOG)] * 2, sparing_survivors()) as job:
        server = job.server()
        with endless_stream(server) if busy else contextlib.nullcontext():
            job.signal(0, number)
            assert job.status(1) == 1
        assert re.search("katydid: .*process 0 on ", job.log())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_and_mpirun_left_to_itself_ends_it_too(serve, number):
    with launching([serve("--tp 2", watchdog=WATCHDOG)] * 2) as job:
        with endless_stream(job.server()) as stream:
            job.signal(1, number)
            # MPICH's kills the server without warning, and the stream then just breaks.
            with contextlib.suppress(
                *([] if is_open_mpi() else [http.client.IncompleteRead, ConnectionError])
            ):
                assert "process 1 on " in last_event(stream)["error"]["message"]
        assert 0 not in job.statuses()
        assert job.process.returncode != 0


@pytest.mark.parametrize("fault", ["killed", "cut off"])
def test_a_machine_is_lost_in_mid_stream(serve, machines, fault):
    flags = machines.mpirun_flags(1) + sparing_survivors()
    with launching([serve("--tp 2", "hybrid", "NGRAM", WATCHDOG)] * 2, flags) as job:
        server = job.server()
        with endless_stream(server) as stream:
            if fault == "killed":
                job.signal(1, signal.SIGKILL)
            else:
                machines.ip(1, "link set wire down")
            assert_fails_openly(job, server, stream, "process 1 on second")
        assert job.status(1) == (128 + signal.SIGKILL if fault == "killed" else 1)
        machines.ip(1, "link set wire up")


def test_a_job_that_is_suspended_as_a_whole_goes_on(serve):
    with launching([serve("--tp 2", watchdog=4)] * 2) as job:
        server = job.server()
        with endless_stream(server):
            for number, seconds in ((signal.SIGSTOP, 4.5), (signal.SIGCONT, 0.5)):
                for index in (0, 1):
                    job.signal(index, number)
                time.sleep(seconds)
            assert server.json("/generate", REQUESTS[0])["meta_info"]["completion_tokens"] == 20
        job.shut_down()


def test_a_process_may_load_for_longer_than_the_watchdogs_time(serve, models, tmp_path):
    slow = tmp_path / "slow"
    config = shutil.copytree(models["dense"], slow) / "config.json"
    config.rename(slow / "real")
    os.mkfifo(config)
    command = serve("--tp 2", watchdog=4)
    with launching([command, [*command[:2], slow, *command[3:]]]) as job:
        job.pid(1)
        time.sleep(4.5)
        with open(os.open(config, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            (slow / "real").replace(config)
            pipe.write(config.read_text())
        assert job.server().json("/generate", REQUESTS[0])["meta_info"]["completion_tokens"] == 20
        job.shut_down()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("", "", "mpirun started 2 processes, but there is only one rank; give --tp-size 2"),
        ("--tp 2 --dp 3", "--tp 2 --dp 3", "can be shared only by 1, 3 or 6"),
        ("--tp 2", "--tp 2 --kv-cache-dtype fp8", "all processes need the same --kv-cache-dtype"),
        ("--tp 2", "--tp 2 --model-path {draft}", "all processes need the same config.json"),
        ("--tp 2", "--tp 2 --model-path /absent", "process 1 on .*/absent"),
        ("--tp 2 --chat-template {{%", "--tp 2", "template"),
    ],
)
def test_a_failure_at_start_ends_all_with_its_message(serve, models, first, second, message):
    commands = [serve(flags.format(**models)) for flags in (first, second)]
    if "--model-path" in second:
        del commands[1][2]
    with launching(commands, sparing_survivors()) as job:
        assert [job.status(0), job.status(1)] == [1, 1], job.log()
        wait_until(lambda: len(re.findall("^katydid: ", job.log(), re.M)) >= 2)
        assert len(re.findall(f"^katydid: .*{message}", job.log(), re.M)) >= 2, job.log()


def test_processes_must_compute_with_the_same_instructions(serve):
    with launching([serve("--tp 2"), ["env", "KATYDID_CPU_INSTRUCTIONS=portable", *serve("--tp 2")]]) as job:
        assert 0 not in job.statuses()
        assert re.search("need the same kind of device, but .* has a CPU with portable", job.log())


def test_generate_and_batch(binary, katydid, models, tmp_path):
    flags = [models["dense"], *COMMON, "--watchdog-timeout", PATIENCE]
    generate = ["generate", *flags, "--temperature", 0, "--max-tokens", 30]
    with launching([[binary, *generate, "--tp", 2]] * 2, stdin="Once upon") as job:
        assert job.statuses() == [0, 0], job.log()
        assert job.output() == katydid(*generate, "Once upon").stdout

    body = {"prompt": "Once upon", "temperature": 0, "max_tokens": 30}
    lines = [{"custom_id": name, "method": "POST", "url": "/v1/completions", "body": body} for name in "abc"]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    batch = [binary, "batch", *flags, "--dp", 2, "-i", tmp_path / "in", "-o", tmp_path / "out"]
    # The second time nothing is left to answer, and no model is loaded.
    for _ in range(2):
        with launching([batch] * 2) as job:
            assert job.statuses() == [0, 0], job.log()
        results = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
        assert [result["response"]["status_code"] for result in results] == [200] * 3


@pytest.mark.parametrize(("processes", "flag"), [(3, "--tp"), (2, "--dp")])
def test_an_update_of_the_weights_reaches_every_process(binary, smol, server, processes, flag):
    command = [binary, "serve", smol, *COMMON, flag, processes, "--watchdog-timeout", PATIENCE, "--port", 0]
    greedy = {"temperature": 0, "max_new_tokens": 3}
    body = {"text": ["The capital of France is", "The capital of Italy is"], "sampling_params": greedy}

    def replies(endpoint):
        return [reply["text"] for reply in endpoint.json("/generate", body)]

    with launching([command] * processes) as job:
        ranks = job.server()
        assert ranks.request("/update_weights_from_disk", {"model_path": "/absent"}).status == 400
        assert replies(ranks) != replies(server)
        assert ranks.json("/update_weights_from_disk", {"model_path": str(smol)})["success"]
        assert replies(ranks) == replies(server)
        job.shut_down()


def test_the_tasks_of_a_slurm_job_may_be_unrelated(binary, models):
    def generate(variables, *flags):
        command = list(
            map(str, [binary, "generate", models["dense"], "a", *COMMON, "--max-tokens", 1, *flags])
        )
        return subprocess.run(
            command, capture_output=True, text=True, env=OFFLINE | variables, timeout=PATIENCE
        )

    task = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "1", "PMI_SIZE": "4"}
    assert generate(task).returncode == 0
    assert generate({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, "--tp", 2).returncode == 0
    assert_fails_naming(generate(task, "--tp", 2), "srun started 4 processes")


def test_adapters_reach_every_process(serve, binary, models, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"target_modules": "all-linear", "lora_alpha": 64}')

    def replies(server):
        server.json("/load_lora_adapter", {"lora_name": "tuned", "lora_path": str(tmp_path)})
        bodies = [REQUESTS[0] | {"lora_path": name} for name in ("tuned", None)]
        return [server.json("/generate", body)["output_ids"] for body in bodies]

    with serving(binary, models["dense"], *COMMON, "--enable-lora") as server:
        tuned, plain = replies(server)
    assert tuned != plain
    with launching([serve("--tp 2 --enable-lora")] * 2) as job:
        assert replies(job.server()) == [tuned, plain]
        job.shut_down()
