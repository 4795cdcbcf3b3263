"""Starts either side's server."""

import contextlib
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

QUANTIZATION = {16: [], 8: ["--quantization", "int8"], 4: ["--quantization", "int4"]}
PEER_KINDS = {16: ["F16", "BF16"], 8: ["Q8_0"], 4: ["Q4_0"]}


@dataclass
class Server:
    url: str
    pid: int
    log: str  # up to its readiness

    def peak_mebibytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log
        )
        try:
            while True:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"{url}/health", timeout=10).close()
                    break
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} ended:\n{Path(log.name).read_text(errors='replace')}")
                time.sleep(0.1)
            yield Server(url, process.pid, Path(log.name).read_text(errors="replace"))
        finally:
            process.kill()
            process.wait()


def our_command(katydid: str, folder: Path, bits: int, threads: int, cache_tokens: int) -> list[str]:
    sizes = ["--threads", str(threads), "--max-total-tokens", str(cache_tokens)]
    return [katydid, "serve", str(folder), "--device", "cpu", *sizes, *QUANTIZATION[bits]]


def peer_command(program: list[str], file: Path, threads: int, cache_tokens: int, slots: int) -> list[str]:
    """With a mapped file, or copies of old prompts, it would seem to need more memory than it does."""
    sizes = ["--threads", str(threads), "--ctx-size", str(cache_tokens), "--parallel", str(slots)]
    return [*program, "--model", str(file), *sizes, "--no-mmap", "--cache-ram", "0"]
