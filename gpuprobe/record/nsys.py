"""Runs the command under Nsight Systems, and leaves its export in the run folder."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuprobe.model.manifest import NSYS_EXPORT, NSYS_LOG, NSYS_REPORT
from gpuprobe.record.environment import INJECTION_VARIABLES, under_nsys
from gpuprobe.record.launcher import Launch, Streams
from gpuprobe.record.nsys_privacy import (
    SHIM,
    open_library,
    remove_environments,
    variables_for_nsys,
    write_plan,
)
from gpuprobe.record.signals import STOPPING
from gpuprobe.util.errors import GpuprobeError

# scripts/nsys/ gives the same flags, and a test keeps the two alike.
PROFILE_FLAGS = (
    "--trace=cuda,nvtx",
    "--cuda-graph-trace=node",
    "--trace-fork-before-exec=true",
    "--sample=none",
    "--cpuctxsw=none",
    "--kill=none",
    "--wait=primary",
)
EXPORT_FLAGS = ("--type=sqlite", "--include-json=true")
_STEP_BOUNDS = (
    "--capture-range=nvtx",
    "--nvtx-capture=capture@gpuprobe",
    "--capture-range-end=stop",
)
_PATIENCE_SECONDS = 600
# When its temporary folder fills, nsys crashes the process that it traces.
_FEWEST_FREE_BYTES = 512 << 20
_SECONDS_BETWEEN_STOPS = 2


class Bounds(NamedTuple):
    skip: int
    steps: int  # 0: the whole run


def nsys_command() -> str:
    return os.environ.get("GPUPROBE_NSYS") or "nsys"


def find_nsys() -> str:
    if under_nsys(os.environ):
        raise GpuprobeError("--nsys: this already runs under nsys; drop the flag or the outer nsys")
    if found := shutil.which(nsys_command()):
        return found
    raise GpuprobeError(
        f"--nsys: {nsys_command()} was not found; install Nsight Systems and put nsys on PATH, "
        "or set GPUPROBE_NSYS to it"
    )


def _crowded_temporary_folder(needed: int) -> str | None:
    folder = os.environ.get("NSYS_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    try:
        return folder if shutil.disk_usage(folder).free < needed else None
    except OSError:
        return None


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in b"ZX"
    except OSError:
        return False


def _take_signal(numbers: Collection[int]) -> int | None:
    # Python's sigtimedwait can make up a signal if Ctrl-Z outlasts its timeout, so give it none.
    received = signal.sigtimedwait(numbers, 0)
    if received is None:
        time.sleep(0.05)
    return received.si_signo if received else None


class NsysLaunch(Launch):
    """nsys gives the command a session of its own, so every signal reaches it through us."""

    def __init__(self, nsys: str, folder: Path, bounds: Bounds, say: Callable[[str], None]) -> None:
        if crowded := _crowded_temporary_folder(2 * _FEWEST_FREE_BYTES):
            raise GpuprobeError(
                f"--nsys: {crowded} has under 1 GiB free, and nsys crashes the server if it "
                "fills; set TMPDIR to a folder with more room"
            )
        self._nsys, self._folder, self._bounds, self._say = nsys, folder.resolve(), bounds, say
        self._library = open_library()
        self._report = self._folder / NSYS_REPORT
        self._draft = self._report.with_name(".export.sqlite")
        self._session = f"gpuprobe-{os.getpid()}-{time.time_ns()}"
        self._export: subprocess.Popen[bytes] | None = None
        self._export_is_over = self._stopping = self._orphaned = False
        self._early_stop: subprocess.Popen[bytes] | None = None
        self._next_early_stop = 0.0

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], streams: Streams
    ) -> subprocess.Popen[bytes]:
        self._report.parent.mkdir(mode=0o700)
        variables = {k: v for k, v in environment.items() if k not in INJECTION_VARIABLES}
        variables["GPUPROBE_NSYS_SKIP"], variables["GPUPROBE_NSYS_STEPS"] = map(str, self._bounds)
        self._variables = variables_for_nsys(variables, self._library)
        outputs = streams.stdout, streams.stderr
        self._plan = write_plan(command, variables, self._variables, outputs)
        self._streams = streams
        self._profile = self._run(
            *("profile", *PROFILE_FLAGS, *(_STEP_BOUNDS if self._bounds.steps else ())),
            f"--session-new={self._session}",
            f"--output={str(self._report).replace('%', '%%')}",
            *(*SHIM, str(self._plan)),
            is_the_command=True,
        )
        return self._profile

    def _run(self, *arguments: str, is_the_command: bool = False) -> subprocess.Popen[bytes]:
        with (self._folder / NSYS_LOG).open("ab") as log:
            return subprocess.Popen(
                [self._nsys, *arguments],
                env=self._variables,
                stdin=None if is_the_command else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                close_fds=not is_the_command,
                start_new_session=True,
                preexec_fn=self._streams.restore_signals,
            )

    def _command_pid(self) -> int | None:
        _, _, pid = os.pread(self._plan, os.fstat(self._plan).st_size, 0).partition(b"\n")
        return int(pid) if pid else None

    def _has_marker(self, name: str) -> bool:
        """csrc/nsys_capture.cpp makes them."""
        return self._report.with_name(name).exists()

    def is_running(self, child: subprocess.Popen[bytes]) -> bool:
        if child.poll() is None:
            return True
        pid = self._command_pid()
        alive = pid is not None and _is_alive(pid)
        if alive and not self._orphaned:
            self._orphaned = True
            self._say(
                "nsys has died but the command is still running; the exit code will be nsys's"
            )
        return alive

    def next_signal(self, awaited: Collection[int]) -> int:
        while not (number := _take_signal(awaited)):
            if not self.is_running(self._profile):
                return signal.SIGCHLD
            stopped_early = self._early_stop is not None and self._early_stop.poll() == 0
            if stopped_early or self._has_marker(".ended"):
                self._advance_export()
            elif not self._has_marker(".ending"):
                self._stop_if_room_is_short()
        return number

    def _stop_if_room_is_short(self) -> None:
        """Again and again, since a capture that has not begun cannot be stopped."""
        under_way = self._early_stop is not None and self._early_stop.poll() is None
        if under_way or time.monotonic() < self._next_early_stop:
            return
        if crowded := _crowded_temporary_folder(_FEWEST_FREE_BYTES):
            if self._early_stop is None:
                self._say(f"{crowded} is nearly full, so the nsys capture is being ended early")
            self._early_stop = self._run("stop", f"--session={self._session}")
            self._next_early_stop = time.monotonic() + _SECONDS_BETWEEN_STOPS

    def forward(self, child: subprocess.Popen[bytes], number: int, to_group: bool) -> None:
        if number in STOPPING and not self._stopping and not self._export_is_over:
            self._stopping = True
            self._say("finishing the nsys capture first; signal again to stop at once")
            if self._end_capture():
                self._wait_for(self._advance_export)
        pid = self._command_pid()
        if pid is None and number in STOPPING:
            child.send_signal(number)
        elif pid and self.is_running(child):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpgid(pid), number) if to_group else os.kill(pid, number)

    def finish(self) -> None:
        if self._command_pid() is None:
            raise GpuprobeError(f"nsys did not start the command; see {self._folder / NSYS_LOG}")
        self._wait_for(self._advance_export)

    def _end_capture(self) -> bool:
        if self._has_marker(".ending"):
            return self._wait_for(
                lambda: self._has_marker(".ended") or self._profile.poll() is not None
            )
        stop = self._early_stop
        if stop is None or stop.poll():
            stop = self._run("stop", f"--session={self._session}")
        return self._wait_for(lambda: stop.poll() is not None)

    def _advance_export(self) -> bool:
        """Returns whether there is nothing more to wait for."""
        if self._export is None and self._report.exists():
            output = f"--output={self._draft}"
            self._export = self._run("export", *EXPORT_FLAGS, output, str(self._report))
        if self._export is None or self._export_is_over:
            return True
        if self._export.poll() is None:
            return False
        self._export_is_over = True
        if self._export.returncode == 0 and self._draft.exists():
            self._keep_export()
        else:
            self._say(f"nsys could not export its report; see {self._folder / NSYS_LOG}")
        return True

    def _keep_export(self) -> None:
        try:
            if remove_environments(self._draft):
                self._report.unlink()
                self._say(
                    "this nsys version stores environment variables, which may hold secrets, so "
                    f"they were removed from its export and {self._report.name} was deleted"
                )
        except sqlite3.Error as error:
            self._say(f"nsys's files could not be checked for secrets ({error}); do not share them")
        self._draft.replace(self._folder / NSYS_EXPORT)
        self._say(f"the nsys capture is in {self._folder / NSYS_EXPORT}")

    def _wait_for(self, is_done: Callable[[], bool]) -> bool:
        """False if a signal, or the time limit, cut the wait short."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_done():
            if _take_signal(STOPPING) or time.monotonic() > deadline:
                return False
        return True
