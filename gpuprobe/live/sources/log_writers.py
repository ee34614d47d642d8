"""Whether a living process wrote a log's last words, or only holds the log open."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from gpuprobe.live.sources.processes import Proc, open_files
from gpuprobe.model.log_state import LogState

# These pass on the output of a server that is not their child.
CLIENTS = frozenset(("docker", "docker-compose", "podman", "nerdctl", "kubectl", "ssh", "srun"))
_WRAPPERS = frozenset(
    (
        *("sh", "bash", "dash", "ash", "zsh", "ksh", "fish", "sleep", "timeout", "time", "flock"),
        *("tee", "cat", "tail", "grep", "sed", "awk", "gawk", "mawk", "ts", "make", "uv"),
    )
)
# A start that got as far as readiness has written more than this, and a launcher's greeting less.
_START_BYTES = 400
# An ending is given up on, so it takes more to be called its author.
_ENDING_BYTES = 4096
_CLOCK_GRAIN_SECONDS = 0.05


def is_wrapper(proc: Proc) -> bool:
    """It starts a server or passes its output on, and is never one itself."""
    is_ours = any(os.path.basename(word) == "gpuprobe" for word in proc.command[:3])
    is_script_of_a_shell = bool(proc.command) and os.path.basename(proc.command[0]) in _WRAPPERS
    return proc.name in _WRAPPERS or is_script_of_a_shell or is_ours


def may_have_announced(proc: Proc, log: LogState, changed: float | None, log_bytes: int) -> bool:
    """Of a process that is no engine that we know."""
    if is_wrapper(proc) or (changed and proc.started > changed + _CLOCK_GRAIN_SECONDS):
        return False
    return _has_written(proc, min(log_bytes, _START_BYTES)) and not _has_outlived(proc, log)


def may_be_a_new_start(
    procs: Sequence[Proc], log: LogState, files: Sequence[Path], log_bytes: int
) -> bool:
    """They append to a log that ends in a failure or a shutdown, and nothing makes it theirs."""
    if any(proc.own_pid in log.pids for proc in procs) or not _append_to(procs, files):
        return False
    fronts = [proc for proc in procs if proc.front_end_of]
    started = min(proc.started for proc in fronts or procs)
    if any(started <= moment <= time.time() for moment in last_line_moments(log)):
        return False
    # An engine writes caches while it imports, so its count of bytes says nothing.
    return bool(fronts) or not any(_has_written(p, min(log_bytes, _ENDING_BYTES)) for p in procs)


def last_line_moments(log: LogState) -> list[float]:
    """On the wall clock, were the log's zone UTC or ours."""
    stamp = log.last_line_time
    return [] if stamp is None else [stamp, stamp - time.localtime().tm_gmtoff]


def _has_written(proc: Proc, least: int) -> bool:
    return proc.written_bytes is None or proc.written_bytes >= least


def _has_outlived(proc: Proc, log: LogState) -> bool:
    """As a supervisor has: the front end's pid was given out after its own, and is gone."""
    with contextlib.suppress(OSError):
        newest = int(Path("/proc/loadavg").read_text().split()[-1])
        return any(proc.pid < pid <= newest and not psutil.pid_exists(pid) for pid in log.pids[:1])
    return False


def _append_to(procs: Sequence[Proc], files: Sequence[Path]) -> bool:
    names = set(map(os.path.realpath, files))
    for proc in procs:
        for descriptor, link in (open_files(proc.pid) or {}).items():
            with contextlib.suppress(OSError):
                if link in names:
                    words = Path(f"/proc/{proc.pid}/fdinfo/{descriptor}").read_text().split()
                    if int(words[words.index("flags:") + 1], 8) & os.O_APPEND:
                        return True
    return False
