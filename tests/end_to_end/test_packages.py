"""Each way to install Katydid gives something that runs a real model outside the checkout.

KATYDID_CUDA=OFF spares these builds the CUDA backend.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from running_server import OFFLINE, serving

pytestmark = pytest.mark.packages

QUESTION = "What is the capital of France?"
ASK = ["--chat", QUESTION, "--temperature", "0", "--max-tokens", "12", "--device", "cpu"]
NOTICED = ["XGrammar", "libpcre2-dev", "libyaml-cpp-dev"]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_notices(text, *more):
    assert set(re.findall(r"^======== (.*) ========$", text, re.M)) >= {*NOTICED, *more}
    assert "was not found" not in text


def assert_runs_from_pip(requirement, folder, repository, model):
    run(sys.executable, "-m", "venv", folder / "environment")
    programs = folder / "environment/bin"
    run(programs / "pip", "install", requirement, cwd=folder)
    installed = run(programs / "pip", "freeze")
    assert [line.split()[0] for line in installed.splitlines()] == ["katydid"]

    shutil.copy(repository / "examples/generate.py", folder)
    assert "France is Paris" in run(programs / "python", "generate.py", model, cwd=folder, env=OFFLINE)
    with serving(programs / "katydid", model, "--device", "cpu") as server:
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
        assert "Paris" in server.json("/v1/chat/completions", body)["choices"][0]["message"]["content"]
    # This fails for a package that does not say that it has types.
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", programs / "python"]
    run(*mypy, "generate.py", cwd=folder)


def test_the_wheel(repository, smol, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("katydid-*.whl")
    assert ("-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    with zipfile.ZipFile(wheel) as archive:
        large = [entry.filename for entry in archive.infolist() if entry.file_size > 1 << 20]
        assert [name.partition(".")[0] for name in large] == ["katydid/_native"]
        licences = zipfile.Path(archive, f"katydid-{wheel.name.split('-')[1]}.dist-info/licenses/")
        assert "Apache" in (licences / "LICENSE").read_text()
        assert_notices((licences / "NOTICES").read_text(), "nanobind")
    assert_runs_from_pip(wheel, tmp_path, repository, smol)


def test_pip_installs_the_last_commit_from_git(repository, smol, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=repository).strip()
    assert_runs_from_pip(f"git+{repository.as_uri()}@{commit}", tmp_path, repository, smol)


@pytest.mark.parametrize(
    ("absent", "cuda", "advice"),
    [("g++", "AUTO", "apt-get install g++\n"), ("", "maybe", "must be ON, OFF or AUTO")],
)
def test_pips_build_says_what_it_lacks(repository, tmp_path, absent, cuda, advice):
    for program in {"bash", "dirname", "g++", "readlink", "uname"} - {absent}:
        (tmp_path / program).symlink_to(shutil.which(program))
    command = [shutil.which("cmake"), repository, "-DSKBUILD=2", f"-DKATYDID_CUDA={cuda}"]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, advice in done.stderr) == (1, True), done.stderr


@pytest.fixture(scope="module")
def tarball(repository):
    return repository / run(repository / "run", "package").strip()


def unpack(tarball, folder):
    run("tar", "-xzf", tarball, "-C", folder, "--strip-components=1")


@pytest.mark.skipif(os.geteuid() != 0, reason="debootstrap and chroot need root")
def test_the_tarball_in_a_minimal_debian(repository, tarball, smol, tmp_path):
    # The binary needs a C library as new as the one that it was built with.
    suite = "bookworm" if int(platform.libc_ver()[1].split(".")[1]) <= 36 else "trixie"
    pristine = repository / ".cache" / f"debian-{suite}"
    if not pristine.exists():
        run("/usr/sbin/debootstrap", "--variant=minbase", suite, tmp_path / "new")
        shutil.move(tmp_path / "new", pristine)
    root = tmp_path / "root"
    run("cp", "--archive", pristine, root)
    unpack(tarball, root / "usr/local")
    shutil.copytree(smol, root / "model")

    def inside(*command):
        # The mount lasts only as long as the command.
        enter = 'mount -t proc proc "$0/proc" && exec /usr/sbin/chroot --userspec=65534:65534 "$0" "$@"'
        path = "/usr/local/bin:/usr/bin:/bin"
        return run("unshare", "--mount", "sh", "-c", enter, root, *command, env={"PATH": path})

    assert inside("sh", "-c", "for name in cc c++ gcc python python3; do command -v $name; done; true") == ""
    assert "Paris" in inside("katydid", "generate", "/model", *ASK)
    assert "Apache" in inside("cat", "/usr/local/share/doc/katydid/LICENSE")
    assert_notices(inside("cat", "/usr/local/share/doc/katydid/NOTICES"))


def test_systemd_accepts_the_unit(tarball, tmp_path):
    unpack(tarball, tmp_path)
    unit = tmp_path / "lib/systemd/system/katydid.service"
    unit.write_text(unit.read_text().replace("/usr/local", str(tmp_path)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "katydid" in done.stdout + done.stderr) == (0, False), done


def test_another_project_uses_the_installed_library(repository, tarball, smol, tmp_path):
    run("cmake", "--install", tarball.parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    shutil.copytree(repository / "examples", tmp_path / "project")
    run("cmake", "-S", "project", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    assert str(repository) not in (tmp_path / "build/build.ninja").read_text()

    example = tmp_path / "build/example-chat"
    assert "Paris" in run(example, smol, QUESTION, env=OFFLINE)
    # The library's exception is caught in the program.
    done = subprocess.run([example, tmp_path / "absent", QUESTION], capture_output=True, text=True)
    assert (done.returncode, "absent" in done.stderr) == (1, True), done

    (library,) = prefix.glob("lib*/**/libkatydid.so")
    needed = re.findall(r"NEEDED\s+(\S+?)\.so", run("objdump", "-p", library))
    assert {name for name in needed if "ld-linux" not in name} == {"libc", "libm", "libstdc++", "libgcc_s"}
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
    assert [line for line in symbols if not re.match(r"\w+ \w (typeinfo for )?katydid::", line)] == []
