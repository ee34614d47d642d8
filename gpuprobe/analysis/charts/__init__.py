"""The series that the HTML report draws."""

import msgspec

from gpuprobe.analysis.steps import Analysis


class Charts(msgspec.Struct):
    pass


def build_charts(analysis: Analysis) -> Charts:
    raise NotImplementedError
