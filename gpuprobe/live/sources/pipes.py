"""What writes into the pipe that we read, and how to leave it without harming a server."""

import contextlib
import os
import stat
import subprocess
import sys
from enum import Enum, auto

import psutil

from gpuprobe.live.sources.log_writers import CLIENTS, is_wrapper
from gpuprobe.live.sources.processes import Proc, describe, open_files


class Feeder(Enum):
    ENGINE = auto()
    PROGRAM = auto()  # it may be a server that we do not recognise
    WRAPPER = auto()  # a shell or a filter, which may be about to start one
    TAIL = auto()  # it goes on when the server has died
    JOURNAL = auto()  # likewise
    CONTAINER_LOG = auto()  # it closes when the container dies
    CLIENT = auto()  # as `docker run` or ssh, with the server itself or a follower behind it
    UNKNOWN = auto()


FOLLOWERS = (Feeder.TAIL, Feeder.JOURNAL, Feeder.CONTAINER_LOG)
# The shell exits at once, so the reader is no child of ours.
_DRAIN = "exec 3<&0; cat <&3 3<&- &"


def feeder_of(descriptor: int) -> Feeder:
    """The one that matters most, of all whose output reaches the pipe."""
    kinds = set(map(_kind, _upstream(descriptor)))
    order = (Feeder.ENGINE, *FOLLOWERS, Feeder.CLIENT, Feeder.PROGRAM, Feeder.WRAPPER)
    return next((kind for kind in order if kind in kinds), Feeder.UNKNOWN)


def _kind(proc: Proc) -> Feeder:
    if proc.engine:
        return Feeder.ENGINE
    words = set(" ".join(proc.command).split())
    programs = {proc.name, *(map(os.path.basename, words) if proc.name in ("sudo", "ssh") else ())}
    if "tail" in programs:
        return Feeder.TAIL
    if "journalctl" in programs:
        return Feeder.JOURNAL
    if programs & CLIENTS:
        return Feeder.CONTAINER_LOG if "logs" in words else Feeder.CLIENT
    if proc.name == "sudo":
        return Feeder.UNKNOWN
    return Feeder.WRAPPER if is_wrapper(proc) else Feeder.PROGRAM


def _upstream(descriptor: int) -> list[Proc]:
    files = {pid: open_files(pid) for pid in psutil.pids() if pid != os.getpid()}
    pipes, found = [(open_files(os.getpid()) or {}).get(descriptor)], set()
    for pipe in pipes:
        for pid, links in files.items():
            if (
                links
                and pid not in found
                and any(_writes(pid, n) for n in links if links[n] == pipe)
            ):
                found.add(pid)
                pipes += [link] if (link := links.get(0, "")).startswith("pipe:") else []
    # Another user's files cannot be seen, but a shell gives a pipeline one process group.
    for pid in () if found else [pid for pid, links in files.items() if links is None]:
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == os.getpgrp() and (proc := describe(pid)) and proc.name == "sudo":
                found.add(pid)
    return [proc for proc in map(describe, found) if proc]


def _writes(pid: int, descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & stat.S_IWUSR)
    return False


def leave(descriptor: int, feeder: Feeder) -> None:
    """A server fails at its next print once nothing reads its pipe.

    A follower must meet that end, since the shell waits for the whole pipeline.
    """
    if feeder in FOLLOWERS:
        return
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if feeder not in (Feeder.CLIENT, Feeder.UNKNOWN):
            os.set_blocking(descriptor, True)
            subprocess.run(
                ["/bin/sh", "-c", _DRAIN],
                stdin=descriptor,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
                check=True,
            )
            return
    with contextlib.suppress(OSError):
        print(
            "gpuprobe: nothing reads the pipe from now on. If the server writes directly into it, "
            "its next write may fail: send its output to a file, and give that file.",
            file=sys.stderr,
        )
