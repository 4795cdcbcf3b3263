import json
import re
import subprocess

import pytest
from running_server import OFFLINE, PATIENCE, serving

KEY = {"Authorization": "Bearer 007"}


def test_a_config_file_gives_the_flags(binary, smol, tmp_path):
    config = tmp_path / "server.yaml"
    text = f"""\ufeff---
# Saved on Windows.
model-path: {smol}
device: cpu
served_model_name: "café: 1"
api-key: 007
trust-remote-code: yes
enable-lora: false
enable-something-else: False
enable-prefix-caching: false
tensor-parallel-size: 1
revision:
json-model-override-args:
  max_position_embeddings: 96
  tie_word_embeddings: true
"""
    config.write_bytes(text.replace("\n", "\r\n").encode())
    with serving(binary, "--config", config) as server:
        assert server.request("/v1/models").status == 401
        (card,) = json.loads(server.request("/v1/models", headers=KEY).text)["data"]
        assert (card["id"], card["max_model_len"]) == ("café: 1", 96)
        for _ in range(2):
            answer = server.request("/v1/completions", {"prompt": [5] * 70, "max_tokens": 1}, KEY)
        assert json.loads(answer.text)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_the_command_line_wins_under_any_spelling(binary, smol, tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text("model-path: /absent\ncontext-length: 64\ntp-size: 8\nserved-model-name: kept\n")
    flags = ["--max_model_len=128", f"--config={config}", "-tp", "1", "--device", "cpu"]
    with serving(binary, smol, *flags) as server:
        (card,) = server.json("/v1/models")["data"]
        assert (card["id"], card["max_model_len"]) == ("kept", 128)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("device: cpu\rprot: 1", "server.yaml, line 2: there is no flag --prot"),
        ("device: cpu\nprot: 1", "server.yaml, line 2: there is no flag --prot"),
        ("port: [1", "server.yaml, line 1: not valid YAML"),
        ("- port", "server.yaml must hold"),
        ("port: [1, 2]", "one value"),
        ("port: many", "--port must be an integer"),
        ("disable-radix-cache: maybe", "true or false"),
        ("pp-size: 2", "2 is not supported"),
        ("api-key:", "--api-key is empty"),
        ("config: server.yaml", "command line"),
        ("port: 1\n---\nport: 2", "several YAML documents"),
        ("hf-overrides: &loop {a: *loop}", "parts"),
        ("# nothing yet", "name a model"),
        (None, "cannot open"),
    ],
)
def test_a_bad_config_file_is_explained(binary, tmp_path, text, cause):
    config = tmp_path / "server.yaml"
    if text is not None:
        config.write_text(text)
    command = [binary, "serve", "--config", config]
    result = subprocess.run(command, capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


def test_check_env_describes_the_machine_and_keeps_secrets(binary, tmp_path):
    environment = {
        "HF_HUB_CACHE": str(tmp_path / "not/yet"),
        "HF_TOKEN": "hf_secret",
        "HF_ENDPOINT": "http://name:secret@hub.invalid",
        "CUDA_VISIBLE_DEVICES": "",
    }
    report = subprocess.check_output([binary, "check-env"], text=True, env=environment, timeout=PATIENCE)
    facts = dict(re.findall(r"^(.+?): +(.*)$", report, re.M))
    assert f"katydid {facts['Katydid']}\n" == subprocess.check_output([binary, "--version"], text=True)
    assert facts["GPU"].startswith("none usable: ")
    assert facts["Model cache"].startswith(f"{tmp_path}/not/yet, writable, ")
    assert facts["Downloads"] == "from hub.invalid, with a token"
    assert "secret" not in report
    assert list(tmp_path.iterdir()) == []
