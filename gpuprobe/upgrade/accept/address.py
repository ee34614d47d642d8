"""Where the server that we started listens. No request goes to a port that another may answer."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuprobe.engines.known import ENGINES
from gpuprobe.live.sources.listening import links_of, listeners, socket_files
from gpuprobe.live.sources.processes import describe

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Address(NamedTuple):
    url: str
    socket: str | None = None  # a Unix socket's path
    is_shared: bool = False  # vLLM binds with SO_REUSEPORT, so an older server may hold it too


def find_address(pids: Sequence[int], announced_port: int | None) -> Address | None:
    """None until one of `pids` listens where its command line or its log says."""
    procs, links = list(filter(None, map(describe, pids))), links_of(pids)
    line, files = " ".join(word for proc in procs for word in proc.command), socket_files(procs)
    # Our own network namespace is the one in which we will connect.
    found = listeners([os.getpid()], on_files=bool(files)) or []
    ours = [one for one in found if one.link in links]
    if files:
        held = {one.host for one in ours}
        return next((Address("http://localhost", file) for file in files if file in held), None)
    given = [int(port) for port in re.findall(r" --port[ =](\d{1,5})\b", line)]
    named = list(filter(None, (announced_port, *reversed(given))))
    for port in named or filter(None, (engine.default_port for engine in ENGINES.values())):
        for host in sorted(one.host for one in ours if one.port == port):
            target = _LOOPBACK_OF.get(host, host)
            others = {one.host for one in found if one.port == port and one not in ours}
            scheme = "https" if re.search(r" --ssl[-_]certfile\b", line) else "http"
            name = f"[{target}]" if ":" in target else target
            return Address(f"{scheme}://{name}:{port}", is_shared=bool(others & {host, target}))
    return None
