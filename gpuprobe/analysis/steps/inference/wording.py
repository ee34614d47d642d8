"""What the verdict and the caveats say of inferred steps."""

from collections.abc import Sequence

from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.steps.inference.outside import Outside
from gpuprobe.util.words import counted, percent, ranks_text

# With more of the work than this outside the steps, the verdict itself says so.
_NOTABLE_SHARE = 0.1


class Inference:
    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.outside = {
            rank.number: rank.outside_steps for rank in ranks if not rank.finished.all()
        }

    def note(self) -> str:
        """To follow a verdict's message."""
        share, what = max(map(_share, self.outside.values()), default=(0, ""))
        outside = f" {percent(share)} of {what} outside them." if share > _NOTABLE_SHARE else ""
        return " Steps were inferred and have no known kind." + outside

    def outside_text(self) -> str:
        """Of the rank that has most, or "" if every launch is in a step."""
        rank = max(self.outside, key=lambda number: self.outside[number].launches, default=None)
        if rank is None or not (most := self.outside[rank]).launches:
            return ""
        time = f" and {percent(most.gpu_share)} of the GPU time" if most.gpu_share else ""
        where = f" on rank {rank}" if len(self.ranks) > 1 else ""
        return (
            f"Outside the inferred steps (start-up, prefill or other work): {most.launches:,} of "
            f"{counted(most.all_launches, 'launch')}{time}{where}."
        )

    def doubt(self, met: Sequence[int], min_share: float) -> str:
        """Why the steps prove nothing, or "" if they would even with every doubtful pass."""
        doubts = {}
        for rank, good in zip(self.ranks, met, strict=True):
            passes = self.outside[rank.number].doubtful_passes if rank.number in self.outside else 0
            if passes and good / (int(rank.not_empty.sum()) + passes) < min_share:
                doubts[rank.number] = passes
        if not doubts:
            return ""
        where = f" on {ranks_text(doubts)}" if len(self.ranks) > 1 else ""
        return (
            f"about {counted(max(doubts.values()), 'eager pass')}{where} among the inferred steps "
            "may be prefill, or decode that fell back to eager. `gpuprobe record` tells them "
            "apart."
        )


def why_none_match(noun: str, path: str, where: str) -> str:
    if noun in ("step", "unknown step"):
        return f"no step could be inferred{where}."
    return f"nothing says which steps are {noun}s. Judge them all with --require any={path}."


def _share(outside: Outside) -> tuple[float, str]:
    if outside.gpu_share is None:
        return outside.launches / max(outside.all_launches, 1), "the launches lie"
    return outside.gpu_share, "the GPU time lies"
