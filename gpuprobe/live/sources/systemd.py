"""A systemd unit and its journal, through `systemctl show` and `journalctl`."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpuprobe.live.sources.log_sources import LogSource, LogStream
from gpuprobe.util.errors import GpuprobeError

ANSWER_SECONDS = 10.0
_PROPERTIES = (
    "LoadState,ActiveState,SubState,Result,MainPID,InvocationID,ExecMainCode,ExecMainStatus,"
    "Restart,Job"
)
_NAME = re.compile(r"[\w:.@\\-]{1,255}", re.ASCII)  # Both programs would expand a pattern.
_EXITED = "1"  # CLD_EXITED; the other codes mean a signal.
_LINES_OF_A_FORGOTTEN_START = 10_000


@dataclass(frozen=True)
class UnitState:
    active: str
    result: str
    pid: int | None
    invocation: str
    exit_code: int | None
    start_is_due: bool
    restarts_on_failure: bool

    @property
    def has_ended(self) -> bool:
        return self.pid is None and (self.active != "activating" or self.exit_code is not None)


class Unit:
    def __init__(self, name: str, user: bool) -> None:
        if not _NAME.fullmatch(name) or name.startswith("-"):
            raise GpuprobeError(f"--unit {name}: not a unit name; give one such as vllm.service")
        self.name, self.user = name, user
        self._found = False

    def state(self) -> UnitState:
        if not self._found:
            self._find()
        shown = self._show()
        active, code = shown.get("ActiveState", ""), shown.get("ExecMainCode", "0")
        pid = _number(shown.get("MainPID")) or None
        exit_code = _number(shown.get("ExecMainStatus")) + (0 if code == _EXITED else 128)
        return UnitState(
            active=active,
            result=shown.get("Result", ""),
            pid=pid,
            invocation=shown.get("InvocationID", ""),
            exit_code=None if pid or code == "0" else exit_code,
            start_is_due=active == "activating" or _number(shown.get("Job")) > 0,
            restarts_on_failure=shown.get("Restart") in ("always", "on-failure")
            and active not in ("failed", "inactive"),
        )

    def _find(self) -> None:
        """Among the system's units, and then the user's."""
        problem = None
        for user in [True] if self.user else [False, True]:
            self.user = user
            try:
                if self._show().get("LoadState", "not-found") != "not-found":
                    self._found = True
                    return
                problem = problem or (
                    f"--unit {self.name}: there is no such unit; see `systemctl list-units --all`"
                )
            except GpuprobeError as error:
                problem = problem or str(error)
        raise GpuprobeError(problem)

    def _show(self) -> dict[str, str]:
        scope = ["--user"] if self.user else []
        try:
            result = subprocess.run(
                ["systemctl", *scope, "show", f"--property={_PROPERTIES}", "--", self.name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=ANSWER_SECONDS,
            )
        except OSError as error:
            cause = f"cannot run systemctl ({error.strerror})"
        except subprocess.TimeoutExpired:
            cause = f"systemctl gave no answer in {ANSWER_SECONDS:g} s"
        else:
            if result.returncode == 0:
                return dict(line.partition("=")[::2] for line in result.stdout.splitlines())
            cause = f"systemctl failed ({' '.join(result.stderr.split())[:200]})"
        raise GpuprobeError(f"--unit {self.name}: {cause}; give its log or --pid instead")


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0


class Journal(LogSource):
    """The lines of one start of a unit. Each run of journalctl takes up where the last ended."""

    def __init__(self, unit: Unit, invocation: str) -> None:
        self._command = [
            *("journalctl", "--no-pager", "--quiet", "--all", "--output=json"),
            f"--{'user-unit' if unit.user else 'unit'}={unit.name}",
            *([f"_SYSTEMD_INVOCATION_ID={invocation}"] if invocation else []),
        ]
        self._from = [] if invocation else [f"--lines={_LINES_OF_A_FORGOTTEN_START}"]
        self._reader: tuple[subprocess.Popen[bytes], LogStream] | None = None
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        self._held = b""
        self._heard = 0.0
        self.behind = True

    def pieces(self, until: float) -> Iterator[bytes | None]:
        try:
            _, stream = self._reader = self._reader or self._start()
        except OSError as error:
            self.problem, self.behind = f"Cannot run journalctl ({error.strerror}).", False
            return
        while True:
            for piece in filter(None, stream.pieces(until)):
                self._heard = time.monotonic()
                lines, end, self._held = (self._held + piece).rpartition(b"\n")
                self._note_place(lines.rpartition(b"\n")[2])
                yield lines + end
            if stream.ended or time.monotonic() > until:
                break
        goes_on = not stream.ended and time.monotonic() - self._heard < ANSWER_SECONDS
        # A large journal is slow to answer every time, even with nothing new.
        self.behind = goes_on and (self.behind or stream.behind)
        if not goes_on:
            self._stop()
            self.problem = self._problem(stream.ended)

    def _start(self) -> tuple[subprocess.Popen[bytes], LogStream]:
        self._complaints.seek(0)
        self._complaints.truncate()
        process = subprocess.Popen(
            [*self._command, *self._from],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
        )
        assert process.stdout
        self._held, self._heard = b"", time.monotonic()
        return process, LogStream(process.stdout.fileno())

    def _note_place(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            self._from = [f"--after-cursor={entry['__CURSOR']}"]
            self.written = int(entry["__REALTIME_TIMESTAMP"]) / 1e6

    def _problem(self, finished: bool) -> str | None:
        self._complaints.seek(0)
        if not finished:
            return f"journalctl gave no answer in {ANSWER_SECONDS:g} s."
        if complaint := " ".join(self._complaints.read(300).decode(errors="replace").split()):
            return f"journalctl says: {complaint}"
        if self.written is None:
            return (
                "The journal has no lines from this start. Either the server has written none "
                "yet, its output goes elsewhere, or you are not in the group systemd-journal."
            )
        return None

    def _stop(self) -> None:
        if self._reader:
            (process, _), self._reader = self._reader, None
            with process:
                process.kill()

    def close(self) -> None:
        self._stop()
        self._complaints.close()
