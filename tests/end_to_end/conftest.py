import importlib
import json
import os
import subprocess
import sys

import pytest
from running_server import OFFLINE, PATIENCE, serving


@pytest.fixture(scope="session")
def binary(build_dir):
    return build_dir / "katydid"


@pytest.fixture
def katydid(binary):
    def run(*arguments, stdin=""):
        command = [binary, *map(str, arguments)]
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, env=OFFLINE, timeout=PATIENCE
        )

    return run


@pytest.fixture(scope="session")
def clients_python(repository):
    """The interpreter that has requirements/clients.txt."""
    return repository / os.environ.get("KATYDID_CLIENTS_PYTHON", ".cache/clients/bin/python")


@pytest.fixture(scope="session")
def smol(hub_model):
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tokenizer(smol):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol)


@pytest.fixture(scope="session")
def edited_smol(smol, tmp_path_factory):
    """edited_smol(config={...}) is a copy of the model whose config.json has those members replaced."""

    def make(**changes):
        folder = tmp_path_factory.mktemp("model")
        for file in smol.iterdir():
            if file.stem in changes:
                (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes[file.stem]))
            else:
                (folder / file.name).symlink_to(file)
        return folder

    return make


@pytest.fixture(scope="session")
def connect():
    # Imported late, so that the comparison with transformers runs where the package is absent.
    import openai

    return lambda server, key="none", **options: openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False, **options),
    )


@pytest.fixture(scope="session")
def server(binary, smol):
    # The CPU is where replies are promised not to depend on batching or the cache.
    flags = ["--device", "cpu", "--served-model-name", "tests/smol", "--max-total-tokens", "128K"]
    with serving(binary, smol, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(connect, server):
    return connect(server)


@pytest.fixture(scope="session")
def package(build_dir):
    """The Python package, as the build folder lays it out."""
    sys.path.insert(0, str(build_dir / "python"))
    return importlib.import_module("katydid")


@pytest.fixture(scope="session")
def package_environment(build_dir):
    """For another interpreter that is to import it."""
    return OFFLINE | {"PYTHONPATH": str(build_dir / "python")}
