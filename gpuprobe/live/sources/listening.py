"""Where a server listens, from the kernel's tables: no connection is made."""

import contextlib
import re
from collections.abc import Collection, Iterable, Sequence

from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import Proc, link_of, open_files

_DEFAULT_PORTS = {"vllm": 8000, "sglang": 30000}
_HANDSHAKE_PORT = 29550  # vLLM's front end waits there for data-parallel engines
_TCP_LISTENING, _UNIX_LISTENING = "0A", "00010000"
_TCP_ESTABLISHED = "01"


def find_listener(seen: Evidence, fronts: Sequence[Proc]) -> None:
    log = seen.log.state
    files = re.findall(r" --uds[ =](\S+)", " ".join(w for proc in fronts for w in proc.command))
    if log.was_ready and (files or not log.address):
        return
    port = log.address[1] if log.address else next((p.port for p in fronts if p.port), None)
    if files:
        seen.place, seen.listening = files[-1], _listens_on_file(fronts, files[-1])
    elif port:
        seen.place, seen.listening = f"port {port}", listens(seen.living, port)
    elif port := _port_held(fronts):
        seen.place, seen.listening = f"port {port}", True
    else:
        seen.place_is_unknown = True


def listens(procs: Iterable[Proc], port: int) -> bool | None:
    pids = [proc.pid for proc in procs if proc.state != "zombie"]
    if (ports := _ports(pids)) is None:
        return None
    return _holds(pids, {socket for socket, its_port in ports.items() if its_port == port})


def connections(seen: Evidence) -> int:
    address, moved = seen.log.state.address, seen.log.moved
    if not address or seen.now - (moved or 0) < 1:
        return 0
    pids = [proc.pid for proc in seen.living]
    rows = (row for row in _rows(pids, "tcp", "tcp6") or () if row[3] == _TCP_ESTABLISHED)
    sockets = {f"socket:[{row[9]}]" for row in rows if int(row[1][-4:], 16) == address[1]}
    held = (open_files(pid) or {} for pid in (pids if sockets else ()))
    return len(sockets.intersection(link for files in held for link in files.values()))


def _port_held(fronts: Sequence[Proc]) -> int | None:
    """Its default port, or else its only one: of several, any may be for its own workers."""
    pids = [proc.pid for proc in fronts]
    if listens(fronts, default := _DEFAULT_PORTS[fronts[0].front_end_of or ""]):
        return default
    links = {link for pid in pids for link in (open_files(pid) or {}).values()}
    held = {port for socket, port in (_ports(pids) or {}).items() if socket in links}
    held.discard(_HANDSHAKE_PORT)
    return held.pop() if len(held) == 1 else None


def _listens_on_file(fronts: Sequence[Proc], path: str) -> bool | None:
    pids = [proc.pid for proc in fronts]
    if (rows := _rows(pids, "unix")) is None:
        return None
    listening = [row for row in rows if row[3] == _UNIX_LISTENING and row[7:8] == [path]]
    return _holds(pids, {f"socket:[{row[6]}]" for row in listening})


def _ports(pids: Sequence[int]) -> dict[str, int] | None:
    """By listening socket."""
    if (rows := _rows(pids, "tcp", "tcp6")) is None:
        return None
    return {f"socket:[{row[9]}]": int(row[1][-4:], 16) for row in rows if row[3] == _TCP_LISTENING}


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
