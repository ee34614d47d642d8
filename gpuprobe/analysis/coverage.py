"""How much of a server's work a verdict is about."""

from collections.abc import Sequence

import msgspec
import numpy as np

from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.util.columns import Bools
from gpuprobe.util.words import counted, percent, shares_text, step_noun

# A step of unknown kind may decode, too.
OTHER_DECODING_KINDS = ("mixed", "unknown")
# More than one long prompt takes, so that they show a load and not a request.
LATEST_OF_ALL_KINDS = 1000


class Coverage(msgspec.Struct):
    steps: int  # that were judged, on the median rank
    of_steps: int  # that had work
    share: float  # over all ranks
    decoding_share: float | None  # of the decoding requests of all steps
    message: str


def _of_kind(rank: Rank, kind: str) -> Bools:
    return Requirement(kind, "graph").matching(rank)


def _decoding(rank: Rank, rows: Bools) -> int:
    """Requests that got a token. A mixed step holds at least one that is being prefilled."""
    steps = rank.steps
    decodes = np.isin(steps["kind"], (StepKind.DECODE, StepKind.MIXED, StepKind.UNKNOWN))
    requests = (steps["requests"] - (steps["kind"] == StepKind.MIXED)).clip(min=1)
    return int((requests.astype(np.int64) * steps["count"]).sum(where=rows & decodes))


def decodes_mostly_in(rank: Rank, kind: str, or_by_steps: bool = True) -> bool:
    """By requests, against its pure decode steps."""
    rank = rank.counted
    own, pure = _of_kind(rank, kind), _of_kind(rank, "decode")
    outnumbers = or_by_steps and rank.count(own) > rank.count(pure)
    return outnumbers or _decoding(rank, own) > _decoding(rank, pure)


def latest_steps(ranks: Sequence[Rank]) -> list[Rank]:
    """Of the ranks that have more, and whose latest are all there."""
    found = []
    for rank in ranks:
        rows = np.flatnonzero(rank.not_empty)[-LATEST_OF_ALL_KINDS:]
        if len(rows) == LATEST_OF_ALL_KINDS and np.ptp(rank.stretch[rows]) == 0:
            found.append(rank.take(np.arange(len(rank.places)) >= rows[0]))
    return found


def coverage_of(analysis: Analysis, requirements: Sequence[Requirement]) -> Coverage | None:
    """The kinds that --kind leaves out are work too."""
    ranks, choice = analysis.ranks, analysis.choice
    if choice.kinds:
        ranks = choose(analysis, choice._replace(kinds=(), slowest=None)).ranks

    def is_judged(rank: Rank) -> Bools:
        judged: Bools = np.logical_or.reduce([wanted.matching(rank) for wanted in requirements])
        return judged & np.isin(rank.steps["kind"], choice.step_kinds)

    work = Selection(ranks, lambda r: is_judged(r) | (_of_kind(r, "any") & ~_of_kind(r, "dummy")))
    judged, rest = work.where(is_judged), work.where(lambda rank: ~is_judged(rank))
    if not judged.parts:
        return None
    share = sum(judged.counts) / sum(work.counts)
    decoding, all_decoding = (sum(_decoding(*part) for part in s.parts) for s in (judged, work))
    decoding_share = decoding / all_decoding if all_decoding else None
    message = f"This covers {percent(share)} of the steps with work"
    if decoding_share is not None and rest.parts:
        message += f", and {percent(decoding_share)} of the decoding"
    others = []
    for kind in rest.shares("kind", StepKind):
        own = Selection(ranks, Requirement(kind, "graph").matching).where(lambda r: ~is_judged(r))
        steps = counted(own.size, step_noun(kind)) + " of unknown kind" * (kind == "unknown")
        others.append(f"{steps} (path: {shares_text(own.shares('path', StepPath))})")
    message += f". Not judged: {', '.join(others)}." if others else "."
    return Coverage(judged.size, work.size, share, decoding_share, message)
