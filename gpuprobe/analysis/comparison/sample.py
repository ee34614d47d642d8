"""What a comparison needs of some steps. It is small enough to keep, without the trace."""

import msgspec

from gpuprobe.analysis.summary import Selection, Spread
from gpuprobe.vocabulary import Evidence, StepPath
from gpuprobe.words import shares_text


class StepSample(msgspec.Struct, kw_only=True):
    steps: int  # on the median rank
    requests: Spread | None
    tokens: Spread | None
    paths: dict[str, float]
    draft_paths: dict[str, float]
    declared_paths: dict[str, float]
    evidence: dict[str, float]
    reasons: dict[str, float]

    @property
    def path_text(self) -> str:
        """A claim is never worded as something seen."""
        if set(self.paths) - {"unknown"}:
            return shares_text(self.paths)
        if self.declared_paths:
            return f"{shares_text(self.declared_paths)} (declared, not proven)"
        return "not known"


def sample_steps(steps: Selection) -> StepSample:
    """Give the steps inside timing windows too: they are kept apart from the others here."""
    return StepSample(
        steps=steps.size,
        requests=steps.spread("requests"),
        tokens=steps.spread("tokens"),
        paths=steps.shares("path", StepPath),
        draft_paths=steps.draft_paths(),
        declared_paths=steps.shares("declared_path", StepPath, skip=StepPath.UNKNOWN),
        evidence=steps.shares("evidence", Evidence, skip=Evidence.NONE),
        reasons=steps.reasons(),
    )
