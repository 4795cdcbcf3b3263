"""Runs clang-tidy in parallel on the given sources, and through them on the given headers.

A pass is remembered under a hash of everything that it depends on, but not of where the checkout is, so a
fresh clone checks only what has changed.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "katydid/clang-tidy"


@dataclass(frozen=True)
class Source:
    path: Path
    compiler: str
    flags: list[str]

    @functools.cached_property
    def inputs(self) -> list[Path]:
        """The file and all that it includes; empty where it does not preprocess."""
        command = [self.compiler, *self.flags, "-M", str(self.path)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            return []
        words = shlex.split(result.stdout.replace("\\\n", " "))
        return [Path(os.path.normpath(word)) for word in words[1:]]

    def settings(self) -> list[Path]:
        candidates = [folder / ".clang-tidy" for folder in self.path.parents if folder.is_relative_to(ROOT)]
        return [candidate for candidate in candidates if candidate.exists()]


def read_sources(build_folders: list[Path]) -> dict[Path, Source]:
    """A file that is compiled in several ways is checked in the first."""
    sources: dict[Path, Source] = {}
    for folder in build_folders:
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            path = Path(entry["file"])
            if path.suffix == ".cc":
                words = shlex.split(entry["command"])
                sources.setdefault(path, Source(path, words[0], words[1 : words.index("-o")]))
    return sources


@functools.cache
def content_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def choose(sources: dict[Path, Source], selected: set[Path]) -> list[Source]:
    """The selected sources, and for each selected header that none of them includes, one that does."""
    chosen = [source for path, source in sources.items() if path in selected]
    headers = {path for path in selected if path.suffix == ".h"}
    for source in sorted(sources.values(), key=lambda source: source.path not in selected):
        if not headers:
            break
        if not headers.isdisjoint(source.inputs) and source.path not in selected:
            chosen.append(source)
        headers.difference_update(source.inputs)
    return chosen


def check(source: Source, program: str, version: str) -> str:
    """Returns the findings."""
    command = [program, "--quiet", str(source.path), "--", *source.flags, "-Wno-unknown-warning-option"]
    hashes = [f"{path} {content_hash(path)}" for path in source.inputs + source.settings()]
    description = "\n".join([version, *command, *hashes]).replace(str(ROOT), "")
    record = PASSES / hashlib.sha256(description.encode()).hexdigest()
    if source.inputs and record.exists():
        return ""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        return result.stdout or f"{source.path}: clang-tidy failed\n{result.stderr}"
    record.touch()
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", required=True)
    parser.add_argument("--jobs", type=int, required=True)
    parser.add_argument("--build", type=Path, action="append", required=True, help="a configured folder")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    sources = read_sources(arguments.build)
    selected = {file.resolve() for file in arguments.files}
    for path in sorted(selected - sources.keys()):
        if path.suffix == ".cc":
            print(f"{path.relative_to(ROOT)} is not checked, since nothing here compiles it")
    # The rest of the text names the processor.
    version = re.findall(
        r"version \S+", subprocess.check_output([arguments.program, "--version"], text=True)
    )[0]
    PASSES.mkdir(parents=True, exist_ok=True)

    task = functools.partial(check, program=arguments.program, version=version)
    seen: set[str] = set()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for findings in pool.map(task, choose(sources, selected)):
            # A finding in a header comes once from every source that includes it.
            for finding in re.split(r"^(?=\S+: error: )", findings, flags=re.MULTILINE):
                if finding and finding not in seen:
                    seen.add(finding)
                    print(finding, end="", flush=True)
    return 1 if seen else 0


if __name__ == "__main__":
    sys.exit(main())
