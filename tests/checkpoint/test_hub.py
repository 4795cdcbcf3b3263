import json
import os
import pty
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
from filelock import FileLock
from huggingface_hub import scan_cache_dir
from mock_hub import MODEL, MockHub, etag_of
from safetensors.numpy import save_file

WEIGHTS = "model.safetensors"
TEXT = {
    "config.json": b'{"model_type": "llama"}',
    "hf_quant_config.json": b"{}",
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "1_Pooling/config.json": b"{}",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
}
NEEDED = TEXT | {WEIGHTS: random.Random(0).randbytes(300_000)}
UNNEEDED = dict.fromkeys(
    ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"x"
)
ETAG = etag_of(WEIGHTS, NEEDED[WEIGHTS])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class User:
    """Someone with an empty home folder and no settings but the hub's address."""

    def __init__(self, probe, home, endpoint):
        self.probe = probe
        self.home = home
        self.environment = {"HOME": str(home), "HF_ENDPOINT": endpoint + "/"}
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--owner--model/blobs"

    def start(self, model=MODEL, revision="", parts="weights", download_dir="", options=(), **variables):
        return subprocess.Popen(
            [self.probe, "resolve", model, revision, parts, download_dir],
            env=self.environment | variables,
            cwd=self.home,
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **dict(options)},
        )

    def finish(self, process, status=0):
        try:
            output, self.log = process.communicate(timeout=60)
        finally:
            process.kill()
        assert process.returncode == status, self.log
        return Path(output.strip())

    def resolve(self, **arguments):
        return self.finish(self.start(**arguments))

    def error(self, **arguments):
        self.finish(self.start(**arguments), status=1)
        return self.log.splitlines()[-1]

    def python(self, code, **variables):
        command = [sys.executable, "-c", f"from huggingface_hub import *; print({code})"]
        environment = self.environment | {"HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        return Path(subprocess.check_output(command, env=environment, text=True).strip())


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(NEEDED | UNNEEDED)
    yield hub
    hub.close()


@pytest.fixture
def user(build_dir, tmp_path, hub):
    return User(build_dir / "checkpoint-probe", tmp_path, hub.endpoint)


def test_fetches_only_what_is_needed(user):
    assert contents(user.resolve(parts="text")) == TEXT
    assert contents(user.resolve()) == NEEDED
    assert "100% of 292.97 KiB" in user.log
    assert "\x1b" not in user.log


def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(user, hub):
    hub.publish(NEEDED | {"config.json": b'{"quantization_config": {"quant_method": "hqq"}}'})
    assert "asks for hqq" in user.error(parts="checked")
    assert not list(user.blobs.glob(f"{ETAG}*"))
    hub.publish(NEEDED)
    assert contents(user.resolve(parts="checked")) == NEEDED
    assert (user.blobs / ETAG).exists()


def test_fetches_the_shards_that_the_index_names(user, hub):
    shards = {f"model-{number}.safetensors": b"shard %d" % (number % 5) for number in range(7)}
    index = {"weight_map": {f"tensor{number}": name for number, name in enumerate(shards)}}
    needed = TEXT | shards | {"model.safetensors.index.json": json.dumps(index).encode()}
    hub.publish(needed | UNNEEDED)
    folder = user.resolve()
    assert contents(folder) == needed
    (folder / "model-3.safetensors").resolve().unlink()
    assert "lacks model-3.safetensors" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == needed


def test_huggingface_hub_accepts_our_cache(user, hub):
    folder = user.resolve()
    hub.requests.clear()
    assert user.python(f"hf_hub_download('{MODEL}', '{WEIGHTS}')") == folder / WEIGHTS
    assert user.python(f"snapshot_download('{MODEL}')", HF_HUB_OFFLINE="1") == folder
    assert not hub.downloads()
    report = scan_cache_dir(user.cache)
    assert not report.warnings
    assert [list(repository.refs) for repository in report.repos] == [["main"]]
    assert os.readlink(folder / WEIGHTS) == f"../../blobs/{ETAG}"


def test_we_accept_and_complete_its_cache(user, hub):
    folder = user.python(f"snapshot_download('{MODEL}', allow_patterns=['config.json', '{WEIGHTS}'])")
    hub.requests.clear()
    assert user.resolve(HF_HUB_OFFLINE="1") == folder
    assert not hub.requests
    assert user.resolve() == folder
    assert contents(folder) == NEEDED
    assert not hub.downloads(WEIGHTS)


def test_a_cached_model_costs_one_request_and_a_cached_commit_none(user, hub):
    folder = user.resolve()
    hub.requests.clear()
    assert user.resolve(revision=folder.name) == folder
    assert not hub.requests
    assert user.resolve() == folder
    assert len(hub.requests) <= 1


def test_follows_revisions_and_shares_unchanged_files(user, hub):
    first = user.resolve()
    proposal = hub.publish(NEEDED | {"config.json": b"{}"}, "refs/pr/1")
    assert user.resolve(revision="refs/pr/1").name == proposal
    assert user.resolve(revision="refs/pr/1", HF_HUB_OFFLINE="true").name == proposal
    assert user.resolve(HF_HUB_OFFLINE="1") == first
    assert len(hub.downloads(WEIGHTS)) == 1
    assert "--revision absent" in user.error(revision="absent")
    assert "--revision '../x'" in user.error(revision="../x")


def test_an_update_takes_effect_only_once_it_is_whole(user, hub):
    first = user.resolve()
    # Without a record of what the commit lacks, the wait for the hub is long enough for a busy machine.
    for marker in user.cache.glob("*/.no_exist/*/*.json"):
        marker.unlink()
    second = hub.publish(NEEDED | {WEIGHTS: b"newer"})
    hub.faults[WEIGHTS] = [403]
    assert user.resolve() == first
    assert user.resolve().name == second
    assert user.resolve(HF_HUB_OFFLINE="1").name == second


@pytest.mark.parametrize("trouble", ["down", "silent", "failing", "refusing"])
def test_falls_back_to_the_cache(user, hub, trouble):
    folder = user.resolve()
    hub.silent = trouble == "silent"
    hub.refusal = {"failing": (503,), "refusing": (401,)}.get(trouble)
    if trouble == "down":
        hub.close()
    assert user.resolve(HF_HUB_ETAG_TIMEOUT="1000") == folder
    assert "using the cached commit" in user.log


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut", "cut"], [None, "bytes=150000-", "bytes=225000-"]),
        (["stall"], [None, "bytes=150000-"]),
        (["cut", "ignore range"], [None, "bytes=150000-"]),
        ([503, 429], [None, None, None]),
        (["corrupt"], [None, None]),
    ],
)
def test_recovers_from_faults(user, hub, faults, ranges):
    hub.faults[WEIGHTS] = list(faults)
    assert contents(user.resolve(HF_HUB_DOWNLOAD_TIMEOUT="2")) == NEEDED
    assert [request.headers["Range"] for request in hub.downloads(WEIGHTS)] == ranges


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_keeps_no_corrupt_file(user, hub, name):
    hub.faults[name] = ["corrupt"] * 2
    assert f"{name} of {MODEL} does not match its checksum" in user.error()
    assert not (user.blobs / etag_of(name, NEEDED[name])).exists()
    assert contents(user.resolve()) == NEEDED


