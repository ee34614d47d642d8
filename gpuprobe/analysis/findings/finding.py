"""What a rule yields. The fields are the JSON names."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

# A warning is a fault, or a limit on what can be believed. `info` is normal, and worth knowing.
Severity = Literal["warning", "info"]


class Cost(msgspec.Struct):
    """On the median rank concerned. Its figures are null if it is not known."""

    description: str  # a sentence
    kind: Literal["measured", "upper_bound", "estimate"] | None = None
    ns_per_step: float | None = None
    steps: int | None = None  # that bear it
    total_ns: float | None = None
    share: float | None = None  # of the time spent in steps


class Finding(msgspec.Struct):
    id: str
    severity: Severity
    rank: int | None  # null if it concerns several
    message: str
    evidence: dict[str, Any]
    advice: str  # one thing to try
    cost: Cost
    explained_by: str | None = None  # the id of a finding that names its cause, and has none itself

    def __repr__(self) -> str:
        return f"<Finding {self.id} ({self.severity}): {self.message!r}>"


def with_effects(findings: Sequence[Finding]) -> list[tuple[Finding, list[Finding]]]:
    """Each that no other explains, with those that it does."""
    families = [(finding, list[Finding]()) for finding in findings if not finding.explained_by]
    # A draft's unused graphs share their id with the target's, and explain nothing.
    causes = {f.id: effects for f, effects in families if f.evidence.get("model") != "draft"}
    for finding in findings:
        if finding.explained_by:
            causes[finding.explained_by].append(finding)
    return families
