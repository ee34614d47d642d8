"""What NVML's samples show of the GPUs under load."""

from collections.abc import Iterator

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.finding import Finding


def slow_link(case: Case) -> Iterator[Finding]:
    yield from ()


def throttled(case: Case) -> Iterator[Finding]:
    yield from ()
