"""Runs the command as if we were not there: same terminal, signals and exit code."""

import contextlib
import os
import resource
import signal
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from gpuprobe.errors import CommandNotRunError
from gpuprobe.record.output import OutputCopy

_FORWARDED = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_WITNESS_SECONDS = 0.1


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

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def run(command: Sequence[str], environment: Mapping[str, str], log_path: Path) -> int:
    """Returns the command's exit code, or 128+N if signal N ended it.

    Signals are blocked and waited for, so the process must have one thread: import numpy later.
    """
    output = OutputCopy(log_path)
    # A signal that we were told to ignore, as by nohup, stays ignored for the command too.
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    awaited = forwarded | {signal.SIGCHLD, signal.SIGWINCH}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, the exit code would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdout=output.stdout,
                stderr=output.stderr,
                close_fds=False,
                preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
            )
        except OSError as error:
            raise CommandNotRunError(command[0], error) from error
        witness = _Witness(mask)
        while child.poll() is None:
            number = signal.sigwait(awaited)
            if number == signal.SIGWINCH:
                output.resize()
                child.send_signal(number)
            elif number in forwarded:
                to_group = witness.also_received(number)
                if to_group:
                    _discard_pending({number})  # timeout(1) signals us and then the group.
                witness.dismiss()
                witness = _Witness(mask)
                if not to_group or os.getpgid(child.pid) != os.getpgrp():
                    child.send_signal(number)
        witness.dismiss()
    finally:
        output.close()
        # These were meant for the command, and must not replace its exit code.
        _discard_pending(awaited)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return 128 - child.returncode if child.returncode < 0 else child.returncode


def _discard_pending(numbers: Collection[int]) -> None:
    while signal.sigtimedwait(numbers, 0):
        pass
