"""One side of a comparison, from any input, and which of its rows stand beside the other's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from gpuprobe.analysis.caveats import (
    SYNTHETIC,
    list_caveats,
    waits_for_other_ranks,
)
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.missing import find_missing
from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.setup import Setup, describe_setup
from gpuprobe.analysis.steps import Analysis
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.analysis.verify import Verdict, verify
from gpuprobe.model.step_fields import StepKind
from gpuprobe.upgrade.diff.batches import LIKE_TOKENS
from gpuprobe.upgrade.results.latency import Latency
from gpuprobe.upgrade.results.result import KIND_OF_ROW, Acceptance, Answer, Load, Outcome
from gpuprobe.upgrade.results.sample import StepSample, sample_steps

# The one row of an input with no steps.
WHOLE_RUN = "run"
_KINDS = ("decode", "unknown", "mixed", "prefill")
_STRAY_SHARE = 0.1  # of steps outside the choice, beyond which they may hide a change
_LENGTHS = ("input_tokens", "output_tokens")


@dataclass(frozen=True)
class SideRow:
    name: str
    kind: str | None
    steps: StepSample | None = None
    load: Load | None = None  # only where the workload is known
    latency: Latency | None = None
    repeats: list[Latency] = field(default_factory=list)
    status: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Side:
    name: str
    rows: list[SideRow]
    setup: Setup
    synthetic: bool
    caveats: list[str]
    lacks: str | None = None  # what is missing from it, so that it can pass for nothing
    dispatch_includes_waits: bool = False
    warm: bool | None = None
    correctness: Outcome | None = None  # null where no answer was asked for
    answers: list[Answer] = field(default_factory=list)
    required: Verdict | None = None  # what `accept` found of its own requirements
    ends_eager: frozenset[str] = frozenset()  # the kinds that fell from graphs, and stayed so
    covered: tuple[int, int] | None = None  # when its first and last steps began, in Unix time

    def shares_time_with(self, other: "Side") -> bool:
        if not (self.covered and other.covered):
            return True
        return self.covered[0] <= other.covered[1] and other.covered[0] <= self.covered[1]

    def holds_the_run_of(self, other: "Side") -> bool:
        """Two runs never agree in every time."""
        samples = [row.steps for row in self.rows if row.steps]
        has_times = any(s.timed or s.untraced for s in samples) or any(r.latency for r in self.rows)
        return has_times and (self.rows, self.answers) == (other.rows, other.answers)


def side_of_analysis(name: str, analysis: Analysis) -> Side:
    rows = []
    for kind in _KINDS:
        steps = Selection(analysis.ranks, Requirement(kind, "graph").matching)
        if steps.size:
            rows.append(SideRow(kind, kind, sample_steps(steps)))
    setup = describe_setup(analysis)
    setup.engine.name = Case(analysis).engine.name
    lacks = missing.what if (missing := find_missing(analysis)) else None
    if any(
        rank.process.folded and rank.process.folded.unchosen_steps > _STRAY_SHARE * rank.step_count
        for rank in analysis.ranks
    ):
        lacks = lacks or (
            "the per-step records at one end of the selection, so steps outside it are counted too"
        )
    return Side(
        name=name,
        rows=rows,
        setup=setup,
        synthetic=analysis.trace.synthetic,
        caveats=[caveat for caveat in list_caveats(analysis) if caveat != SYNTHETIC],
        lacks=lacks and lacks + " (choose with --rank)" * analysis.lacks_ranks,
        dispatch_includes_waits=waits_for_other_ranks(analysis),
        ends_eager=frozenset(
            c.kind for c in verify(analysis).checks for r in c.ranks if r.failed_lately
        ),
        covered=_covered(analysis),
    )


def _covered(analysis: Analysis) -> tuple[int, int] | None:
    times = [r.steps["time"] for r in analysis.ranks if r.process.wall_clock and len(r.places)]
    if not times:
        return None
    return min(int(own.min()) for own in times), max(int(own.max()) for own in times)


def side_of_result(name: str, result: Acceptance, kinds: Collection[str] = ()) -> Side:
    """With `kinds`, only the workloads that are meant to produce such steps."""
    rows = [
        SideRow(
            name=row.name,
            kind=KIND_OF_ROW.get(row.name),
            steps=row.steps if row.steps and row.steps.steps else None,
            load=row.load,
            latency=row.latency,
            repeats=row.repeats,
            status=row.status,
            reason=row.reason,
        )
        for row in result.rows
        if not kinds or KIND_OF_ROW.get(row.name) in kinds
    ]
    required = result.required
    if required and kinds:
        of_kinds = {*kinds, "any", *["draft"] * ("decode" in kinds)}
        checks = [check for check in required.checks if check.kind in of_kinds]
        required = msgspec.structs.replace(required, checks=checks)
    return Side(
        name=name,
        rows=rows,
        setup=result.setup,
        synthetic=result.synthetic,
        caveats=[caveat for caveat in result.caveats if caveat != SYNTHETIC],
        lacks=result.lacks,
        dispatch_includes_waits=result.setup.engine.has_several_groups,
        warm=result.warm,
        correctness=_own_correctness(result.answers),
        answers=result.answers,
        required=required,
    )


def _own_correctness(answers: Sequence[Answer]) -> Outcome | None:
    """The result's own verdict may rest on a baseline that is neither of these runs."""
    return worst([answer.verdict for answer in answers]) if answers else None


