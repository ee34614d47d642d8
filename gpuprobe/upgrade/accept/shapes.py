"""Which recorded steps a workload caused, and whether they had the shape that it is for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.summary.selection import Selection
from gpuprobe.live.recording.run import RecordedRun
from gpuprobe.model.step_fields import StepKind
from gpuprobe.upgrade.results.kernel_times import IN_A_FILE
from gpuprobe.upgrade.results.result import KIND_OF_ROW, Row
from gpuprobe.upgrade.results.sample import sample_steps
from gpuprobe.util.columns import UNKNOWN, Bools
from gpuprobe.util.words import counted, percent, shares_text

_Counts = dict[tuple[str | None, int | None], int]  # of steps begun, by host and pid
Span = tuple[_Counts, _Counts]  # before and after

_WORKING = (StepKind.DECODE, StepKind.PREFILL, StepKind.MIXED, StepKind.UNKNOWN)
_CROWDED_SHARE = 0.1  # SGLang runs a finished request for one step more.


class Ledger:
    """It goes by step numbers, since the ranks' clocks need not agree with ours."""

    def __init__(self, folder: Path | None) -> None:
        self._run = folder and RecordedRun(folder)
        self.sees_launches = False

    @contextmanager
    def noting(self, spans: list[Span]) -> Iterator[None]:
        before = self._counts()
        try:
            yield
        finally:
            spans.append((before, self._counts()))

    def _counts(self) -> _Counts:
        snapshots = self._run.poll().ranks if self._run else []
        self.sees_launches = any(
            snapshot.all_graph_launches or snapshot.all_kernel_launches for snapshot in snapshots
        )
        return {(snapshot.host, snapshot.pid): snapshot.steps_begun for snapshot in snapshots}


def _within(rank: Rank, spans: Sequence[Span]) -> Bools:
    numbers, key = rank.markers.number[rank.places], (rank.process.host, rank.process.pid)
    rows = np.zeros(len(numbers), bool)
    for before, after in spans:
        rows |= (numbers >= before.get(key, 0)) & (numbers < after.get(key, 0))
    return rows


def narrowed(analysis: Analysis, spans: Sequence[Span]) -> Analysis:
    return replace(analysis, ranks=[rank.take(_within(rank, spans)) for rank in analysis.ranks])


def _has_shape(name: str, rank: Rank) -> Bools:
    has_kind = rank.steps["kind"] == StepKind[KIND_OF_ROW[name].upper()]
    requests = rank.steps["requests"]
    return has_kind & {"single": requests == 1, "batch": requests > 1, "mixed": True}[name]


def confirm(row: Row, analysis: Analysis, measured: list[Span], timed: list[Span]) -> list[str]:
    """Gives the row its steps, and its status unless it has failed. Returns caveats."""
    working = Selection(
        analysis.ranks, lambda rank: _within(rank, measured) & np.isin(rank.steps["kind"], _WORKING)
    )
    shaped = Selection(
        analysis.ranks, lambda rank: _within(rank, measured + timed) & _has_shape(row.name, rank)
    )
    if row.status != "failed":
        row.status, row.reason = "unconfirmed", _why_unconfirmed(analysis, working)
        if row.reason is None:
            row.reason = _why_not_exercised(row, analysis, working)
            row.status = "not-exercised" if row.reason else "exercised"
    if shaped.size and row.status in ("exercised", "failed"):
        row.steps = sample_steps(shaped, IN_A_FILE)
    caveats = []
    crowded = working.where(lambda rank: rank.steps["requests"] > (row.load.concurrency or np.inf))
    if crowded.size > _CROWDED_SHARE * working.size:
        caveats.append(
            f"The server had other traffic: {percent(min(crowded.size / working.size, 1))} of the "
            f"steps during {row.name} held more requests than were sent."
        )
    if traced := working.where(lambda rank: rank.steps["traced"] == 1).size:
        caveats += [
            f"Kernels were being timed in {percent(share)} of the measured steps of {row.name}, "
            "which slows them."
            for share in [min(traced / working.size, 1)]
            if share > 0.02 and any(rank.process.used_gpu for rank in analysis.ranks)
        ]
    return caveats


def _why_unconfirmed(analysis: Analysis, working: Selection) -> str | None:
    if analysis.step_source not in ("hooks", None):
        return "the hooks did not mark the recording's steps; record vLLM or SGLang, with no --step"
    if not working.size:
        if any(rank.process.ends_early for rank in analysis.ranks):
            return "the recording had ended before it ran"
        return "no step was recorded while it ran, so the recording may not be of this server"
    if working.mostly(
        lambda r: (r.steps["kind"] == StepKind.UNKNOWN) | (r.steps["requests"] == UNKNOWN)
    ):
        return "the recorded steps do not show their batch contents"
    return None


def _why_not_exercised(row: Row, analysis: Analysis, working: Selection) -> str | None:
    engine, shaped = analysis.trace.engine, working.where(lambda rank: _has_shape(row.name, rank))
    decoding = working.where(lambda rank: rank.steps["kind"] == StepKind.DECODE)
    if row.name == "mixed":
        if shaped.size >= max(len(row.repeats), 1):
            return None
        seen = f"{shaped.size:,} of {counted(working.size, 'step')} mixed prefill with decode"
        if (flag := engine.traits.mixed_steps_flag) and not shaped.size:
            return (
                f"{seen}: {engine.traits.title} does so only with {flag}. To leave this row out, "
                "give --workload single --workload batch"
            )
        return seen + ("; raise --rate" if row.load.rate else "")
    if shaped.size and 2 * shaped.size >= decoding.size:
        return None
    if not decoding.size:
        return f"no step decoded; they were {shares_text(working.shares('kind', StepKind))}"
    wanted = "one request alone" if row.name == "single" else "several requests"
    cause = ": the scheduler admits one" if engine.max_requests == 1 else ""
    return f"{shaped.size:,} of {counted(decoding.size, 'decode step')} held {wanted}{cause}"
