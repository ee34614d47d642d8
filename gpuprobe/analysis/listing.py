"""The document that `steps` prints. Its fields are the JSON names, and the rows follow them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from gpuprobe.analysis.caveats import RESTS_ON_A_SAMPLE, list_caveats, long_run_caveats
from gpuprobe.analysis.report import SCHEMA
from gpuprobe.analysis.step_detail import StepDetail
from gpuprobe.analysis.steps import Analysis, Rank
from gpuprobe.analysis.steps.choosing import Chosen, describe_choice
from gpuprobe.util.progress import stage


class Listing(msgspec.Struct):
    schema: int
    synthetic: bool
    step_source: str | None
    caveats: list[str]
    chosen: Chosen | None
    detail: StepDetail | None


def build_listing(
    analysis: Analysis, detail: StepDetail | None = None, gaps: Sequence[str] = ()
) -> Listing:
    caveats = [caveat for caveat in list_caveats(analysis) if caveat != RESTS_ON_A_SAMPLE]
    return Listing(
        schema=SCHEMA,
        synthetic=analysis.trace.synthetic,
        step_source=analysis.step_source,
        caveats=list(dict.fromkeys([*gaps, *caveats])),
        chosen=describe_choice(analysis),
        detail=detail,
    )


def missing_rows(analysis: Analysis, gaps: Sequence[str]) -> list[str]:
    """For the forms that have no place for caveats."""
    damage = [caveat for caveat in analysis.trace.caveats if " damaged" in caveat]
    return list(dict.fromkeys([*gaps, *damage, *long_run_caveats(analysis)]))


def rows_of(analysis: Analysis, parts: Iterable[Rank] | None = None) -> Iterator[dict[str, Any]]:
    """`parts` take the place of its ranks, if it holds only a sample of their steps."""
    rows = _by_rank(analysis, analysis.ranks if parts is None else parts)
    if analysis.choice.slowest:
        return iter(sorted(rows, key=lambda row: -(row["duration_ns"] or 0)))
    return rows


def _by_rank(analysis: Analysis, parts: Iterable[Rank]) -> Iterator[dict[str, Any]]:
    with stage("Writing rows", sum(rank.step_count for rank in analysis.ranks)) as advance:
        for part in parts:
            for row in part.rows():
                yield row
                advance(1)
