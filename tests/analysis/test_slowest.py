"""`steps --slowest`, and the table that `steps` prints."""

import csv
from itertools import count, islice

import pytest

from gpuprobe import loading
from gpuprobe.analysis.listing import build_listing
from gpuprobe.analysis.steps import analyse
from gpuprobe.model.step_fields import StepKind
from gpuprobe.render.text.steps import render_steps
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.time_of_day import SECOND, iso_time
from tests.support.commands import give_input, invoke, json_of, text_of
from tests.support.common import real_trace
from tests.support.long_runs import MS, LongRun, trace_of
from tests.support.timelines import EMPTY, Timeline

NOW = 1_798_698_615 * SECOND


@pytest.fixture
def trace(monkeypatch):
    run = LongRun.steady(1000)
    run.kind[:], run.eager[:], run.period[:] = StepKind.DECODE, False, 10 * MS
    run.kind[700], run.period[[300, 500, 700]] = StepKind.PREFILL, (40 * MS, 50 * MS, 90 * MS)
    first = run.process(0)
    run.period[300] += MS
    made = trace_of([first, run.process(1)])
    for process in made.processes:
        process.wall_clock = [(0, NOW)]
    monkeypatch.setattr(loading, "open_inputs", lambda *_: made)
    return made


def slowest(*options):
    rows = json_of("steps", "run", "--slowest", *options)["steps"]
    return [(row["rank"], row["index"]) for row in rows]


def test_each_step_is_listed_once_and_the_worst_first(trace):
    assert slowest(3) == [(0, 700), (0, 500), (1, 300)]
    assert slowest(1, "--kind", "decode", "--rank", 1) == [(1, 500)]
    assert slowest(1, "--until", iso_time(NOW + 4 * SECOND)) == [(1, 300)]
    assert len(slowest(10**30)) == 1000
    rows = csv.DictReader(text_of("steps", "run", "--slowest", 2, "--format", "csv").splitlines())
    assert [row["duration_ns"] for row in rows] == ["90000000", "50000000"]
    lines = text_of("steps", "run", "--slowest", 2).splitlines()
    assert [line.split()[-1] for line in lines[2:4]] == ["~90.00", "~50.00"]
    assert lines[2].split()[2] == iso_time(NOW + 7071 * MS)[11:23]
    assert lines[-1] == "Showing only the 2 slowest of the steps."


def test_other_groups_have_steps_of_their_own(trace):
    trace.processes[1].group = 1
    assert slowest(2) == [(0, 700), (1, 700)]


def test_steps_with_no_number_are_paired_by_time(monkeypatch):
    lines = [Timeline(pid=1), Timeline(pid=2)]
    for line, starts in zip(lines, ([0, 100, 400, 600], [105, 410, 605]), strict=True):
        for start in starts:
            line.label(start).call(start + 1)
        line.label(700, name=EMPTY).label(9000, name=EMPTY)
    give_input(monkeypatch, *lines)
    assert slowest(3) == [(1, 0), (0, 2), (0, 0)]


def test_a_count_below_one_is_refused(trace):
    with pytest.raises(GpuprobeError, match="as 5"):
        invoke("steps", "run", "--slowest", 0)


def test_the_table_streams_and_never_outgrows_the_screen(trace):
    analysis = analyse(trace)
    rows = list(analysis.ranks[0].rows())
    wide = {"tokens": 99_999, "requests": 10_000, "path": "piecewise", "draft_path": "piecewise"}
    wide |= {"kind": "prefill", "duration_ns": 86_400 * SECOND}
    endless = (
        rows[i % 1000] | {"index": 10**8 + i, "time": iso_time(NOW + i * 60 * SECOND)} | more
        for i in count()
        for more in [wide if i > 700 else {}]
    )
    lines = "".join(islice(render_steps(build_listing(analysis), endless), 6)).splitlines()
    assert max(map(len, lines)) <= 100
    assert sum(line.startswith("   0 1000") for line in lines) == 2500
    days = {line.split()[2] for line in lines if line.startswith("rank")}
    assert days == {iso_time(NOW + i * 60 * SECOND)[:10] for i in range(2500)}


def test_a_timed_step_keeps_its_parts_beside_the_time_of_day():
    lines = text_of("steps", real_trace("nsys/vllm-2gpu-nccl.sqlite")).splitlines()
    assert max(map(len, lines)) <= 100
    assert lines[1].split() == ["compute", "comm", "launch", "gaps", "host", "hidden"]
    assert len(lines[3].split()) == 6
