"""Where a step begins, when it is at an edge, and its duration: each rule on both sides."""

import pytest

from gpuprobe.model.trace import CallKind
from tests.support.common import column, pick
from tests.support.served_steps import Served
from tests.support.timelines import DECODE, EMPTY, PREFILL, Timeline, steps

MIXED, UNKNOWN = "execute_context_1(9)_generation_1(1)", "ProfilerStep#1"


def labelled(*starts, name=DECODE, **process):
    """Each step's kernel runs from 10 to 40 after its marker."""
    line = Timeline(**process)
    for start in starts:
        line.label(start, start + 20, name).call(start + 1).ran(start + 10, start + 40)
    return line


def hooked(*given):
    """A step is its start, whether it is timed, and its fields. It spans 20 on the host."""
    run = Served()
    for start, is_timed, fields in given:
        run.steps(1, "empty", declared_path="eager", **fields).call(start + 1)
        run.markers[-1] |= {"start": start, "end": start + 20}
        if is_timed:
            run.ran(start + 10, start + 40)
    return run


@pytest.mark.parametrize(
    ("name", "idle", "wall"),
    [(UNKNOWN, 1000, 1040), (UNKNOWN, 1001, 40), (DECODE, 1001, 1041), (MIXED, 1001, 1041)],
)
def test_only_a_step_of_unknown_kind_follows_a_pause_after_ten_median_periods(name, idle, wall):
    # The median period is 100, and the fourth step ends at 290.
    rows = steps(labelled(0, 50, 150, 250, 290 + idle, name=name))
    assert pick(rows[-1], ["wall_ns", "between_steps_ns"]) == {
        "wall_ns": wall,
        "between_steps_ns": wall - 40,
    }


@pytest.mark.parametrize(("kind", "waiting", "wall"), [("prefill", 1, 500), ("decode", 0, 40)])
def test_the_hooks_say_whether_a_request_was_waiting(kind, waiting, wall):
    run = hooked((0, True, {}), (500, True, {"kind": kind, "request_waiting": waiting}))
    assert steps(run)[1]["wall_ns"] == wall


def test_after_an_untimed_step_it_begins_at_its_marker():
    run = hooked((0, True, {}), (100, False, {}), (500, True, {}))
    assert column(steps(run), "wall_ns") == [40, None, 40]


def test_the_first_step_of_a_later_capture_begins_at_its_marker_and_is_an_edge():
    rows = steps(labelled(0, 100, 500, 600, resumed_at=[400]))
    assert column(rows, "wall_ns") == [40, 100, 40, 100]
    assert column(rows, "edge") == [True, False, True, False]


def test_a_prefill_that_queues_behind_earlier_work_begins_when_that_ends():
    line = labelled(0).label(25, name=PREFILL).call(26).ran(45, 90)
    assert column(steps(line), "wall_ns") == [40, 50]


@pytest.mark.parametrize(
    ("name", "launches", "is_edge"), [(EMPTY, 1, False), (DECODE, 0, False), (DECODE, 1, True)]
)
def test_an_untimed_step_makes_the_next_an_edge_unless_it_is_empty(name, launches, is_edge):
    line = labelled(0, 200).label(100, name=name).kernels(101, launches, recorded=False)
    assert steps(line)[-1]["edge"] is is_edge


def test_at_an_edge_the_gap_before_each_streams_first_operation_is_unknown():
    line = Timeline().label(0).call(1).ran(10, 20).call(2).ran(23, 30).call(3).ran(35, 40, stream=8)
    assert pick(steps(line)[0], ["unknown_ns", "queued_gap_ns"]) == {
        "unknown_ns": 10 + 5,
        "queued_gap_ns": 3,
    }


@pytest.mark.parametrize(("kind", "unknown"), [(CallKind.KERNEL, 70), (CallKind.MEMORY, 0)])
def test_the_gap_after_a_lost_launch_between_steps_is_unknown(kind, unknown):
    row = steps(labelled(0, 100, name=UNKNOWN).call(50, kind=kind))[1]
    assert (row["edge"], row["wall_ns"], row["unknown_ns"]) == (False, 100, unknown)


@pytest.mark.parametrize(
    ("is_timed", "next_is_timed", "waiting", "duration"),
    [
        (True, True, 1, 40),
        (True, False, 1, 100),
        (True, False, 0, 40),
        (False, False, 1, 100),
        (False, False, 0, 20),
    ],
    ids=["in a window", "its last", "its last, then idle", "untimed", "untimed, then idle"],
)
def test_a_duration_never_holds_the_wait_for_a_request(is_timed, next_is_timed, waiting, duration):
    run = hooked((0, is_timed, {}), (100, next_is_timed, {"request_waiting": waiting}))
    assert steps(run)[0]["duration_ns"] == duration


def test_a_windows_last_step_keeps_its_own_time_if_that_is_longer():
    assert steps(hooked((0, True, {}), (30, False, {})))[0]["duration_ns"] == 40


@pytest.mark.parametrize(
    ("next_name", "calls", "duration"),
    [(DECODE, 1, 100), (PREFILL, 1, 31), (EMPTY, 1, 31), (PREFILL, 0, None)],
)
def test_under_a_label_an_untimed_step_before_idling_ends_with_its_last_call(
    next_name, calls, duration
):
    line = Timeline().label(0, 20).kernels(30, calls, recorded=False)
    assert steps(line.label(100, name=next_name).call(101))[0]["duration_ns"] == duration
