import http.server
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import threading

import pytest
from running_server import OFFLINE, PATIENCE, assert_fails_naming, serving

GREEDY = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu"]
FIGURES = [
    "output_tokens_per_s",
    "input_tokens_per_s",
    "ttft_ms_p50",
    "ttft_ms_p99",
    "tpot_ms_p50",
    "tpot_ms_p99",
]
WORKLOAD = ["--input-len", "20", "--output-len", "5", "--num-prompts", "3", "--concurrency", "2", "--json"]


@pytest.fixture
def config_only(smol, tmp_path):
    shutil.copy(smol / "config.json", tmp_path)
    return [tmp_path, "--load-format", "dummy", "--json-model-override-args", '{"num_hidden_layers": 2}']


def test_version_and_help(katydid):
    assert re.fullmatch(r"katydid \d+\.\d+\.\d+\n", katydid("--version").stdout)
    assert "--port" in katydid("serve", "--help").stdout
    for arguments, hint in [([], "serve"), (["bench"], "throughput")]:
        result = katydid(*arguments)
        assert (result.returncode, hint in result.stderr) == (2, True)


def test_the_documentation_has_every_flag_in_the_help(katydid, repository):
    documented = "".join((repository / "docs" / page).read_text() for page in ("flags.md", "benchmarks.md"))
    for command in (
        "serve",
        "chat",
        "generate",
        "batch",
        "plan",
        "bench throughput",
        "bench profile",
        "eval perplexity",
    ):
        flags = set(re.findall(r"--[a-z-]+", katydid(*command.split(), "--help").stdout))
        assert {flag for flag in flags if f"`{flag}`" not in documented} == set()


def test_generate_continues_a_prompt_as_the_server_does(katydid, smol, server):
    prompt = "Facts:\nThe capital of France is"
    answer = server.json("/v1/completions", {"prompt": prompt, "temperature": 0, "max_tokens": 12})
    expected = answer["choices"][0]["text"] + "\n"
    assert katydid("generate", smol, prompt, *GREEDY).stdout == expected
    assert katydid("generate", "--model", smol, prompt, *GREEDY).stdout == expected
    saved_on_windows = "\ufeff" + prompt.replace("\n", "\r\n") + "\r\n"
    assert katydid("generate", smol, *GREEDY, stdin=saved_on_windows).stdout == expected


def test_generate_as_a_chat(katydid, smol):
    result = katydid("generate", smol, "--chat", "What is the capital of France?", *GREEDY, "--stop", "ris")
    assert result.stdout.endswith(" Pa\n")


def test_quantization_at_load_shrinks_the_weights_and_keeps_the_answer(katydid, smol):
    def run(*flags):
        result = katydid("generate", smol, "--chat", "What is the capital of France?", *GREEDY, *flags)
        assert "Paris" in result.stdout
        return float(re.search(r"weights ([\d.]+) MiB", result.stderr)[1])

    # A fifth of this model is its embedding, which keeps its 16 bits.
    wide = run()
    assert run("--quantization", "fp8") / wide == pytest.approx(0.61, abs=0.02)
    # Under these it has 8.5 bits, and under int4 the rest has 4.5.
    assert run("--quantization", "int8", "--device", "cpu") / wide == pytest.approx(0.53, abs=0.02)
    assert run("--quantization", "int4", "--device", "cpu") / wide == pytest.approx(0.33, abs=0.02)


def test_chat_keeps_its_turns_until_cleared(katydid, smol):
    france, italy = "What is the capital of France?", "And of Italy?"
    result = katydid("chat", smol, *GREEDY, stdin=f"{france}\n\n{italy}\r\n/clear\n{france}\n/exit\nunread\n")
    first, second, third = result.stdout.splitlines()
    assert ("Paris" in first, "Rome" in second, third) == (True, True, first)


def test_ctrl_c_stops_a_reply_but_not_the_chat(binary, smol):
    command = [binary, "chat", smol, "--ignore-eos", "--max-tokens", "4000"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=OFFLINE) as process:
        try:
            process.stdin.write(b"Tell me a story.\n")
            process.stdin.flush()
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            rest, _ = process.communicate(b"/exit\n", timeout=PATIENCE)
            assert (process.returncode, len(rest) < 4000) == (0, True)
        finally:
            process.kill()


def test_chat_in_a_terminal_tells_what_was_cut_off(binary, smol):
    keyboard, terminal = pty.openpty()
    command = [binary, "chat", smol, "--ignore-eos", "--context-length", "48"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, stdin=terminal, text=True, env=OFFLINE, **pipes) as process:
        try:
            os.write(keyboard, b"word " * 1000 + b"\nHello\n\x04")
            _, notices = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
            os.close(keyboard)
            os.close(terminal)
    assert process.returncode == 0
    assert re.search("cut that line short.*the context is full", notices, re.S)


@pytest.mark.parametrize("flag", ["--system", "--default-chat-template-kwargs", "--chat-template"])
def test_generate_refuses_chat_flags_without_a_chat(katydid, smol, flag):
    assert_fails_naming(katydid("generate", smol, "hi", flag, "{}"), f"{flag} needs --chat")


def test_underscores_become_dashes_only_in_flags(katydid, smol):
    template = "--a_b{{ raise_exception(messages[0].content) }}"
    result = katydid("generate", smol, "hi", "--chat", "--chat_template", template, "--system", "--c_d")
    assert_fails_naming(result, "--c_d")


