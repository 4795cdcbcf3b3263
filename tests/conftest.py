import functools
import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
TEXT_FILES = ["*.json", "*.jinja", "merges.txt"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "hub_model" in item.fixturenames:
            item.add_marker("trained")


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def build_dir():
    """The folder that holds the built programs."""
    folder = REPOSITORY / os.environ.get("KATYDID_BUILD_DIR", "build/release")
    if not folder.is_dir():
        pytest.fail(f"{folder} does not exist: use ./run test, or set KATYDID_BUILD_DIR")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """hub_model(name, weights=True) is the folder of a model in the Hugging Face cache.

    The model is downloaded if need be; where it cannot be, the test is skipped, or fails if
    KATYDID_REQUIRE_DOWNLOADS is 1.
    """
    import httpx
    from huggingface_hub import snapshot_download

    @functools.cache
    def fetch(name, weights):
        patterns = TEXT_FILES + (["model*.safetensors"] if weights else [])
        try:
            # Of the folders, only sentence-transformers' numbered ones are wanted.
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["[!0-9]*/*"]))
        except (OSError, httpx.HTTPError) as error:
            return error

    def folder(name, weights=True):
        result = fetch(name, weights)
        if isinstance(result, Exception):
            give_up = pytest.fail if os.environ.get("KATYDID_REQUIRE_DOWNLOADS") == "1" else pytest.skip
            give_up(f"{name} cannot be downloaded: {result}")
        return result

    return folder