def test_resumes_after_being_killed(user, hub):
    hub.faults[WEIGHTS] = ["stall"]
    partial = user.blobs / f"{ETAG}.incomplete"
    process = user.start()
    while process.poll() is None and not (partial.exists() and partial.stat().st_size == 150_000):
        time.sleep(0.01)
    process.kill()
    user.finish(process, status=-signal.SIGKILL)
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.resolve()) == NEEDED
    assert hub.downloads(WEIGHTS)[-1].headers["Range"] == "bytes=150000-"
    assert not partial.exists()


@pytest.mark.parametrize("size", [1000, 300_000, 400_000])
def test_discards_a_wrong_partial_file(user, size):
    user.blobs.mkdir(parents=True)
    (user.blobs / f"{ETAG}.incomplete").write_bytes(bytes(size))
    assert contents(user.resolve()) == NEEDED


def test_waits_for_the_lock_and_downloads_once(user, hub):
    with FileLock(user.cache / f".locks/models--owner--model/{ETAG}.lock"):
        processes = [user.start() for _ in range(3)]
        for process in processes:
            assert any(f"another download of {WEIGHTS}" in line for line in process.stderr)
        assert not hub.downloads(WEIGHTS)
    for process in processes:
        assert contents(user.finish(process)) == NEEDED
    assert len(hub.downloads(WEIGHTS)) == 1


@pytest.mark.parametrize("variables", [{}, {"HF_TOKEN": "given"}])
def test_the_token_goes_to_the_hub_alone(user, hub, variables):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfsaved\r\n")
    user.resolve(**variables)
    sent = {(request.server, request.headers["Authorization"]) for request in hub.requests}
    assert sent == {("hub", "Bearer " + variables.get("HF_TOKEN", "saved")), ("storage", None)}


@pytest.mark.parametrize(
    ("settings", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/a"}, "a/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/a", "HF_HOME": "~/b"}, "b/hub"),
        ({"HF_HOME": "~/b", "HF_HUB_CACHE": "~/c"}, "c"),
        ({"HF_HUB_CACHE": "~/c", "download_dir": "d"}, "d"),
    ],
)
def test_finds_the_cache(user, settings, cache):
    folder = user.home / user.resolve(**settings)
    assert folder.parents[2] == user.home / cache
    assert contents(folder) == NEEDED


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401,), "set HF_TOKEN"),
        ((403, {"X-Error-Code": "GatedRepo"}), f"{MODEL} is gated"),
        ((404,), "check the spelling"),
        ((500, {"X-Error-Message": "Down for repairs"}), "HTTP 500: Down for repairs"),
        ((200, {}, b"<html>Sign in to the network</html>"), "is not valid JSON"),
        ((200, {}, b'{"sha": "../x", "siblings": []}'), "lacks its commit"),
        ((302, {"Location": "/again"}), "redirects without end"),
        ((302, {"Location": "file:///"}), "not an HTTP or HTTPS address"),
    ],
)
def test_explains_refusals(user, hub, refusal, message):
    hub.refusal = refusal
    assert message in user.error()
    assert not user.cache.exists()


