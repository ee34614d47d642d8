"""Looks at a server again and again."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from gpuprobe.live.phase.decide import judge
from gpuprobe.live.phase.stalls import Patience
from gpuprobe.live.sources import targets
from gpuprobe.live.sources.evidence import Evidence
from gpuprobe.live.sources.processes import describe
from gpuprobe.live.sources.systemd import Unit
from gpuprobe.live.sources.target_base import Target
from gpuprobe.live.status import Status
from gpuprobe.model.phases import DEFAULT_STALL_SECONDS
from gpuprobe.record.running import environment_of
from gpuprobe.util.masking import find_secrets, mask_text

_DEFAULT = Patience(DEFAULT_STALL_SECONDS)
_OPENING_SECONDS = 2  # for a server that is started along with us


class Watcher:
    def __init__(
        self, find: Callable[[], Target | None], path: Path | None, patience: Patience
    ) -> None:
        self._find, self._path, self._patience = find, path, patience
        self._secrets = set(find_secrets([], os.environ))
        self._asked: set[int] = set()
        self.target: Target | None = None
        self.clock = time.time
        self.is_final = False  # it reads a pipe alone, which has closed
        self.is_other_file = False  # than a server's log, and no server has come to open it
        self.announced_port: int | None = None  # by its log
        self._first_look: float | None = None

    @classmethod
    def of_path(cls, path: Path, patience: Patience = _DEFAULT) -> "Watcher":
        """A run folder or a log, which need not be there yet. `-` is stdin."""

        def find() -> Target | None:
            us = describe(os.getpid())  # Each time, since the clock may have been stepped.
            return targets.of_path(path, us.started if us else time.time())

        return cls(find, path, patience)

    @classmethod
    def of_pid(cls, pid: int, log: Path | None = None, patience: Patience = _DEFAULT) -> "Watcher":
        return cls(lambda: targets.PidTarget(pid, log), None, patience)

    @classmethod
    def of_unit(cls, name: str, user: bool = False, patience: Patience = _DEFAULT) -> "Watcher":
        unit = Unit(name, user)
        return cls(lambda: targets.UnitTarget(unit), None, patience)

    def look(self) -> Status:
        """It returns at once. What has moved is judged against earlier looks."""
        seen = self._gather()
        if self.target and self.target.replaced:
            self.close()
            seen = self._gather()
        for proc in seen.living:
            if proc.pid not in self._asked and (proc.front_end_of or proc.parent not in seen.procs):
                self._asked.add(proc.pid)
                self._secrets.update(find_secrets(proc.command, environment_of(proc.pid)))
        self.announced_port = seen.log.state.address[1] if seen.log.state.address else None
        status = self._masked(judge(seen, self._patience))
        log = self.target.log if isinstance(self.target, targets.LogTarget) else None
        self.is_final = bool(log and log.ended)
        self._first_look = self._first_look or time.monotonic()
        is_other_file = isinstance(self.target, targets.LogTarget) and self.target.is_other_file
        self.is_other_file = (
            is_other_file and time.monotonic() > self._first_look + _OPENING_SECONDS
        )
        return status

    def _gather(self) -> Evidence:
        self.target = self.target or self._find()
        now = self.clock()
        if self.target:
            return self.target.gather(now)
        is_folder = self._path and os.path.isdir(self._path)
        return Evidence(now, f"{self._path} is not {'a run folder' if is_folder else 'there'} yet.")

    def _masked(self, status: Status) -> Status:
        secrets = sorted(self._secrets, key=len, reverse=True)

        def mask(text: str) -> str:
            return mask_text(text, secrets)

        status.summary, status.caveats = mask(status.summary), list(map(mask, status.caveats))
        status.last_move = status.last_move and mask(status.last_move)
        if failure := status.failure:
            lines = list(map(mask, failure.lines))
            status.failure = msgspec.structs.replace(
                failure, message=mask(failure.message), lines=lines
            )
        return status

    def close(self) -> None:
        if self.target:
            self.target.close()
            self.target = None
