"""Asks the processes of a live recording to time the same steps, from a number yet to come."""

import fcntl
import itertools
import math
import os
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Answer
from gpuprobe.readers.recording.sealed.process_file import intact_headers, read_bytes

REQUEST = ".timing-request"  # csrc/timing_request.cpp reads it
MOST_STEPS = 10_000
_TICK_SECONDS = 0.1
# By then every rank has looked at the file. It doubles if one was late all the same.
_NOTICE_SECONDS = 0.35
_PATIENCE_SECONDS = 3
_ACCEPTING = (Answer.ACCEPTED, Answer.DONE)


class Listener(NamedTuple):
    path: Path
    group: object  # Those that agree in this run each step together.


class RefusedError(Exception):
    def __init__(self, path: Path) -> None:
        self.path = path


def progress_of(path: Path) -> np.void | None:
    with suppress(OSError):
        if len(headers := intact_headers(read_bytes(path, layout.RING_OFFSET))):
            return headers[0]["progress"]
    return None


@dataclass
class TimingRequest:
    """Its methods raise TimeoutError at `deadline`, on the clock of `time.monotonic`."""

    folder: Path
    listeners: Sequence[Listener]
    deadline: float
    number: int = 0
    has_turn: bool = False
    is_unanswered: bool = False

    def __enter__(self) -> "TimingRequest":
        self._turn = os.open(self.folder, os.O_RDONLY)
        try:
            self.wait_until(self._takes_turn)
        except BaseException:
            os.close(self._turn)
            raise
        self.has_turn = True
        return self

    def _takes_turn(self) -> bool:
        """There is one request at a time."""
        # A file system that has no such locks is no reason to refuse.
        with suppress(OSError):
            try:
                fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def __exit__(self, *_: object) -> None:
        """A window that is still open closes as the next step begins."""
        with suppress(OSError):
            (self.folder / REQUEST).unlink()
        os.close(self._turn)

    def ask(self, steps: int, decode_steps: int = 0, is_idle: bool = False) -> None:
        """For so many steps, or fewer once `decode_steps` have followed the first."""
        for attempt in itertools.count():
            starts = self._starts(0 if is_idle and not attempt else _NOTICE_SECONDS * 2**attempt)
            self.number = 1 + secrets.randbelow(2**32 - 1)
            lines = [f"{self.number} {min(max(steps, 1), MOST_STEPS)} {decode_steps}"]
            lines += (f"{path.stem} 0 {start}" for path, start in starts.items())
            draft = self.folder / f"{REQUEST}-{self.number}"
            try:
                draft.write_text("\n".join(lines) + "\n")
                draft.chmod(0o644)  # The server may be another user's. The folder keeps it private.
                draft.replace(self.folder / REQUEST)
            finally:
                draft.unlink(missing_ok=True)
            self.is_unanswered = True
            self.wait_until(lambda: len(self.answers()) == len(self.listeners))
            self.is_unanswered = False
            answers = {path: Answer(seen["answer"]) for path, seen in self.answers().items()}
            if refusing := [path for path in answers if answers[path] == Answer.REFUSED]:
                raise RefusedError(refusing[0])
            if all(answer in _ACCEPTING for answer in answers.values()):
                return

    def answers(self) -> dict[Path, np.void]:
        found = self._progress()
        return {path: seen for path, seen in found.items() if seen["request"] == self.number}

    def _progress(self) -> dict[Path, np.void]:
        found = {listener.path: progress_of(listener.path) for listener in self.listeners}
        return {path: seen for path, seen in found.items() if seen is not None}

    def _starts(self, notice_seconds: float) -> dict[Path, int]:
        before, began = self._progress(), time.monotonic()
        time.sleep((3 if notice_seconds else 1.5) * _TICK_SECONDS)
        counts = {path: int(seen["working_steps"]) for path, seen in self._progress().items()}
        gained = (
            counts[path] - int(before[path]["working_steps"]) for path in counts & before.keys()
        )
        rate = max(gained, default=0) / (time.monotonic() - began)
        notice = math.ceil(rate * (notice_seconds + _TICK_SECONDS)) if notice_seconds else 0
        groups: dict[object, list[Path]] = defaultdict(list)
        for path, group in self.listeners:
            groups[group].append(path)
        return _common_starts(list(groups.values()), counts, notice)

    def wait_until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            if time.monotonic() > self.deadline:
                raise TimeoutError
            time.sleep(_TICK_SECONDS / 5)


def _common_starts(
    groups: Sequence[Sequence[Path]], counts: Mapping[Path, int], notice: int
) -> dict[Path, int]:
    """Groups that have come about equally far may be stages or replicas that keep pace."""
    reached = [(max(counts.get(path, 0) for path in group), group) for group in groups]
    starts: dict[Path, int] = {}
    leader = math.inf
    for count, group in sorted(reached, key=lambda pair: -pair[0]):
        leader = leader if leader - count <= notice else count
        starts |= dict.fromkeys(group, int(leader) + notice)
    return starts


@contextmanager
def timing_requested(folder: Path, listeners: Sequence[Listener], steps: int) -> Iterator[None]:
    """For a server that is idle on entering and on leaving: it times the steps in between."""
    request = TimingRequest(folder, listeners, time.monotonic() + _PATIENCE_SECONDS)
    with ExitStack() as stack:
        try:
            stack.enter_context(request).ask(steps, is_idle=True)
        except (TimeoutError, RefusedError):
            pass  # The recording says why a rank times nothing.
        except OSError as error:
            print(f"gpuprobe: cannot ask for timed steps: {error}", file=sys.stderr)
        yield
    request.deadline = time.monotonic() + _PATIENCE_SECONDS
    with suppress(TimeoutError):
        request.wait_until(lambda: not request.answers())
    # A step that was launched ahead may still be running. Its records are flushed, and then stored.
    time.sleep(3 * _TICK_SECONDS)
