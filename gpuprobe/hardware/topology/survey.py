"""Reads the topology in a process of its own, where a hung or crashing NVML harms nobody."""

import contextlib
import math
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpuprobe.model import manifest
from gpuprobe.model.topology import Topology
from gpuprobe.record.signals import ignore_the_commands_signals

NO_ANSWER = "no answer"
_MOST_SECONDS = 120
# From its start, so that only a command that ends at once waits for it.
_PARTING_SECONDS = 3


def _start(seconds: float, folder: Path | None = None) -> subprocess.Popen[bytes]:
    arguments = [str(math.ceil(seconds)), *([str(folder.resolve())] if folder else [])]
    sysfs = os.path.abspath(os.environ.get("GPUPROBE_SYSFS") or "/sys")
    return subprocess.Popen(
        [sys.executable, "-m", __name__, *arguments],
        env=os.environ | {"GPUPROBE_SYSFS": sysfs},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if folder else subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=Path(__file__).parents[3],  # The user's folder may hold modules of any name.
        start_new_session=True,
    )


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    # A process that is stuck in the driver does not die even of this.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


def survey(seconds: float) -> Topology:
    process, failure = _start(seconds + 1), None
    try:
        output = process.communicate(timeout=seconds)[0]
        if code := process.returncode:
            failure = f"signal {-code} ended its reader" if code < 0 else "its reader failed"
    except subprocess.TimeoutExpired as late:
        output, failure = late.stdout or b"", f"{NO_ANSWER} within {seconds:g} s"
    finally:
        _end(process)
    answers = output.split(b"\n")[:-1]
    for answer in reversed(answers):
        with contextlib.suppress(msgspec.DecodeError):  # NVML prints some of its complaints.
            topology = msgspec.json.decode(answer, type=Topology)
            if topology.nvml_error == NO_ANSWER:
                topology.nvml_error = failure or NO_ANSWER
            return topology
    return Topology(platform.node(), nvml_error=failure, sysfs_error=failure)


def add_to_manifest(folder: Path) -> subprocess.Popen[bytes] | None:
    """Returns at once. The process ends by itself."""
    try:
        return _start(_MOST_SECONDS, folder)
    except OSError:
        return None


@contextlib.contextmanager
def surveying(folder: Path, run: manifest.Manifest) -> Iterator[subprocess.Popen[bytes] | None]:
    """Afterwards `run` has the topology too, and nobody else writes the manifest."""
    process, deadline = add_to_manifest(folder), time.monotonic() + _PARTING_SECONDS
    try:
        yield process
        if process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
    finally:
        if process:
            _end(process)
        with contextlib.suppress(OSError):
            manifest.remove_drafts(folder)
            if saved := manifest.read_manifest(folder):
                run.topology = saved.topology


def _readings() -> Iterator[Topology]:
    """First without NVML, so that something is known should it never return."""
    from gpuprobe.hardware.topology.sysfs import add_sysfs

    def completed(topology: Topology) -> Topology:
        topology.host, topology.taken = platform.node(), manifest.now()
        return add_sysfs(topology)

    yield completed(Topology(nvml_error=NO_ANSWER))
    from gpuprobe.hardware.topology.nvml import read_nvml

    yield completed(read_nvml())


def _save(folder: Path, topology: Topology, started: str) -> None:
    run = manifest.read_manifest(folder)
    if run is None or run.started != started or run.ended:
        return
    # Several hosts may share `env`'s folder, and a login node may have made it.
    kept = run.topology
    is_renewal = (
        kept and kept.host == topology.host and (kept.nvml_error or not topology.nvml_error)
    )
    if kept is None or is_renewal or (topology.gpus and not kept.gpus):
        run.topology = topology
        manifest.write_manifest(folder, run)


def _main(seconds: str, folder: str | None = None) -> None:
    ignore_the_commands_signals()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(seconds))
    if folder is None:
        for topology in _readings():
            os.write(1, b"\n" + msgspec.json.encode(topology) + b"\n")
    elif run := manifest.read_manifest(Path(folder)):
        for topology in _readings():
            _save(Path(folder), topology, run.started)


if __name__ == "__main__":
    _main(*sys.argv[1:])
