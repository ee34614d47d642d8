"""Starts the launcher, hands it jobs, and sees that no process outlives gpuprobe."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from gpuprobe.hardware.allreduce.result import BenchmarkGpu, Variables
from gpuprobe.hardware.allreduce.worker import entry
from gpuprobe.hardware.allreduce.worker.launcher import DYING_SECONDS
from gpuprobe.hardware.harness.runner import RunError, unrecorded_environment
from gpuprobe.model.floor import Mode
from gpuprobe.util.errors import GpuprobeError

# The first import of torch from a network disk can take minutes.
_IMPORT_SECONDS = 300
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
# These make each call wait on the host, which no graph can hold.
_BLOCKING = (
    *("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"),
    *("TORCH_DISTRIBUTED_DEBUG", "CUDA_LAUNCH_BLOCKING"),
)


class Torchrun(NamedTuple):
    rank: int
    world_size: int
    local_rank: int

    @classmethod
    def find(cls) -> "Torchrun | None":
        if not all(os.environ.get(name) for name in _TORCHRUN):
            return None
        values = [os.environ[name] for name in _TORCHRUN[:3]]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            raise GpuprobeError(
                f"RANK, WORLD_SIZE and LOCAL_RANK are {', '.join(values)}, which is not a valid "
                "rank; start this under torchrun, or unset them"
            )
        return cls(*map(int, values))


class Probe(msgspec.Struct):
    no_cuda: str | None = None
    no_gpu: str | None = None
    nccl: str | None = None
    visible: int = 0
    synthetic: bool = False
    gpus: list[BenchmarkGpu] = []


class Measured(msgspec.Struct):
    bytes: int
    mode: Mode
    calls: int
    samples_ns: list[float]
    host_ns: float


class Ending(msgspec.Struct):
    """How one rank ended."""

    rank: int
    host: str
    exit_code: int | None  # null if it had to be killed
    survivor: int | None  # its pid, if even that did not end it
    stage: str
    still_seconds: float  # since it last made progress
    error: str | None = None
    wrong_sums: str | None = None
    probe: Probe | None = None
    measured: list[Measured] = []


def rank_environment(torchrun: Torchrun | None, changes: Variables) -> dict[str, str]:
    changed = {**unrecorded_environment(), **changes}
    environment = {k: v for k, v in changed.items() if v is not None and k not in _BLOCKING}
    if torchrun:
        return environment
    environment.pop("NCCL_COMM_ID", None)
    return environment | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class Launcher:
    def __init__(self, channel: socket.socket, folder: Path, torchrun: Torchrun | None) -> None:
        self._channel, self._replies = channel, channel.makefile("rb")
        self.folder, self.torchrun = folder, torchrun

    def start(self, seconds: float, plan: Any) -> dict[str, Any]:
        """Under torchrun, `agreed` says whether every rank gave the same plan."""
        job = self._job("start", "start", 1, max(seconds, 60)) | {"plan": plan}
        return self._ask(job, _IMPORT_SECONDS)

    def run(
        self, name: str, task: str, ranks: int, seconds: float, variables: Variables, **rest: Any
    ) -> list[Ending]:
        (self.folder / name).mkdir()
        job = self._job(name, task, ranks, seconds) | {"variables": variables} | rest
        return msgspec.convert(self._ask(job)["endings"], list[Ending])

    def _job(self, name: str, task: str, ranks: int, seconds: float) -> dict[str, Any]:
        own = self.torchrun
        return {
            "name": name,
            "task": task,
            "folder": str(self.folder / name),
            "seconds": seconds,
            "torchrun": own is not None,
            "world_size": own.world_size if own else ranks,
            "ranks": [(own.rank, own.local_rank)] if own else [(n, n) for n in range(ranks)],
        }

    def _ask(self, job: dict[str, Any], extra_seconds: float = 0) -> dict[str, Any]:
        # Its own limits come first: the job's, and then that of the wait for the other nodes.
        self._channel.settimeout(2 * job["seconds"] + 4 * DYING_SECONDS + extra_seconds)
        try:
            self._channel.sendall(json.dumps(job).encode() + b"\n")
            line = self._replies.readline()
        except TimeoutError:
            raise RunError("it stopped answering") from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise RunError("it ended with no answer")
        if "error" in (reply := json.loads(line)):
            raise RunError(reply["error"])
        return reply


@contextlib.contextmanager
def launched(
    python: str, folder: Path, torchrun: Torchrun | None, environment: dict[str, str]
) -> Iterator[Launcher]:
    ours, theirs = socket.socketpair()
    lifeline, held = os.pipe()
    with ours, open(held, "wb"):
        with theirs, open(lifeline, "rb"), (folder / "launcher.log").open("wb") as log:
            try:
                process = subprocess.Popen(
                    [python, entry.__file__, str(theirs.fileno())],
                    env=environment | {"PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=(theirs.fileno(), lifeline),
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(error.strerror) from error
            _kill_group_on_close(lifeline, process.pid)
        try:
            yield Launcher(ours, folder, torchrun)
        finally:
            _end_group(process)


def _kill_group_on_close(lifeline: int, group: int) -> None:
    """The kernel does it when our end of the pipe closes, so even if gpuprobe gets SIGKILL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _end_group(process: "subprocess.Popen[bytes]") -> None:
    ranks = []
    with contextlib.suppress(psutil.Error):
        ranks = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(5)
    # So that the GPUs are free when the command returns.
    psutil.wait_procs(ranks, timeout=3)
