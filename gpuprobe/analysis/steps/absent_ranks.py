"""Signs that a run had more ranks than its input holds, where that gives no world size."""

import re
from collections.abc import Iterator, Sequence

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.model.trace import Trace
from gpuprobe.util.columns import UNKNOWN, distinct
from gpuprobe.util.words import counted

# These are compiled for a number of ranks, which follows the data type in their template.
_COMPILED_FOR = re.compile(
    r"(?:cross_device_reduce_[12]stage<|allreduce_fusion_kernel_\w+<[^,<>]+, )"
    r"[\w:]+, (?:\(int\))?(\d{1,3})[,>]"
)


def why_ranks_are_absent(trace: Trace, works: Sequence[Work]) -> str | None:
    """It cannot say which are, since ranks are then numbered in the order of their pids."""
    if trace.world_size or not works:
        return None
    exchanging = [work for work in works if (work.collectives > 0).any()]
    only_transfers = bool(exchanging) and all(map(_only_transfers, exchanging))
    signs = [(trace.ranks_started, "the command that nsys started")]
    signs += [] if only_transfers else [(trace.largest_communicator, "an NCCL communicator")]
    signs += ((n, "the name of an allreduce kernel") for work in works for n in _group_sizes(work))
    fewest, source = max(signs)
    if len(works) < fewest:
        return f"it has {counted(len(works), 'rank')}, and {source} shows at least {fewest}"
    if len(works) == 1 and exchanging and not only_transfers:
        return "it has only one rank, and that runs collectives"
    return None


def _only_transfers(work: Work) -> bool:
    """As a whole server does that hands its KV cache to another, or takes a trainer's weights."""
    kinds = distinct(work.collective[work.members.rows]).tolist()
    return set(kinds) <= {Collective.SENDRECV, Collective.OTHER} and not (work.allreduces > 0).any()


def _group_sizes(work: Work) -> Iterator[int]:
    for name in distinct(work.operations.name[work.members.rows]).tolist():
        if name != UNKNOWN and (found := _COMPILED_FOR.search(work.process.names[name])):
            yield int(found[1])
