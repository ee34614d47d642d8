"""Passes the command's output on to where it was going, and then a copy to the saver.

This is a process of its own, with the standard library alone. It never waits for the saver. If it
is killed, `record` or its keeper starts another, and meanwhile the output waits in its pipe.
"""

import contextlib
import fcntl
import mmap
import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from threading import Condition, Thread

from gpuprobe.record import vault
from gpuprobe.record.frames import SHORTENED, framed, log_note
from gpuprobe.record.keeper import Keeper
from gpuprobe.record.relay_plan import FLAG_BYTES, PACKAGE_PARENT, Plan
from gpuprobe.record.signals import ignore_the_commands_signals

LONGEST_LINE = 1 << 20
_BATCH_BYTES = 256 << 10
_FIRST_BYTES, _NEWEST_BYTES = 8 << 20, 24 << 20
_REST_SECONDS = 1
_LAST_TRIES = 2


class WholeLines:
    """A read may end in the middle of a secret, so only whole lines can be masked."""

    def __init__(self, take: Callable[[bytes], None], is_within_a_line: bool = False) -> None:
        self._take, self._held = take, bytearray()
        self._is_skipping = is_within_a_line

    def add(self, data: bytes) -> None:
        if self._is_skipping:
            ends = [at for at in map(data.find, (b"\n", b"\r")) if at >= 0]
            if not ends:
                return
            self._is_skipping, data = False, data[min(ends) + 1 :]
        if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            self._take(bytes(self._held) + data[:end])
            self._held.clear()
        self._held += data[end:]
        if len(self._held) > LONGEST_LINE:
            self._take(bytes(self._held[:LONGEST_LINE]) + SHORTENED)
            self._held.clear()
            self._is_skipping = True

    def finish(self) -> None:
        if self._held:
            self._take(bytes(self._held))


class Backlog:
    """What the saver has yet to take. In a flood it keeps the start and the newest part."""

    def __init__(self) -> None:
        self._first: deque[bytearray] = deque()
        self._newest: deque[bytearray] = deque()
        self._added = self._newest_bytes = self._dropped = 0
        self._changed = Condition()
        self.is_closed = False

    def add(self, lines: bytes) -> None:
        with self._changed:
            batches = self._first if self._added < _FIRST_BYTES else self._newest
            if not batches or len(batches[-1]) >= _BATCH_BYTES:
                batches.append(bytearray())
            batches[-1] += lines
            self._added += len(lines)
            self._newest_bytes += len(lines) if batches is self._newest else 0
            while self._newest_bytes > _NEWEST_BYTES:
                self._dropped += len(self._pop_newest())
            self._changed.notify()

    def _pop_newest(self) -> bytearray:
        self._newest_bytes -= len(self._newest[0])
        return self._newest.popleft()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify()

    def take(self, seconds: float) -> bytes | None:
        """Empty if nothing came in that time, and None once nothing more can."""
        with self._changed:
            self._changed.wait_for(lambda: self._first or self._newest or self.is_closed, seconds)
            if self._first:
                return bytes(self._first.popleft())
            if dropped := self._dropped:
                self._dropped = 0
                note = log_note(f"{dropped:,} bytes are left out here: they came too fast to save")
                return note + self._pop_newest()
            if self._newest:
                return bytes(self._pop_newest())
            return None if self.is_closed else b""


def _start_saver(stored: int, plan: Plan) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", "gpuprobe.live.log_saver", str(stored)],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[stored, plan.folder],
        cwd=PACKAGE_PARENT,  # The user's folder may hold modules of any name.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )


def _feed_savers(stored: int, plan: Plan, backlog: Backlog) -> None:
    """Starts another whenever one dies, until the output ends."""
    lines: bytes | None = b""
    last_tries = _LAST_TRIES
    while lines is not None and last_tries:
        last_tries -= backlog.is_closed
        with contextlib.suppress(OSError), _start_saver(stored, plan) as saver:
            assert saver.stdin
            while lines is not None and saver.poll() is None:
                if lines:
                    write_all(saver.stdin.fileno(), framed(lines))
                lines = backlog.take(_REST_SECONDS)
        if lines is not None:
            time.sleep(0 if backlog.is_closed else _REST_SECONDS)


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            _wait_for(descriptor, select.POLLOUT)


def _wait_for(descriptor: int, event: int) -> None:
    poll = select.poll()
    poll.register(descriptor, event)
    poll.poll()


def _copy(route: tuple[int, int], backlog: Backlog, flags: mmap.mmap, index: int) -> None:
    held_in, destination = route
    if (source := vault.borrow(held_in)) is None:
        return
    # The rest of a line that an earlier relay began may be the rest of a secret.
    lines = WholeLines(backlog.add, is_within_a_line=bool(flags[index]))
    while True:
        _wait_for(source, select.POLLIN)
        flags[index] = True
        try:
            data = os.read(source, 1 << 16)
        except OSError:  # A pseudo-terminal fails, and does not end, when its last writer has gone.
            data = b""
        if not data:
            lines.finish()
            break
        flags[index] = not data.endswith((b"\n", b"\r"))
        try:
            write_all(destination, data)
        except BrokenPipeError:
            break  # The command gets the broken pipe that it would have got without us.
        except OSError:
            pass
        finally:
            lines.add(data)
    vault.empty(held_in)
    os.close(source)


def main(stored: int, waits: bool) -> None:
    ignore_the_commands_signals()
    try:
        fcntl.lockf(stored, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        return
    plan, backlog, flags = Plan.load(stored), Backlog(), mmap.mmap(stored, FLAG_BYTES)
    if all(vault.is_empty(held_in) for held_in, _ in plan.routes):
        return
    keeper = Keeper(stored, plan)
    copiers = [
        Thread(target=_copy, args=(route, backlog, flags, index))
        for index, route in enumerate(plan.routes)
    ]
    feeder = Thread(target=_feed_savers, args=(stored, plan, backlog))
    for thread in (*copiers, feeder):
        thread.start()
    for thread in copiers:
        thread.join()
    keeper.dismiss()
    backlog.close()
    feeder.join()
