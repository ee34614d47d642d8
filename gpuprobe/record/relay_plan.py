"""What the relay and the saver are to do. Standard library alone, for the relay.

It is a file in memory, since it holds the secrets and must outlive each process that reads it.
"""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

PACKAGE_PARENT = Path(__file__).parents[2]
# Before the plan, a byte for each route: whether what was last read of it ended within a line.
FLAG_BYTES = 2
_START_RELAY = (
    "import sys; sys.path.append(sys.argv[1]); from gpuprobe.record import relay; "
    "relay.main(int(sys.argv[2]), sys.argv[3] == 'wait')"
)


class Plan(NamedTuple):
    folder: int  # a descriptor, so that the folder may be moved
    start: int
    share: int
    routes: list[tuple[int, int]]  # the vault of what the command writes, and where that goes
    secrets: list[str]

    @property
    def descriptors(self) -> list[int]:
        return [self.folder, *(vault for vault, _ in self.routes)]

    def store(self) -> int:
        descriptor = os.memfd_create("gpuprobe-plan")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(bytes(FLAG_BYTES) + json.dumps(self).encode())
        return descriptor

    @classmethod
    def load(cls, descriptor: int) -> "Plan":
        return cls(*json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, FLAG_BYTES)))


def relay_command(stored: int, waits: bool) -> list[str]:
    """If another relay is at work, this one either `waits` to follow it, or leaves."""
    arguments = str(PACKAGE_PARENT), str(stored), "wait" if waits else "leave"
    return [sys.executable, "-I", "-S", "-c", _START_RELAY, *arguments]
