import json
import re
import subprocess
import sys

import pytest
from running_server import OFFLINE, PATIENCE, assert_fails_naming

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "config.json"


@pytest.fixture
def profile(katydid, config):
    return lambda *flags: katydid("bench", "profile", config.parent, "--load-format", "dummy", *flags)


def test_every_combination_gets_a_table_and_a_part_of_the_trace(profile, tmp_path):
    cases = ["--batch", "0,4", "--context", "300", "--prefill-tokens", "0,44", "--input-len", "16"]
    result = profile(*cases, "--steps", "2", "--kv-cache-dtype", "fp8", "--trace", tmp_path / "trace.json")
    assert result.returncode == 0, result.stderr
    tables = dict(table.split(":", 1) for table in result.stdout.split("\n\n")[1:])
    decode, prefill = "decode 4 at context 300", "prefill 44 in prompts of 16"
    assert list(tables) == [decode, prefill, f"{decode} + {prefill}"]
    assert re.search(r"^Linear m=4 n=640 k=128 gated +3 ", tables[decode], re.M)
    for table in tables.values():
        assert re.search(r"^Attention 4/2 heads of 32 fp8 +3 ", table, re.M)
        assert sum(map(float, re.findall(r"^\w.* ([\d.]+)%", table, re.M))) == pytest.approx(100, abs=1)

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["name"] for event in events if event["name"] == "process_name"] == list(tables)
    assert sum(event["name"] == "step" for event in events) == 3 * 2
    assert sum(event["name"] == "Embed" for event in events) == 3 * 2


def test_the_first_of_several_ranks_is_labelled_and_set_beside_the_plan(profile):
    layout = ["--tp-size", "4", "--dp-size", "2", "--enable-dp-attention"]
    result = profile(*layout, "--batch", "5", "--steps", "1", "--gpu", "h200")
    assert result.returncode == 0, result.stderr
    assert f"Rank 0 of {' '.join(layout)} by itself: COMMUNICATION IS LEFT OUT" in result.stdout
    assert re.search(r"^Linear m=5 n=160 k=128 gated +3 ", result.stdout, re.M)
    assert re.search(r"^Linear m=3 n=128 k=128 +3 ", result.stdout, re.M)
    assert re.search(r"^decode 5 at context 511, ms( +[\d.]+){3}$", result.stdout, re.M)
    planned = re.search(r"^in use, but for cache and states, GiB +[\d.]+ +([\d.]+)", result.stdout, re.M)
    assert 0.5 < float(planned[1]) < 2


def test_a_case_that_does_not_fit_fails_after_the_others(profile):
    result = profile("--batch", "2,9", "--max-running-requests", "8")
    assert result.returncode == 1
    assert "decode 2 at context 511: " in result.stdout
    assert "cannot run decode 9 at context 511: it needs 9 sequences" in result.stderr


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--batch", "1,,2"], "--batch"),
        (["--batch", "0"], "--prefill-tokens"),
        (["--context", "512"], "--context-length is 512"),
        (["--trace", "/no/such/folder/trace.json"], "cannot write"),
        (["--is-embedding"], "only a model that generates"),
    ],
)
def test_a_bad_flag_is_named(profile, flags, name):
    assert_fails_naming(profile(*flags), name)


def test_a_start_is_timed_stage_by_stage(binary, repository, config):
    command = [sys.executable, repository / "bench/start_up.py", binary, config, config.parent / "written"]
    result = subprocess.run(command, capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE)
    assert re.match(r"answered with \d tokens [\d.]+ s after launch", result.stdout), result.stderr
    assert re.search(r"loaded in [\d.]+ s: device [\d.]+, .*weights [\d.]+", result.stderr)
