"""Starts the metrics server beside a recorded command, in a process of its own."""

import contextlib
import errno
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from gpuprobe.util.errors import GpuprobeError

_LOOPBACK = "127.0.0.1"
_REMEDIES = {
    errno.EADDRINUSE: "choose another --metrics-port, or stop what listens there",
    errno.EACCES: "choose a --metrics-port of 1024 or more",
}
_HOST_REMEDY = "give --metrics-host an address of this host, or 0.0.0.0 for all of them"
# The user's folder may hold modules of any name, so it is neither the current one nor searched.
_PACKAGE_PARENT = Path(__file__).parents[2]


def listen(host: str | None, port: int) -> socket.socket:
    """No child inherits it unless it is handed over."""
    host = _LOOPBACK if host is None else host
    where = f"cannot serve metrics on port {port} of {host!r}"
    try:
        # An IPv4 address first: that is what `localhost` means to most scrapers.
        family, *_, address = min(
            socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        )
        return socket.create_server(address[:2], family=family)
    except UnicodeError as error:
        raise GpuprobeError(f"{where}: not a valid host name; {_HOST_REMEDY}") from error
    except OSError as error:
        number = error.errno or 0
        cause = os.strerror(number) if number > 0 else error.strerror
        raise GpuprobeError(f"{where}: {cause}; {_REMEDIES.get(number, _HOST_REMEDY)}") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"


@contextlib.contextmanager
def serving(
    listener: socket.socket | None, folder: Path
) -> Iterator[subprocess.Popen[bytes] | None]:
    """The server also ends when we are killed, since its stdin then closes."""
    server = None
    if listener:
        # Our copy is closed, so that scrapers are refused, and not kept waiting, if it dies.
        with listener, contextlib.suppress(OSError):
            module, descriptor = "gpuprobe.cli.metrics_server", listener.fileno()
            server = subprocess.Popen(
                [sys.executable, "-m", module, folder.resolve(), str(descriptor)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[descriptor],
                cwd=_PACKAGE_PARENT,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
    try:
        yield server
    finally:
        if server:
            server.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.communicate(timeout=1)
