"""Runs the real binary under mpirun, on this machine or in two network namespaces that stand for machines."""

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from running_server import OFFLINE, PATIENCE, RunningServer, wait_until

MPIRUN = os.environ.get("KATYDID_MPIRUN", "mpirun")
ENVIRONMENT = OFFLINE | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# mpirun tells only the first status that is not 0.
NOTING_STATUS = (
    'trap : TERM; "$@"; status=$?; echo $status >"$0/${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"; exit $status'
)


def is_open_mpi():
    if shutil.which(MPIRUN) is None:
        pytest.skip(f"there is no {MPIRUN}")
    return "HYDRA" not in subprocess.run([MPIRUN, "--version"], capture_output=True, text=True).stdout


def sparing_survivors():
    """The flags that keep mpirun from killing the job when one process dies."""
    if not is_open_mpi():
        pytest.skip("MPICH's mpirun spares no process once one has died")
    return ["--enable-recovery"]


class Job:
    """`commands` has one for each process."""

    def __init__(self, folder, commands, mpirun_flags, stdin):
        self.folder, self.size = folder, len(commands)
        line = [MPIRUN, *(["--oversubscribe", "--bind-to", "none"] if is_open_mpi() else []), *mpirun_flags]
        for command in commands:
            line += ["-n", 1, "sh", "-c", NOTING_STATUS, folder, *command, ":"]
        (folder / "input").write_text(stdin)
        with (
            open(folder / "input") as source,
            open(folder / "output", "w") as out,
            open(folder / "log", "w") as log,
        ):
            self.process = subprocess.Popen(
                list(map(str, line[:-1])), stdin=source, stdout=out, stderr=log, env=ENVIRONMENT
            )

    def log(self):
        return (self.folder / "log").read_text()

    def output(self):
        return (self.folder / "output").read_text()

    def server(self):
        return RunningServer(self.process, self.folder / "log")

    def pid(self, index):
        return int(
            wait_until(lambda: re.search(rf"process {index} on \S+ \(pid (\d+)\)", self.log())).group(1)
        )

    def signal(self, index, number):
        os.kill(self.pid(index), number)

    def status(self, index):
        """Waits for one process to end. None if mpirun killed it outright."""
        file = self.folder / str(index)

        def noted():
            return file.read_text() if file.exists() else ""

        wait_until(lambda: noted() or self.process.poll() is not None)
        return int(noted()) if noted() else None

    def statuses(self):
        """Waits for the whole job."""
        self.process.wait(PATIENCE)
        return [self.status(index) for index in range(self.size)]

    def shut_down(self):
        self.signal(0, signal.SIGTERM)
        assert self.statuses() == [0] * self.size, self.log()
        assert self.process.returncode == 0, self.log()

    def end(self):
        for index, pid in re.findall(r"process (\d+) on \S+ \(pid (\d+)\)", self.log()):
            if self.process.poll() is None and not (self.folder / index).exists():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


@contextlib.contextmanager
def launching(commands, mpirun_flags=(), stdin=""):
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), commands, mpirun_flags, stdin)
        try:
            yield job
        finally:
            job.end()


class TwoMachines:
    """Namespaces that reach each other over a veth pair, and nothing else."""

    ADDRESSES = ("192.0.2.1", "192.0.2.2")

    def __init__(self, folder):
        self.names = [f"katydid-test-{os.getpid()}-{index}" for index in range(2)]
        # It stands in for ssh, and gives the second machine a name of its own.
        self.agent = folder / "agent"
        self.agent.write_text(
            f"#!/bin/sh\nshift\nexec ip netns exec {shlex.quote(self.names[1])} "
            'unshare --uts sh -c "hostname second; $*"\n'
        )
        self.agent.chmod(0o755)

    def ip(self, index, command):
        subprocess.run(["ip", "-n", self.names[index], *command.split()], check=True)

    def connect(self):
        self.ip(0, f"link add wire type veth peer name wire netns {self.names[1]}")
        for index, address in enumerate(self.ADDRESSES):
            for command in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                self.ip(index, command)

    def mpirun_flags(self, each):
        settings = {
            "plm_rsh_agent": self.agent,
            "pml": "ob1",
            "btl": "tcp,self",
            "btl_tcp_if_include": "wire",
        }
        flags = [
            "--host",
            ",".join(f"{address}:{each}" for address in self.ADDRESSES),
            "-x",
            "HF_HUB_OFFLINE",
        ]
        return flags + [word for name, value in settings.items() for word in ("--mca", name, value)]

    @staticmethod
    def bytes_received():
        return int(re.search(r"wire:\s*(\d+)", Path("/proc/thread-self/net/dev").read_text()).group(1))


def enter_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) != 0:
        raise OSError(ctypes.get_errno(), "setns")


@contextlib.contextmanager
def on_first_of_two_machines(folder):
    """Within it this thread, and whatever it starts, is in the first namespace."""
    if shutil.which("ip") is None or not is_open_mpi():
        pytest.skip("network namespaces need iproute2 and Open MPI")
    machines = TwoMachines(folder)
    with contextlib.ExitStack() as stack:
        for name in machines.names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
            if made.returncode != 0:
                pytest.skip(f"cannot make a network namespace: {made.stderr.strip()}")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        try:
            machines.connect()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot join two namespaces: {error}")
        stack.callback(enter_namespace, stack.enter_context(open("/proc/thread-self/ns/net")))
        enter_namespace(stack.enter_context(open(f"/run/netns/{machines.names[0]}")))
        yield machines
