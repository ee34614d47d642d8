"""The server's processes, as /proc shows them. Nothing here touches one."""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from gpuprobe.engines.known import engine_of_process, front_end_of

_STATES: dict[str, str] = {
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "stopped",
    psutil.STATUS_ZOMBIE: "zombie",
}
COMPILERS = frozenset(
    ("nvcc", "cicc", "ptxas", "cudafe++", "nvlink", "fatbinary", "cc1plus", "cc1", "ninja")
)


@dataclass(frozen=True)
class Proc:
    pid: int
    own_pid: int  # in its own pid namespace, as its log and its recording give it
    parent: int
    started: float  # on the wall clock
    name: str
    command: Sequence[str]
    state: str  # running, stopped or zombie
    cpu_seconds: float
    memory_bytes: int
    read_bytes: int | None  # null for another user's
    written_bytes: int | None
    exit_code: int | None = None  # of a zombie

    @property
    def front_end_of(self) -> str | None:
        return front_end_of(self.command)

    @property
    def engine(self) -> str | None:
        return engine_of_process(self.name, self.command)

    @property
    def port(self) -> int | None:
        """That a front end's command line gives."""
        given = re.findall(r" --port[ =](\d{1,5})\b", " ".join(self.command))
        return int(given[-1]) if given and self.front_end_of else None

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})"


def describe(pid: int) -> Proc | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            state, times = _STATES.get(process.status(), "running"), process.cpu_times()
            seen = process.as_dict(["cmdline", "io_counters", "memory_info", "name"])
            io, memory = seen["io_counters"], seen["memory_info"]
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return Proc(
                pid=pid,
                own_pid=own_pid(pid),
                parent=process.ppid(),
                started=_on_the_wall_clock(int(fields[19])),
                name=seen["name"] or "",
                command=seen["cmdline"] or [],
                state=state,
                cpu_seconds=times.user + times.system + times.children_user + times.children_system,
                memory_bytes=memory.rss if memory else 0,
                # Mapped files show only in the first, and cached ones only in the second.
                read_bytes=io and max(io.read_bytes, io.read_chars),
                written_bytes=io and io.write_chars,
                exit_code=_exit_code(fields) if state == "zombie" else None,
            )
    except (psutil.Error, OSError):
        return None


def _on_the_wall_clock(ticks: int) -> float:
    """psutil's create_time may be a second out, which is too much to compare with a file's."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def _exit_code(stat_fields: Sequence[bytes]) -> int | None:
    """0 is also what the kernel shows to those who may not know."""
    status = int(stat_fields[49]) if len(stat_fields) > 49 else 0
    return (128 + (status & 0x7F) if status & 0x7F else status >> 8) or None


def own_pid(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(rb"\nNSpid:.*\t(\d+)\n", Path(f"/proc/{pid}/status").read_bytes()):
            return int(found[1])
    return pid


def with_descendants(pids: Iterable[int], parents: Mapping[int, int] | None = None) -> set[int]:
    """We are never among them, and neither is what we started."""
    pending, found = list(pids), set()
    if pending and parents is None:
        parents = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                parents[pid] = psutil.Process(pid).ppid()
    children = defaultdict(list)
    for pid, parent in (parents or {}).items():
        children[parent].append(pid)
    while pending:
        if (pid := pending.pop()) not in found and pid != os.getpid():
            found.add(pid)
            pending += children[pid]
    return found


class ProcessTree:
    """A process stays a member when its parent dies, and a reused pid does not become one."""

    def __init__(self) -> None:
        self._members: dict[int, psutil.Process] = {}

    def adopt(self, pids: Iterable[int]) -> None:
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                if pid not in self._members:
                    self._members[pid] = psutil.Process(pid)

    def snapshot(self) -> dict[int, Proc]:
        self._members = {pid: known for pid, known in self._members.items() if known.is_running()}
        self.adopt(with_descendants(self._members))
        return {pid: proc for pid in self._members if (proc := describe(pid))}


def link_of(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def open_files(pid: int) -> dict[int, str] | None:
    """By descriptor. None if we may not see them."""
    try:
        return {int(n): link_of(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd")}
    except PermissionError:
        return None
    except OSError:
        return {}
