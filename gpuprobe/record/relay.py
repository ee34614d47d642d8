"""Copies the command's output to where it was going, and to the run's log.

This is a process of its own, run by path with the standard library alone, so that a server
outlives a killed `record` instead of dying of a broken pipe.
Arguments: the log's descriptor, then SOURCE:DESTINATION descriptors.
"""

import contextlib
import os
import select
import signal
import sys
from threading import Thread


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def copy(source: int, destination: int, log: int) -> None:
    # Reading a pseudo-terminal fails, and does not end, when its last writer has gone.
    with contextlib.suppress(OSError):
        while data := os.read(source, 1 << 16):
            with contextlib.suppress(OSError):  # A full disk must not stop the server.
                write_all(log, data)
            try:
                write_all(destination, data)
            except BrokenPipeError:
                break  # The command gets the broken pipe that it would have got without us.
            except OSError:
                continue
    os.close(source)


def main(log: str, *routes: str) -> None:
    # A service manager signals every process of the unit, and the server's last words count.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    for route in routes:
        Thread(target=copy, args=(*map(int, route.split(":")), int(log))).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
