"""Where a server listens, from the kernel's tables: no connection is made."""

import contextlib
import re
import socket
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuprobe.engines.known import traits_of
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import Proc, link_of, open_files

_TCP_LISTENING, _UNIX_LISTENING = "0A", "00010000"
_TCP_ESTABLISHED = "01"


class Listener(NamedTuple):
    host: str  # or the path of a Unix socket
    port: int | None
    link: str  # as among a process's open files


def find_listener(seen: Evidence, fronts: Sequence[Proc]) -> None:
    log = seen.log.state
    files = socket_files(fronts)
    if log.was_ready and (files or not log.address):
        return
    port = log.address[1] if log.address else next((p.port for p in fronts if p.port), None)
    if files:
        seen.place, seen.listening = files[-1], listens(fronts, files[-1])
    elif port:
        seen.place, seen.listening = f"port {port}", listens(seen.living, port)
    elif port := _port_held(fronts):
        seen.place, seen.listening = f"port {port}", True
    else:
        seen.place_is_unknown = True


def socket_files(procs: Iterable[Proc]) -> list[str]:
    """Those that their command lines name."""
    return re.findall(r" --uds[ =](\S+)", " ".join(w for proc in procs for w in proc.command))


def listens(procs: Iterable[Proc], place: int | str) -> bool | None:
    """On a port, or on a Unix socket's path."""
    pids = [proc.pid for proc in procs if proc.state != "zombie"]
    if (found := listeners(pids, on_files=isinstance(place, str))) is None:
        return None
    return _holds(pids, {one.link for one in found if place in (one.host, one.port)})


def listeners(pids: Sequence[int], on_files: bool = False) -> list[Listener] | None:
    """Anyone's, in the network namespaces of `pids`. None if no table can be read."""
    if (rows := _rows(pids, "unix") if on_files else _rows(pids, "tcp", "tcp6")) is None:
        return None
    if on_files:
        named = (row for row in rows if row[3] == _UNIX_LISTENING and row[7:])
        return [Listener(row[7], None, f"socket:[{row[6]}]") for row in named]
    return [
        Listener(_host(row[1][:-5]), int(row[1][-4:], 16), f"socket:[{row[9]}]")
        for row in rows
        if row[3] == _TCP_LISTENING
    ]


def links_of(pids: Iterable[int]) -> set[str]:
    return {link for pid in pids for link in (open_files(pid) or {}).values()}


def connections(seen: Evidence) -> int:
    address, moved = seen.log.state.address, seen.log.moved
    if not address or seen.now - (moved or 0) < 1:
        return 0
    pids = [proc.pid for proc in seen.living]
    rows = (row for row in _rows(pids, "tcp", "tcp6") or () if row[3] == _TCP_ESTABLISHED)
    sockets = {f"socket:[{row[9]}]" for row in rows if int(row[1][-4:], 16) == address[1]}
    return len(sockets & links_of(pids)) if sockets else 0


def _port_held(fronts: Sequence[Proc]) -> int | None:
    """Its default port, or else its only one: of several, any may be for its own workers."""
    pids = [proc.pid for proc in fronts]
    traits = traits_of(fronts[0].front_end_of)
    if (default := traits.default_port) and listens(fronts, default):
        return default
    links = links_of(pids)
    held = {one.port for one in listeners(pids) or () if one.link in links}
    held -= set(traits.other_ports)
    return held.pop() if len(held) == 1 else None


def _host(digits: str) -> str:
    """The kernel prints an address as 32-bit words in its own byte order."""
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    packed = b"".join(struct.pack("=I", word) for word in words)
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def _rows(pids: Sequence[int], *tables: str) -> list[list[str]] | None:
    """Of their network namespaces. None if no table can be read."""
    found = None
    for pid in {link_of(f"/proc/{pid}/ns/net"): pid for pid in pids}.values():
        for table in tables:
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{pid}/net/{table}", errors="replace") as lines,
            ):
                found = [*(found or ()), *(row for row in map(str.split, lines) if len(row) > 6)]
    return found


def _holds(pids: Sequence[int], sockets: Collection[str]) -> bool:
    """Another server may have the port. For another user's processes that cannot be told."""
    held = map(open_files, pids if sockets else ())
    return any(files is None or not set(files.values()).isdisjoint(sockets) for files in held)
