"""lm-evaluation-harness gives the same scores through the server as through transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from running_server import OFFLINE

pytestmark = [
    pytest.mark.harness,
    pytest.mark.parametrize("backend", ["local-completions", "sglang-generate"]),
]

# In log-probability. The KV cache has 16 bits, and transformers' has 32.
TOLERANCE = 0.02


@pytest.fixture(scope="module")
def reports(repository, server, smol, tmp_path_factory):
    python = repository / os.environ.get("KATYDID_HARNESS_PYTHON", ".cache/harness/bin/python")
    folder = tmp_path_factory.mktemp("harness")
    script = Path(__file__).with_name("harness_tasks.py")
    subprocess.run([python, script, smol, server.url, folder], env=OFFLINE, check=True, cwd=folder)
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}


def test_scores_are_within_half_a_point(reports, backend):
    ours, theirs = reports[backend]["scores"], reports["hf"]["scores"]
    for task, metric in [
        ("choose_capital", "acc,none"),
        ("choose_capital", "acc_norm,none"),
        ("write_capital", "exact_match,none"),
    ]:
        print(task, metric, ours[task][metric], theirs[task][metric])
        assert 0 < theirs[task][metric] < 1
        assert ours[task][metric] == pytest.approx(theirs[task][metric], abs=0.005)
    perplexities = [scores["read_prose"]["word_perplexity,none"] for scores in (ours, theirs)]
    print("word_perplexity", *perplexities)
    assert perplexities[0] == pytest.approx(perplexities[1], rel=0.005)


def test_every_response_agrees(reports, backend):
    ours, theirs = reports[backend], reports["hf"]
    assert ours["write_capital"] == theirs["write_capital"]
    (our_sums, our_greedy), (their_sums, their_greedy) = (
        zip(*report["choose_capital"], strict=True) for report in (ours, theirs)
    )
    print("largest difference", max(abs(a - b) for a, b in zip(our_sums, their_sums, strict=True)))
    assert our_sums == pytest.approx(their_sums, abs=TOLERANCE)
    # The harness's client for /generate has this test the wrong way round.
    if backend == "local-completions":
        assert our_greedy == their_greedy
