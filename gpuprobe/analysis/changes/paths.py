"""Where decode took another path, and kept to it for some steps."""

import numpy as np

from gpuprobe.analysis.changes.rows import DecodeRows, Turn
from gpuprobe.model.step_fields import StepPath
from gpuprobe.util.columns import Bools, Ints, starts_of_runs


def paths_differ(old: Ints, new: Ints) -> Bools:
    # Graphs of unknown size may be the very ones whose size a timing window shows.
    only_seen_better = ((old == StepPath.GRAPH) & (new != StepPath.EAGER)) | (
        (new == StepPath.GRAPH) & (old != StepPath.EAGER)
    )
    differs: Bools = (old != new) & ~only_seen_better
    return differs


def path_turns(decode: DecodeRows, in_a_row: int) -> list[Turn]:
    paths = decode.rank.steps["path"]
    rows = np.flatnonzero(decode.chosen & (paths != StepPath.UNKNOWN))
    path = paths[rows]
    firsts = np.flatnonzero(starts_of_runs(path) | starts_of_runs(decode.stretch[rows]))
    lengths = np.diff(firsts, append=len(rows))
    holds = lengths >= in_a_row
    firsts, lasts = firsts[holds], (firsts + lengths - 1)[holds]
    old, new = path[lasts[:-1]], path[firsts[1:]]
    differs = paths_differ(old, new)
    pairs = zip(rows[lasts[:-1][differs]].tolist(), rows[firsts[1:][differs]].tolist(), strict=True)
    return [Turn("path", before, after) for before, after in pairs]