def test_launch_lines_of_other_servers(katydid, config_only):
    sglang = (
        "--tp 1 --trust-remote-code --log-requests --disable-cuda-graph-padding --chunked-prefill-size -1"
    )
    vllm = "--distributed-executor-backend mp --tokenizer-mode auto --cpu-offload-gb 0 --task generate"
    for line in (sglang, vllm):
        assert katydid("bench", "throughput", *config_only, *WORKLOAD, *line.split()).returncode == 0


def test_a_chat_template_is_not_dropped_for_want_of_a_tokenizer(katydid, config_only):
    result = katydid("chat", *config_only, "--chat-template", "{{ messages }}")
    assert_fails_naming(result, "tokenizer.json")


def test_the_example(build_dir, smol):
    command = [build_dir / "example-chat", smol, "What is the capital of France?"]
    assert "Paris" in subprocess.check_output(command, text=True, env=OFFLINE, timeout=PATIENCE)


@pytest.mark.unsanitized
def test_the_binary_starts_without_a_driver_or_other_libraries(binary):
    headers = subprocess.check_output(["objdump", "-p", binary], text=True)
    needed = re.findall(r"NEEDED\s+(\S+?)\.so", headers)
    assert {name for name in needed if not name.startswith("ld-linux")} == {"libc", "libm"}


def test_without_a_gpu_the_cpu_serves_and_says_why(binary, smol):
    command = [binary, "generate", smol, "hi", "--max-tokens", "1"]
    hidden = OFFLINE | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=hidden, timeout=PATIENCE, check=True)
    assert re.search(r"using the CPU: \w", result.stderr)


def test_bench_needs_only_a_config(katydid, config_only):
    result = katydid("bench", "throughput", *config_only, *WORKLOAD)
    figures = json.loads(result.stdout)
    assert all(figures[name] > 0 for name in [*FIGURES, "ready_s", "peak_rss_mb"])
    assert figures["input_tokens_per_s"] == pytest.approx(4 * figures["output_tokens_per_s"], rel=1e-3)
    assert figures["cached_tokens"] == 0
    assert figures["device"] in result.stderr
    assert "3/3 requests, 15/15 tokens" in result.stderr


def test_bench_drives_a_server(katydid, binary, config_only):
    with serving(binary, *config_only, "--api-key", "sesame") as server:
        command = ["bench", "throughput", "some/name", "--url", server.url + "/v1/", *WORKLOAD]
        figures = json.loads(katydid(*command, "--api-key", "sesame").stdout)
        assert all(figures[name] > 0 for name in FIGURES)
        warm_up = 2 * 5
        assert server.metric("generation_tokens_total") == warm_up + 3 * 5
        assert_fails_naming(katydid(*command), "Unauthorized")


def test_bench_fails_when_a_server_stops_early(katydid):
    class StopsEarly(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            chunk = json.dumps({"choices": [{"text": "a"}], "usage": {"completion_tokens": 1}})
            self.wfile.write(f": comment\r\n\r\ndata:{chunk}\r\n\r\ndata: [DONE]\r\n\r\n".encode())

    with http.server.HTTPServer(("127.0.0.1", 0), StopsEarly) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = katydid("bench", "throughput", "any", "--url", f"127.0.0.1:{server.server_port}", *WORKLOAD)
        server.shutdown()
    assert_fails_naming(result, "returned 1 tokens instead of 5")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--pp", "2"], "--pp"),
        (["--tp", "0"], "--tp"),
        (["--tp", "4", "--ep", "3"], "it can be 1, 2 or 4"),
        (["--tp", "2", "--dp", "4", "--enable-dp-attention"], "--dp-size must divide --tp-size 2"),
        (["--nnodes", "2"], "mpirun"),
        (["--dtype", "float16"], "--dtype"),
        (["--kv_cache_dtype=fp8_e5m2"], "--kv-cache-dtype"),
        (["--quantization", "gguf"], "--quantization"),
        (["--tool-call-parser", "pythonic"], "--tool-call-parser"),
        (["--enable-lora", "--max-lora-rank", "0"], "--max-lora-rank"),
        (["--tokenizer-mode", "mistral"], "--tokenizer-mode"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--context-length", "lots"], "--context-length"),
        (["--mem-fraction-static", "2"], "--mem-fraction-static"),
        (["--mem-fraction-static", "0.0001"], "--mem-fraction-static"),
        (["--max-total-tokens", "2000000000"], "--max-total-tokens"),
        (["--default-chat-template-kwargs", "[]"], "--default-chat-template-kwargs"),
        (["--api-key", ""], "--api-key"),
        (["--port", "70000"], "--port"),
        (["--model-path", "another"], "two models"),
    ],
)
def test_a_bad_flag_is_named(katydid, smol, flags, name):
    assert_fails_naming(katydid("serve", smol, "--port", "0", *flags), name)


def test_a_port_in_use_is_told_before_the_model_is_read(katydid, server, tmp_path):
    assert_fails_naming(katydid("serve", tmp_path, "--port", server.port), f"--port {server.port}")


def test_a_checkpoint_that_was_cut_off(katydid, smol, edited_smol):
    weights = edited_smol() / "model.safetensors"
    weights.unlink()
    with open(smol / weights.name, "rb") as whole:
        weights.write_bytes(whole.read(1 << 20))
    assert_fails_naming(katydid("serve", weights.parent, "--port", "0"), str(weights))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (
            {"config": {"architectures": ["CricketForCausalLM"], "model_type": "cricket"}},
            "CricketForCausalLM",
        ),
        ({"config": {"intermediate_size": 1024}}, "mlp"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Stridulate"}}}, "Stridulate"),
    ],
)
def test_a_checkpoint_that_cannot_be_served(katydid, edited_smol, changes, name):
    assert_fails_naming(katydid("serve", edited_smol(**changes), "--port", "0"), name)
