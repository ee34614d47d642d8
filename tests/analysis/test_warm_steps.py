"""Times rest on warm steps, where a sampled recording has them."""

import numpy as np
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.steps.choosing import choose
from gpuprobe.model.selection import Choice, Indexes
from gpuprobe.model.step_fields import StepKind
from gpuprobe.render.text.report import render_report
from tests.support.long_runs import MS, LongRun, trace_of


def report_of(later_steps, later_batch=8, choice=None):
    index = np.arange(500)
    later = (index >= 200) & (index < 200 + later_steps)
    run = LongRun(
        kind=np.full(500, StepKind.DECODE),
        eager=index < 0,
        tokens=np.where(later, later_batch, 8),
        period=np.where(index < 20, 30 * MS, 10 * MS),
        timed=(index < 20) | later,
    )
    return build_report(choose(analyse(trace_of([run.process()])), choice or Choice()))


@pytest.mark.parametrize(
    ("later_steps", "later_batch", "ms", "left_out"),
    [(11, 8, 10, 19), (4, 8, 10, 19), (3, 8, 30, 0), (11, 64, 30, 0), (0, 8, 30, 0)],
)
def test_the_first_window_gives_way_to_enough_typical_steps(later_steps, later_batch, ms, left_out):
    report = report_of(later_steps, later_batch)
    decode = report.kinds["decode"]
    assert (decode.wall_ns.median, decode.cold_steps_left_out) == (ms * MS, left_out)
    said = "19 warm-up steps left out" in " ".join(render_report(report).split())
    assert said == bool(left_out)


def test_a_choice_does_not_make_cold_steps_warm():
    decode = report_of(11, choice=Choice(indexes=Indexes(2, None))).kinds["decode"]
    assert (decode.wall_ns.median, decode.cold_steps_left_out) == (10 * MS, 18)
