"""The living processes of this host that were started for a run folder."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from gpuprobe.model.engine import engine_of_process
from gpuprobe.model.manifest import MANIFEST

_RUN_VARIABLE = "GPUPROBE_RUN"


class Running(NamedTuple):
    pid: int
    name: str
    engine: str | None


def other_pids() -> list[int]:
    """The script that runs us may share the server's log and variables."""
    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    return [pid for pid in psutil.pids() if pid not in ours]


def environment_of(pid: int) -> dict[str, str]:
    try:
        return psutil.Process(pid).environ()
    except (psutil.Error, OSError):
        return {}


def run_folder_of(pid: int) -> Path | None:
    """None for a zombie too, whose variables are gone."""
    if named := environment_of(pid).get(_RUN_VARIABLE):
        inside = Path(f"/proc/{pid}/root", named.lstrip("/"))
        with contextlib.suppress(OSError):
            if (inside / MANIFEST).is_file():
                # The plain name goes on working when the process has ended.
                return Path(named) if os.path.isdir(named) and inside.samefile(named) else inside
    return None


def started_for(folder: Path) -> list[Running]:
    found = []
    for pid in other_pids():
        with contextlib.suppress(OSError, psutil.Error):
            if (its_folder := run_folder_of(pid)) and its_folder.samefile(folder):
                name = (process := psutil.Process(pid)).name()
                found.append(Running(pid, name, engine_of_process(name, process.cmdline())))
    return found
