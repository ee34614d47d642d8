"""Work that belongs to start-up, or to the garbage collector, done while serving."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding


def late_compile(case: Case) -> Iterator[Finding]:
    yield from ()
