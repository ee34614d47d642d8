"""The names that engines and profilers give to their step ranges."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuprobe.model.engine import ENGINES, DraftRange, Traits
from gpuprobe.model.step_fields import StepKind
from gpuprobe.util.columns import UNKNOWN


class Label(NamedTuple):
    kind: StepKind = StepKind.UNKNOWN
    requests: int = UNKNOWN
    tokens: int = UNKNOWN
    context_tokens: int = UNKNOWN
    # An engine's range closes before its sampler runs.
    owns_until_next: bool = False


def _engines_label(traits: Traits, name: str) -> Label | None:
    if (label := traits.read_label(name)) is None:
        return None
    requests, tokens, context = (UNKNOWN if count is None else count for count in label[1:])
    return Label(StepKind[label.kind.upper()], requests, tokens, context, owns_until_next=True)


def draft_range(name: str) -> DraftRange | None:
    return next(filter(None, (one.read_draft_range(name) for one in ENGINES.values())), None)


def _profiler_step(name: str) -> Label | None:
    return Label() if re.match(r"ProfilerStep#\d", name) else None


LabelReader = Callable[[str], Label | None]

# By `step_source`, in order of preference.
LABEL_READERS: dict[str, LabelReader] = {
    **{name: partial(_engines_label, traits) for name, traits in ENGINES.items()},
    "profiler_step": _profiler_step,
}


def any_label(name: str) -> Label:
    """For a range that the user chose: it means what its name says, if it says anything."""
    return next(filter(None, (read(name) for read in LABEL_READERS.values())), Label())
