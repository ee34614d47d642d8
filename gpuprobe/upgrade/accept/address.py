"""Where the server that we started listens. No request goes to a port that another may answer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from gpuprobe.live.sources.processes import describe

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_DEFAULT_PORTS = (8000, 30000)


class Address(NamedTuple):
    url: str
    socket: str | None = None  # a Unix socket's path
    is_shared: bool = False  # vLLM binds with SO_REUSEPORT, so an older server may hold it too


def find_address(pids: Sequence[int], announced_port: int | None) -> Address | None:
    """None until one of `pids` listens where its command line or its log says."""
    line = " ".join(word for proc in map(describe, pids) if proc for word in proc.command)
    if files := re.findall(r" --uds[ =](\S+)", line):
        held = {c.laddr for c in psutil.net_connections("unix") if c.pid in pids}
        return next((Address("http://localhost", file) for file in files if file in held), None)
    given = [int(port) for port in re.findall(r" --port[ =](\d{1,5})\b", line)]
    named = list(filter(None, (announced_port, *reversed(given))))
    listening = [
        (c.laddr[0], c.laddr[1], c.pid in pids)
        for c in psutil.net_connections("tcp")
        if c.status == psutil.CONN_LISTEN and c.laddr
    ]
    for port in named or _DEFAULT_PORTS:
        for host in sorted(host for host, its_port, ours in listening if its_port == port and ours):
            target = _LOOPBACK_OF.get(host, host)
            others = {h for h, its_port, ours in listening if its_port == port and not ours}
            scheme = "https" if re.search(r" --ssl[-_]certfile\b", line) else "http"
            name = f"[{target}]" if ":" in target else target
            return Address(f"{scheme}://{name}:{port}", is_shared=bool(others & {host, target}))
    return None