def worst(verdicts: list[Outcome]) -> Outcome:
    order: tuple[Outcome, ...] = ("failed", "unknown", "passed")
    return min(verdicts, key=order.index, default="unknown")


class Pair(NamedTuple):
    name: str
    old: SideRow | None
    new: SideRow | None

    @property
    def rows(self) -> list[SideRow]:
        return [row for row in (self.old, self.new) if row]

    @property
    def kind(self) -> str | None:
        kinds = [row.kind for row in self.rows if row.kind]
        return min(kinds, key=_KINDS.index, default=None)

    @property
    def had_one_load(self) -> bool:
        return sum(row.load is not None for row in self.rows) == 2 and not self.load_changes

    @property
    def had_other_lengths(self) -> bool:
        """And no way to find the steps whose contexts were alike all the same."""
        can_match = all(row.steps and row.steps.knows_contexts for row in self.rows)
        return not can_match and any(name in self.load_changes for name in _LENGTHS)

    @property
    def load_changes(self) -> dict[str, tuple[float | None, float | None]]:
        """Another seed gives other words, and the same work."""
        if not (self.old and self.old.load and self.new and self.new.load):
            return {}
        old, new = map(msgspec.structs.asdict, (self.old.load, self.new.load))
        return {
            name: (old[name], new[name])
            for name in old
            if name != "seed" and not _are_alike(name, old[name], new[name])
        }


def _are_alike(name: str, old: float | None, new: float | None) -> bool:
    """A benchmark's lengths are means, which move with where each answer happened to end."""
    if name in _LENGTHS and old and new:
        return max(old, new) <= LIKE_TOKENS * min(old, new)
    return old == new


def pair_rows(old: Side, new: Side) -> list[Pair]:
    """A trace's kind of step stands beside every workload of that kind."""
    pairs = []
    for row in new.rows:
        found = [
            Pair((partner if _says_more(partner, row) else row).name, partner, row)
            for partner in _partners(row, new, old)
        ]
        pairs += found or [Pair(row.name, None, row)]
    paired = {id(pair.old) for pair in pairs}
    pairs += [Pair(row.name, row, None) for row in old.rows if id(row) not in paired]
    return pairs or [Pair(WHOLE_RUN, None, None)]


def _says_more(row: SideRow, other: SideRow) -> bool:
    return bool(row.load and not other.load) or other.name == StepKind.UNKNOWN.label


def _partners(row: SideRow, own: Side, other: Side) -> list[SideRow]:
    if named := [candidate for candidate in other.rows if candidate.name == row.name]:
        return named
    return [
        candidate
        for candidate in other.rows
        if Pair("", row, candidate).had_one_load
        or (not (row.load and candidate.load) and _kind(row, own) == _kind(candidate, other))
    ]


def _kind(row: SideRow, side: Side) -> str | None:
    """As for `verify`, steps count as decode where none has a known kind."""
    return "decode" if row.kind == "unknown" and len(side.rows) == 1 else row.kind
