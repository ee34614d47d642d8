"""Signs that a run had more ranks than its input holds, where that gives no world size."""

import re
from collections.abc import Iterator, Sequence

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.trace import FewestRanks, Trace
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
    fewest = max([trace.fewest_ranks, *(sign for work in works for sign in _signs(work))])
    if len(works) < fewest.ranks:
        held = counted(len(works), "rank")
        return f"it has {held}, and {fewest.source} shows at least {fewest.ranks}"
    if len(works) == 1 and (works[0].collectives > 0).any():
        return "it has only one rank, and that runs collectives"
    return None


def _signs(work: Work) -> Iterator[FewestRanks]:
    for name in distinct(work.operations.name[work.members.rows]).tolist():
        if name != UNKNOWN and (found := _COMPILED_FOR.search(work.process.names[name])):
            yield FewestRanks(int(found[1]), "the name of an allreduce kernel")