def test_explains_an_unreachable_hub(user, hub):
    hub.close()
    assert f"cannot fetch {MODEL} from {hub.endpoint}" in user.error()
    assert "HF_ENDPOINT" in user.error(HF_ENDPOINT=hub.endpoint.removeprefix("http://"))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model-Q4.gguf"])
def test_explains_other_formats_before_downloading(user, hub, name):
    hub.publish(TEXT | {name: b"x"})
    assert name in user.error()
    assert not hub.downloads()


def test_explains_a_full_disk(user, hub):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert f"cannot write {WEIGHTS}" in user.error(options={"preexec_fn": limit_file_size})
    hub.claims = {"X-Linked-Size": 2**60}
    assert "more on disk" in user.error()


def test_writes_nothing_outside_the_cache(user, hub):
    hub.publish(NEEDED | {"additional_chat_templates/../../../../../outside.jinja": b"x"})
    assert contents(user.resolve()) == NEEDED
    hub.publish(TEXT | {"model.safetensors.index.json": b'{"weight_map": {"a": "../outside"}}'}, "index")
    assert "inside the checkpoint" in user.error(revision="index")
    hub.etag_of = lambda name, content: "../../../outside"
    hub.publish(NEEDED, "etag")
    assert "no usable ETag" in user.error(revision="etag")
    assert not list(user.home.rglob("outside*"))


def test_a_folder_needs_no_hub(user, hub):
    (user.home / MODEL).mkdir(parents=True)
    (user.home / "model.gguf").touch()
    assert user.resolve() == Path(MODEL)
    assert "is a file" in user.error(model="model.gguf")
    for name in ["", "./absent", "/absent", "a/b/c", "a b", "a--b"]:
        assert "neither a folder nor a hub name" in user.error(model=name)
    assert not hub.requests


def test_draws_a_bar_on_a_terminal(user):
    screen, terminal = pty.openpty()
    user.resolve(options={"stderr": terminal})
    os.write(terminal, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"####] 100% of 292.97 KiB" in shown


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE"])
def test_trusts_only_the_named_certificates(build_dir, tmp_path, variable):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout - -out -"
    certificate = tmp_path / "mock.pem"
    certificate.write_bytes(subprocess.check_output(command.split()))
    hub = MockHub(certificate)
    hub.publish(NEEDED)
    user = User(build_dir / "checkpoint-probe", tmp_path, hub.endpoint)
    assert "SSL_CERT_FILE" in user.error()
    assert contents(user.resolve(**{variable: str(certificate)})) == NEEDED
    hub.close()


def test_reads_what_the_safetensors_library_writes(build_dir, tmp_path):
    types = {"F16": "float16", "F32": "float32", "F64": "float64", "I64": "int64", "BOOL": "bool"}
    tensors = {name: numpy.arange(15).reshape(3, 5).astype(dtype) for name, dtype in types.items()}
    save_file(tensors, tmp_path / WEIGHTS, {"format": "pt"})
    output = subprocess.check_output([build_dir / "checkpoint-probe", "tensors", tmp_path], text=True)
    assert output.splitlines() == [
        f"{name} {name} {tensors[name].tobytes().hex()}" for name in sorted(tensors)
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"model_type": "cricket"}, "cricket"), ({"intermediate_size": 1 << 18}, "too little memory")],
)
def test_serve_fetches_no_weights_for_a_model_that_cannot_run(build_dir, user, hub, changes, cause):
    config = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 8192, "intermediate_size": 8192}
    config |= {"num_hidden_layers": 1000, "num_attention_heads": 64} | changes
    hub.publish({"config.json": json.dumps(config).encode(), WEIGHTS: NEEDED[WEIGHTS]})
    command = [build_dir / "katydid", "serve", MODEL, "--port", "0", "--device", "cpu"]
    result = subprocess.run(command, env=user.environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert not list(user.blobs.glob(f"{ETAG}*"))


def test_fetches_only_the_two_files_of_an_adapter(user, hub):
    needed = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    hub.publish({"adapter_config.json": b"{}", "adapter_model.bin": b"x"})
    assert "has no adapter_model.safetensors" in user.error(parts="adapter")
    hub.publish(needed | UNNEEDED | {"tokenizer.json": b"{}"})
    assert contents(user.resolve(parts="adapter")) == needed
    assert contents(user.resolve(parts="adapter", HF_HUB_OFFLINE="1")) == needed
