"""The engine runs in another graph mode than was asked for."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding


def mode_downgraded(case: Case) -> Iterator[Finding]:
    yield from ()
