"""The document that `steps` prints. Its fields are the JSON names, and the rows follow them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from gpuprobe.analysis.caveats import list_caveats
from gpuprobe.analysis.choosing import Chosen, describe_choice
from gpuprobe.analysis.report import SCHEMA
from gpuprobe.analysis.step_detail import StepDetail
from gpuprobe.analysis.steps import Analysis
from gpuprobe.progress import stage


class Listing(msgspec.Struct):
    schema: int
    synthetic: bool
    step_source: str | None
    caveats: list[str]
    chosen: Chosen | None
    detail: StepDetail | None


def build_listing(analysis: Analysis, detail: StepDetail | None = None) -> Listing:
    return Listing(
        schema=SCHEMA,
        synthetic=analysis.trace.synthetic,
        step_source=analysis.step_source,
        caveats=list_caveats(analysis),
        chosen=describe_choice(analysis),
        detail=detail,
    )


def rows_of(analysis: Analysis) -> Iterator[dict[str, Any]]:
    rows = _by_rank(analysis)
    if analysis.choice.slowest:
        return iter(sorted(rows, key=lambda row: -(row["duration_ns"] or 0)))
    return rows


def _by_rank(analysis: Analysis) -> Iterator[dict[str, Any]]:
    with stage("Writing rows", sum(len(rank.places) for rank in analysis.ranks)) as advance:
        for rank in analysis.ranks:
            for row in rank.rows():
                yield row
                advance(1)
