"""A timeline for the Perfetto viewer."""

from collections.abc import Iterator

from gpuprobe.analysis.steps import Analysis


def render_perfetto(analysis: Analysis) -> Iterator[bytes]:
    raise NotImplementedError
