"""Starts the real binary on a free loopback port. Needs only the standard library."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

PATIENCE = 300
OFFLINE = {**os.environ, "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


class Endpoint:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None, method=None):
        """A connection on which the request has been sent. A body that is not bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def request(self, *arguments, **options):
        """The response, with its body in `text`."""
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None):
        response = self.request(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)


class RunningServer(Endpoint):
    def __init__(self, process, log_file):
        self.process = process
        self.log_file = log_file
        super().__init__(int(wait_until(self._announcement).group(1)))

    def _announcement(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"serving .* at http://[\d.]+:(\d+)\n", self.log())

    def log(self):
        return self.log_file.read_text()

    def metric(self, name):
        return float(re.search(rf"^sglang:{name}{{.*}} (\S+)$", self.request("/metrics").text, re.M).group(1))


@contextlib.contextmanager
def serving(binary, *arguments, status=0):
    """`status` is what it must exit with, or None for any."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "log", "w") as log:
        command = [binary, "serve", *map(str, arguments), "--port", "0"]
        with subprocess.Popen(command, stderr=log, env=OFFLINE) as process:
            try:
                server = RunningServer(process, Path(log.name))
                yield server
                process.terminate()
                assert status in (process.wait(PATIENCE), None), server.log()
            finally:
                process.kill()


def assert_fails_naming(result, name):
    assert result.returncode in (1, 2), result
    assert result.stdout == "", result
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("katydid: ")]
    assert name in message, message
    assert result.stderr.endswith(message + "\n"), result
