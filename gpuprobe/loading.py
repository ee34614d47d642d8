"""From paths to an analysis, for the command line and the Python API alike."""

from collections.abc import Sequence
from pathlib import Path

from gpuprobe.analysis.choosing import choose
from gpuprobe.analysis.steps import Analysis, analyse
from gpuprobe.options import Choice, compile_step
from gpuprobe.progress import stage
from gpuprobe.readers import read_inputs


def load_analysis(inputs: Sequence[Path], step: str | None, choice: Choice) -> Analysis:
    pattern = compile_step(step)
    with stage("Reading"):
        trace = read_inputs(inputs)
    with stage("Analysing steps"):
        return choose(analyse(trace, pattern), choice)
