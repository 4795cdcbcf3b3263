import os
import re
import subprocess

import pytest


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_logits_and_greedy_text_agree_with_transformers(name, hub_model, build_dir, repository):
    expected = repository / "tests/oracle/expected/trained" / f"{name.partition('/')[2]}.json"
    run = subprocess.run(
        [build_dir / "katydid-tests", "--gtest_filter=GivenCheckpoint.*"],
        env=os.environ | {"KATYDID_CHECKPOINT": str(hub_model(name)), "KATYDID_EXPECTED": str(expected)},
        cwd=repository,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr

    differences = int(re.search(r"/cpu\n.*greedy differences (\d+)", run.stdout)[1])
    assert differences == 0, run.stdout
