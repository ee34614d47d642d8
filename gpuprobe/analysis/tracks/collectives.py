"""The track of a rank's collectives, each divided into waiting and transfer."""

from collections.abc import Iterator, Mapping

import numpy as np

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.collectives import RankCollectives
from gpuprobe.analysis.steps.identities import identify, message_bytes
from gpuprobe.analysis.tracks.track import Details, Track, Words
from gpuprobe.analysis.tracks.work import WorkTracks
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.util.columns import UNKNOWN, Ints, at, find

_PARTS = ("waiting", "transfer", "transfer (came last)", "(not split)")
_WAITING, _TRANSFER, _CAME_LAST, _UNSPLIT = range(len(_PARTS))


def collectives(
    rank: Rank, tracks: WorkTracks, matched: Mapping[int, RankCollectives]
) -> Iterator[Track]:
    work, found = rank.work, matched[rank.number]
    rows = tracks.shown(work.collective > 0, work.step_of_operation)
    slot, seen = find(found.rows, rows), identify(rank, rows)
    start, end = work.operations.start[rows], work.operations.end[rows]
    transfer, last_rank = at(found.transfer, slot), at(found.last_rank, slot)
    divide = np.where(transfer == UNKNOWN, start, end - transfer)
    waited = np.flatnonzero(divide > start)
    # The waits come first, and then the rest of each collective.
    whose = np.concatenate((waited, np.arange(len(rows))))

    def details(parts: Ints) -> Details:
        own = whose[parts]
        operation, place, split = rows[own], slot[own], transfer[own] != UNKNOWN
        part = np.select(
            [parts < len(waited), ~split, last_rank[own] == rank.number],
            [_WAITING, _UNSPLIT, _CAME_LAST],
            _TRANSFER,
        )
        step = work.step_of_operation[operation]
        arguments = {
            "step": tracks.index(step),
            "position": np.where(place == UNKNOWN, UNKNOWN, place - at(found.first, step)),
            "bytes": message_bytes(work, operation),
            "transfer_ns": transfer[own],
            "wait_ns": np.where(split, divide[own] - start[own], UNKNOWN),
            "last_rank": last_rank[own],
        }
        backend = Words(seen.backend[own], seen.backends.__getitem__)
        group = Words(seen.group[own], dict(enumerate(seen.groups)).get)
        name = Words(work.collective[operation] * len(_PARTS) + part, _part_name)
        return Details(name, "collective", {**arguments, "backend": backend, "group": group})

    yield Track(
        "Collectives",
        "The collective kernels from the stream tracks. The shortest kernel among the ranks "
        "estimates the transfer, and its rank arrived last.",
        "slices",
        np.arange(len(whose)),
        np.concatenate((start[waited], divide)),
        np.concatenate((divide[waited], end)),
        details,
    )


def _part_name(code: int) -> str:
    kind, part = divmod(code, len(_PARTS))
    is_named = kind not in (Collective.OTHER, Collective.AMBIGUOUS)
    return f"{Collective(kind).name.lower() if is_named else 'collective'} {_PARTS[part]}"
