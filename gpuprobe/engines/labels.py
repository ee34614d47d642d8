"""What the name of one of an engine's profiler ranges can say."""

from typing import NamedTuple

COUNT = r"\d{1,12}"


class StepLabel(NamedTuple):
    kind: str  # one of native.STEP_KINDS
    requests: int | None
    tokens: int | None
    context_tokens: int | None = None


class DraftRange(NamedTuple):
    """A range that holds a draft model's part of a step."""

    may_lead: bool  # It may draft for the verification that follows, and not extend the last one.
    is_label: bool  # A label owns the calls until the next one, and a stage only those inside it.
