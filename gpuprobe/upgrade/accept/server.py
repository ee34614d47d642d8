"""Starts a server under `gpuprobe record`, waits for it, and stops all that it started."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from gpuprobe.live.phase.stalls import Patience
from gpuprobe.live.polling import READY, STALLED, TIMED_OUT, look_once, looks, outcome_of
from gpuprobe.live.status import Status
from gpuprobe.live.watcher import Watcher
from gpuprobe.model.phases import ENDED_PHASES
from gpuprobe.upgrade.accept.address import Address, find_address

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 30
_CLOSING_SECONDS = 5  # for `record` to note the exit code, and for the killed to go
_DYING_SECONDS = 3
_POLL_SECONDS = 0.05
# Unlike -m, this does not take a folder named gpuprobe in the working directory for the package.
_RUN_GPUPROBE = "import sys; sys.path[0] = sys.argv.pop(1); from gpuprobe.cli import main; main()"


class StartError(Exception):
    pass


class Server:
    def __init__(self, command: Sequence[str], folder: Path, show_output: bool) -> None:
        self._folder = folder
        self._us = psutil.Process()
        self._inherited = set(self._us.children())  # as the tee of `> >(tee log)`
        prctl = ctypes.CDLL(None).prctl
        # Orphans then become our children, even those that left the session.
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        output = sys.stderr.fileno() if show_output else subprocess.DEVNULL
        gpuprobe = [sys.executable, "-c", _RUN_GPUPROBE, str(Path(__file__).parents[3])]
        self.began = time.monotonic()
        self._record = subprocess.Popen(
            [*gpuprobe, "record", f"--output={folder}", "--", *command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is ours to handle.
            # Should we be killed outright, `record` passes this on.
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0),
        )

    def wait(self, seconds: float, patience: Patience, show: Callable[[Status], None]) -> Address:
        watcher = Watcher.of_path(self._folder, patience)
        address = None

        def with_address(status: Status) -> Status:
            nonlocal address
            if status.phase not in ENDED_PHASES and self._record.poll() is not None:
                status.phase, status.takes_requests = "failed", False
                status.summary = f"It exited with code {self._record.returncode}."
            elif status.takes_requests or (status.alive and status.engine is None):
                # Of a server that is no engine we know, the open port is all the sign there is.
                address = find_address([p.pid for p in self._living()], watcher.announced_port)
                status.takes_requests = address is not None
            show(status)
            return status

        with looks(watcher, seconds) as statuses:
            outcome, status = outcome_of(map(with_address, statuses))
        if outcome == READY and address:
            if address.is_shared:
                raise StartError(f"another process also listens at {address.url}; change --port")
            return address
        if outcome == TIMED_OUT:
            how = f"was not taking requests after {seconds:g} s (--start-timeout)"
        else:
            how = "stalled during start-up" if outcome == STALLED else "exited during start-up"
        raise StartError(f"the server {how}: {status.summary.rstrip('.')}")

    def stop(self, is_impatient: Callable[[], bool]) -> list[int]:
        """Returns the pids that not even SIGKILL ended, as happens inside a hung driver."""
        if self._record.poll() is None:
            self._record.terminate()
            _wait(lambda: self._record.poll() is not None or is_impatient(), _GRACE_SECONDS)
        if self._record.poll() is None:
            self._kill(spared=self._record.pid)
            _wait(lambda: self._record.poll() is not None, _CLOSING_SECONDS)
        _wait(lambda: not self._kill(), _CLOSING_SECONDS)
        self._record.poll()
        for orphan in set(self._us.children()) - self._inherited:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(orphan.pid, os.WNOHANG)
        return [process.pid for process in self._living()]

    def _living(self) -> list[psutil.Process]:
        found = []
        for child in set(self._us.children()) - self._inherited:
            with contextlib.suppress(psutil.Error):
                found += [child, *child.children(recursive=True)]
        return [process for process in found if _is_alive(process)]

    def _kill(self, spared: int | None = None) -> bool:
        """Whether there was any to kill."""
        doomed = [process for process in self._living() if process.pid != spared]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return bool(doomed)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def status_of(folder: Path, patience: Patience) -> Status:
    with contextlib.closing(Watcher.of_path(folder, patience)) as watcher:
        return look_once(watcher)


def trouble_in(folder: Path, patience: Patience) -> Status | None:
    """If the server has ended or stalled. Its connections break a moment before its end shows."""
    deadline = time.monotonic() + _DYING_SECONDS
    while (status := status_of(folder, patience)).phase != "stalled":
        if status.exit_code is not None or time.monotonic() > deadline:
            return status if status.phase in ENDED_PHASES else None
        time.sleep(_POLL_SECONDS)
    return status
