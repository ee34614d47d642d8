"""Which of this host's processes belong to a log or a run folder.

A pid alone never decides: it may have been reused, or be of another host or pid namespace.
"""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

import psutil

from gpuprobe.live.sources.processes import Proc, describe, open_files, own_pid, with_descendants
from gpuprobe.model.manifest import PROCESSES, UNRECORDED
from gpuprobe.record.running import environment_of, other_pids

_OUTPUTS = (1, 2)
_CLOCK_TICK_SECONDS = 0.02
# The folder on a command line of `record`, whose words are joined by NUL.
_FOLDER_TO_RECORD = re.compile(
    r"(?:^|[/\0])gpuprobe\0record\0(?:(?!--\0)[^\0]*\0)*?(?:-o\0?|--output[=\0])([^\0]+)"
)


def _described(pids: Iterable[int]) -> list[Proc]:
    return [proc for proc in map(describe, pids) if proc]


def writers_of(log: Path) -> tuple[list[Proc], list[Proc]]:
    """Those that hold it open for writing, and all whose output may reach it, as through tee."""
    try:
        wanted, name = os.stat(log), os.path.realpath(log)
    except OSError:
        return [], []
    files = {pid: open_files(pid) or {} for pid in other_pids()}
    holders, sources = set(), set()
    for pid, links in files.items():
        for descriptor, link in links.items():
            # In a container it has another name. Asking about every file could hang on NFS.
            if link == name or (descriptor in _OUTPUTS and link.startswith("/")):
                path = f"/proc/{pid}/fd/{descriptor}"
                with contextlib.suppress(OSError):
                    is_for_writing = os.lstat(path).st_mode & stat.S_IWUSR
                    if is_for_writing and os.path.samestat(os.stat(path), wanted):
                        holders.add(pid)
                        sources |= {pid} if descriptor in _OUTPUTS else set()
    readers = holders
    while readers:
        pipes = {link for pid in readers if (link := files[pid].get(0, "")).startswith("pipe:")}
        feeders = {pid for pid, links in files.items() if pipes & set(map(links.get, _OUTPUTS))}
        readers = feeders - sources
        sources |= feeders
    return _described(holders), _described(with_descendants(sources) | holders)


def has_hidden_source(holders: Iterable[Proc], behind: Iterable[Proc]) -> bool:
    """One is a tee or a cat, and what writes into its pipe is out of sight."""
    outputs = {(open_files(proc.pid) or {}).get(n) for proc in behind for n in _OUTPUTS}
    inputs = [(open_files(p.pid) or {}).get(0, "") for p in holders if p.name in ("tee", "cat")]
    return any(link.startswith(("pipe:", "socket:")) and link not in outputs for link in inputs)


def server_behind(writers: Iterable[Proc], named: Collection[int], written: float) -> list[int]:
    """Among a log's writers, or of another user, whose files we cannot see."""
    found = [p.pid for p in writers if p.engine or (p.own_pid in named and p.started < written)]
    hidden = _described(pid for pid in named if open_files(pid) is None)
    return found + [proc.pid for proc in hidden if proc.engine and proc.started < written]


def output_files(pid: int) -> list[Path]:
    """Regular files alone: to read its pipe or terminal would take lines from their reader."""
    found: dict[tuple[int, int], Path] = {}
    for path in (Path(f"/proc/{pid}/fd/{descriptor}") for descriptor in _OUTPUTS):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((file := path.stat()).st_mode) and os.access(path, os.R_OK):
                found.setdefault((file.st_dev, file.st_ino), path)
    return list(found.values())


def _is_its_name_for(folder: Path, pid: int, name: str) -> bool:
    """It may be in a container, or in another working directory."""
    base = "root" if name.startswith("/") else "cwd"
    try:
        return Path(f"/proc/{pid}/{base}", name.lstrip("/")).samefile(folder)
    except OSError:
        return name == os.path.realpath(folder)


def is_about_to_record(folder: Path, since: float) -> bool:
    """A `record` for it has begun since then, and has noted nothing yet."""
    for pid in other_pids():
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes())
            found = _FOLDER_TO_RECORD.search(words)
            proc = describe(pid) if found and _is_its_name_for(folder, pid, found[1]) else None
            if proc and proc.started > since - _CLOCK_TICK_SECONDS:
                return True
    return False


def unrecorded_server(folder: Path, since: float) -> int | None:
    """The command that a `record` became since then, for lack of room in the folder."""
    named = {pid: environment_of(pid).get(UNRECORDED) for pid in other_pids()}
    pids = [pid for pid, name in named.items() if name and _is_its_name_for(folder, pid, name)]
    tops = [proc for proc in _described(pids) if proc.parent not in pids]
    recent = [proc for proc in tops if proc.started > since - _CLOCK_TICK_SECONDS]
    return min(recent, key=lambda proc: proc.started).pid if recent else None


def recording_processes(folder: Path, own_pids: Collection[int]) -> dict[int, int | None]:
    """By its own pid, the process that has a recording open; None where we may not look."""
    found: dict[int, int | None] = {}
    for pid in psutil.pids() if own_pids else ():
        if (own := own_pid(pid)) in own_pids:
            # Its name may be a draft's, or be marked as deleted.
            stems = {file.name.partition(".")[0] for file in folder.glob(f"{PROCESSES}/{own}-*")}
            # Twice, since one look may miss a file that is just being replaced.
            first, second = open_files(pid), open_files(pid)
            if first is None or second is None:
                found.setdefault(own, None)
            elif any(s in link for link in {*first.values(), *second.values()} for s in stems):
                found[own] = pid
    return found
