import subprocess
import sys

import pytest
from running_server import PATIENCE

pytestmark = pytest.mark.unsanitized

QUESTION = "What is the capital of France?"


@pytest.fixture
def example(repository, package_environment):
    def run(name, *arguments):
        command = [sys.executable, repository / "examples" / name, *arguments]
        return subprocess.check_output(command, text=True, env=package_environment, timeout=PATIENCE)

    return run


def test_generate(example, smol):
    assert "The capital of France is Paris" in example("generate.py", smol)


def test_async_chat(example, smol):
    assert "Paris" in example("async_chat.py", smol, QUESTION)


def test_embed(example, hub_model):
    assert "Katydids" in example("embed.py", hub_model("sentence-transformers/all-MiniLM-L6-v2"))


def test_client(example, server):
    assert "Paris" in example("client.py", server.url, QUESTION)
