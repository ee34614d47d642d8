"""Synthetic torch traces whose replayed allreduces have sizes, as the recorder gives them."""

import json
import re
from itertools import cycle

from gpuprobe.synthetic.schedule import ALLREDUCE, KERNEL_NAMES, Scenario, build_schedule
from tests.support.torch_writer import write_torch

_KERNEL = re.compile(rf'"name": {re.escape(json.dumps(KERNEL_NAMES[ALLREDUCE]))}[^{{]*{{')


def write_sized_traces(folder, sizes, scenario=None):
    """The calls take `sizes` in turn. By default a step has 9, on each of 2 ranks."""
    scenario = scenario or Scenario(ranks=2, steps=4, layers=4)
    schedule = build_schedule(scenario)
    folder.mkdir(exist_ok=True)
    for rank in range(scenario.ranks):
        write_torch(schedule, rank, path := folder / f"{rank}.json")
        path.write_text(_with_sizes(path.read_text(), cycle(sizes)))


def _with_sizes(text, sizes):
    return _KERNEL.sub(
        lambda kernel: f'{kernel[0]}"In msg nelems": {next(sizes) // 2}, "dtype": "BFloat16",', text
    )
