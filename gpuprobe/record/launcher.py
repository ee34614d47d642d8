"""Runs the command as if we were not there: same terminal, signals and exit code."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from gpuprobe.model.manifest import UNRECORDED
from gpuprobe.record.output import OutputCopy
from gpuprobe.record.signals import FORWARDED, STOPPING, ignore_the_commands_signals
from gpuprobe.record.unrecorded import UnrecordedProcesses
from gpuprobe.util.errors import CommandNotRunError

_WITNESS_SECONDS = 0.1


class Streams(NamedTuple):
    stdout: int
    stderr: int
    restore_signals: Callable[[], object]  # for a child to call before it runs


class Launch:
    """Starts the command as our own child. A subclass puts a tool in between."""

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], streams: Streams
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            env=environment,
            stdout=streams.stdout,
            stderr=streams.stderr,
            close_fds=False,
            preexec_fn=streams.restore_signals,
        )

    def is_running(self, child: subprocess.Popen[bytes]) -> bool:
        return child.poll() is None

    def forward(self, child: subprocess.Popen[bytes], number: int, to_group: bool) -> None:
        if not to_group or os.getpgid(child.pid) != os.getpgrp():
            child.send_signal(number)

    def next_signal(self, awaited: Collection[int]) -> int:
        return signal.sigwait(awaited)

    def finish(self) -> None:
        """Called once the command has ended."""


class _Witness:
    """An idle member of our process group. It dies of any signal sent to the whole group.

    The command shares the group, so that the terminal and job control reach it directly. Such a
    signal must not be forwarded as well: to many servers a second Ctrl-C means "quit at once".
    """

    def __init__(self, mask: Collection[int]) -> None:
        def prepare() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        self._process = None
        with contextlib.suppress(OSError):  # With no witness, every signal is forwarded.
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, preexec_fn=prepare
            )

    def also_received(self, number: int) -> bool:
        try:
            return self._process is not None and self._process.wait(_WITNESS_SECONDS) == -number
        except subprocess.TimeoutExpired:
            return False

    @property
    def was_killed(self) -> bool:
        return self._process is not None and self._process.poll() == -signal.SIGKILL

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def check_runnable(program: str) -> None:
    """Before anything is changed for its sake."""
    if not shutil.which(program):
        is_there = os.sep in program and os.path.exists(program)
        code = errno.EACCES if is_there else errno.ENOENT
        raise CommandNotRunError(program, OSError(code, os.strerror(code)))


def run_unrecorded(command: Sequence[str], folder: Path) -> NoReturn:
    """The command takes our place, with a variable by which `status` finds it."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python has ignored these.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), os.environ | {UNRECORDED: os.path.realpath(folder)})
    except OSError as error:
        raise CommandNotRunError(command[0], error) from error


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    output: OutputCopy,
    launch: Launch,
    helpers: Collection[subprocess.Popen[bytes]],
    unrecorded: UnrecordedProcesses,
) -> int:
    """Returns the command's exit code, or 128+N if signal N ended it.

    Signals are blocked and waited for, so the process must have one thread: import numpy later.
    They stay blocked, so that none replaces the exit code, except within `interruptible`.
    """
    # A signal that we were told to ignore, as by nohup, stays ignored for the command too.
    forwarded = {number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    awaited = forwarded | {signal.SIGCHLD, signal.SIGWINCH, signal.SIGIO}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, the exit code would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        environment = {**environment, **unrecorded.listen()}
        restore = partial(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        try:
            child = launch.start(
                command, environment, Streams(output.stdout, output.stderr, restore)
            )
        except OSError as error:
            raise CommandNotRunError(command[0], error) from error
        witness = _Witness(mask)
        while launch.is_running(child):
            for helper in helpers:
                helper.poll()  # One that has ended would stay a zombie as long as the server runs.
            output.keep_flowing()
            unrecorded.note()
            if witness.was_killed:
                witness.dismiss()
                witness = _Witness(mask)
            number = launch.next_signal(awaited)
            if number == signal.SIGWINCH:
                output.resize()
                launch.forward(child, number, to_group=False)
            elif number in forwarded:
                to_group = witness.also_received(number)
                if to_group:
                    _discard_pending({number})  # timeout(1) signals us and then the group.
                witness.dismiss()
                witness = _Witness(mask)
                launch.forward(child, number, to_group)
        witness.dismiss()
        launch.finish()
    finally:
        output.close()
        unrecorded.close()
        _discard_pending(awaited)  # These were meant for the command.
    return 128 - child.returncode if child.returncode < 0 else child.returncode


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """After `run`: any signal to stop raises KeyboardInterrupt, once."""

    def interrupt(*_: object) -> None:
        ignore_the_commands_signals()
        raise KeyboardInterrupt

    for number in FORWARDED:
        heeded = number in STOPPING and signal.getsignal(number) != signal.SIG_IGN
        signal.signal(number, interrupt if heeded else signal.SIG_IGN)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
        yield
    finally:
        ignore_the_commands_signals()


def _discard_pending(numbers: Collection[int]) -> None:
    while signal.sigtimedwait(numbers, 0):
        pass
