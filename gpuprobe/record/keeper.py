"""A shell that starts another relay if the relay dies, even when `record` has died too.

It is nobody's child, and its command line names neither Python nor gpuprobe, so what kills our
other processes together is unlikely to take it as well. Standard library alone, for the relay.
"""

import contextlib
import os
import select
import shlex
import subprocess
import time
from threading import Lock, Thread

from gpuprobe.record.relay_plan import Plan, relay_command

_SCRIPT = 'read -r dismissal || eval "exec $SUCCESSOR"'
_REST_SECONDS = 0.1


def _leave_parent() -> None:
    if os.fork():
        os._exit(0)


class Keeper:
    """The relay's side of it, which in turn starts another keeper if that dies."""

    def __init__(self, stored: int, plan: Plan) -> None:
        self._stored, self._plan = stored, plan
        self._lock, self._is_dismissed = Lock(), False
        self._lifeline = self._start()
        Thread(target=self._replace_when_dead, daemon=True).start()

    def _start(self) -> int:
        """It acts when the pipe that this returns is closed with nothing said."""
        reader, lifeline = os.pipe()
        successor = shlex.join(relay_command(self._stored, waits=False))
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            subprocess.call(
                ["/bin/sh", "-c", _SCRIPT],
                stdin=reader,
                pass_fds=[self._stored, *self._plan.descriptors],
                cwd="/",
                env=os.environ | {"SUCCESSOR": successor},
                start_new_session=True,
                preexec_fn=_leave_parent,
            )
        os.close(reader)
        return lifeline

    def _replace_when_dead(self) -> None:
        while True:
            poll = select.poll()
            poll.register(self._lifeline, select.POLLERR)
            poll.poll()
            with self._lock:
                if self._is_dismissed:
                    return
                os.close(self._lifeline)
                self._lifeline = self._start()
            time.sleep(_REST_SECONDS)

    def dismiss(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._is_dismissed = True
            os.write(self._lifeline, b"\n")
