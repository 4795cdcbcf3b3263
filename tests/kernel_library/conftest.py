import importlib
import os
import sys

import pytest


@pytest.fixture(scope="session")
def katydid(repository):
    """The package of the build folder, or else the installed one."""
    built = repository / os.environ.get("KATYDID_BUILD_DIR", "build/release") / "python"
    if built.is_dir():
        sys.path.insert(0, str(built))
    return importlib.import_module("katydid")


@pytest.fixture(scope="session")
def ops(katydid):
    """katydid.ops, where PyTorch has a GPU."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return katydid.ops


@pytest.fixture(autouse=True)
def no_slower_way(capfd):
    """A call that cannot have its graph or its kept workspace still answers rightly, and only warns."""
    yield
    assert "will take the host longer" not in capfd.readouterr().err


@pytest.fixture(scope="session")
def hopper():
    if pytest.importorskip("torch").cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
