"""What each operation of a collective belongs to: its kind, backend, message size and group."""

from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import OperationKind
from gpuprobe.util.columns import UNKNOWN, Ints, at


class Identities(NamedTuple):
    rows: Ints  # of the rank's operations
    kind: Ints
    size: Ints
    backend: Ints  # index into `backends`
    backends: list[str | None]
    group: Ints  # index into `groups`
    groups: list[str | None]


def identify(rank: Rank, rows: Ints) -> Identities:
    work, operations = rank.work, rank.work.operations
    mains = work.main_operations(rows)
    is_copy = operations.kind[mains] == OperationKind.MEMORY
    names = 2 * operations.name[mains].astype(np.int64) + is_copy
    _, examples, backend = np.unique(names, return_index=True, return_inverse=True)
    return Identities(
        rows=rows,
        kind=work.collective[rows].astype(np.int64),
        size=message_bytes(work, rows),
        backend=backend,
        backends=[work.backend(row, rank.process.names) for row in rows[examples].tolist()],
        group=operations.group[rows],
        groups=[group.name for group in rank.process.groups],
    )


def kind_name(kind: int) -> str:
    return Collective(kind).name.lower()


def message_bytes(work: Work, operations: Ints) -> Ints:
    """A call knows only the sum of its allreduces, which is a size if it holds just one."""
    call = work.call_of_operation[operations]
    alone = (work.collective[operations] == Collective.ALLREDUCE) & (at(work.allreduces, call) == 1)
    of_call = np.where(alone, at(work.calls.allreduce_bytes, call), UNKNOWN)
    own = work.operations.message_bytes[operations].astype(np.int64)
    return np.where(own == UNKNOWN, of_call, own)
