"""What the verdict and the caveats say of inferred steps."""

from collections.abc import Sequence

from gpuprobe.analysis.inference.outside import Outside, work_outside
from gpuprobe.analysis.steps import Rank
from gpuprobe.words import counted, percent, ranks_text

# With more of the work than this outside the steps, the verdict itself says so.
_NOTABLE_SHARE = 0.1


def inferred_note(ranks: Sequence[Rank]) -> str:
    note = " Steps were inferred and have no known kind."
    share, what = max(map(_share, _outside(ranks).values()), default=(0, ""))
    return note + (f" {percent(share)} of {what} lies outside them." if share > _NOTABLE_SHARE else "")


def outside_text(ranks: Sequence[Rank]) -> str:
    """Of the rank that has most, or "" if every launch is in a step."""
    outside = _outside(ranks)
    if not outside:
        return ""
    rank = max(outside, key=lambda number: outside[number].launches)
    most = outside[rank]
    if not most.launches:
        return ""
    time = f" and {percent(most.gpu_share)} of the GPU time" if most.gpu_share else ""
    where = f" on rank {rank}" if len(ranks) > 1 else ""
    return (
        f"In no inferred step, as start-up, prefill or other work: {most.launches:,} of "
        f"{counted(most.all_launches, 'launch')}{time}{where}."
    )


def doubt_text(ranks: Sequence[Rank], met: Sequence[int], min_share: float) -> str:
    """Why the steps prove nothing, or "" if they would do even with every doubtful pass."""
    outside = _outside(ranks)
    doubts = {
        rank.number: passes
        for rank, good in zip(ranks, met, strict=True)
        if (passes := outside[rank.number].doubtful_passes if rank.number in outside else 0)
        and good / (int(rank.not_empty.sum()) + passes) < min_share
    }
    if not doubts:
        return ""
    where = f" on {ranks_text(doubts)}" if len(ranks) > 1 else ""
    return (
        f"about {counted(max(doubts.values()), 'eager pass')}{where} among the inferred steps "
        "may be prefill, or decode that fell off the graph. `gpuprobe record` tells them apart."
    )


def _outside(ranks: Sequence[Rank]) -> dict[int, Outside]:
    """For the ranks that have steps and other work too."""
    mixed = (rank for rank in ranks if not rank.finished.all())
    return {rank.number: work_outside(rank.work, rank.finished) for rank in mixed}


def _share(outside: Outside) -> tuple[float, str]:
    if outside.gpu_share is None:
        return outside.launches / max(outside.all_launches, 1), "the launch count"
    return outside.gpu_share, "the GPU time"
