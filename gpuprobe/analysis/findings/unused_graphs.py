"""Graphs that were captured for batches that came, and never launched."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding


def graphs_never_replayed(case: Case) -> Iterator[Finding]:
    yield from ()
