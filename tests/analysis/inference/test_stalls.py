"""A host that stalls inside a step does not move the step's inferred boundary."""

import random

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import Trace
from tests.support.common import column, rows_of
from tests.support.timelines import Timeline, analysis_of
from tests.support.unmarked_steps import US, Server, assert_finds_the_steps, first_calls

STALL = 12_000 * US
VIEWS = {"nodes": {}, "ahead": {"sees": "graphs", "ahead": True}, "calls": {"sees": "calls"}}
WHEN = {
    "every": range(10),
    "first": [0],
    "last": [9],
    "alternate": range(1, 10, 2),
    "third": range(0, 10, 3),
}
every_path = pytest.mark.parametrize("path", ["full", "piecewise", "eager"])


def stalling(call, steps=range(99), **how):
    server = Server(layers=8, **how)
    server.stall = lambda step, place: STALL * (place == call and step in steps)
    return server


def calls_in_a_step(path):
    return len(Server(layers=8).step(path).calls)


@every_path
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("when", WHEN)
def test_a_stall_at_any_place(path, view, when):
    calls = calls_in_a_step(path)
    for call in 1, calls // 2 + 1, calls - 1:
        server = stalling(call, WHEN[when], **VIEWS[view])
        assert_finds_the_steps(server.step(path, 10, vary=view != "calls"))


@every_path
def test_it_is_charged_to_the_step_and_not_to_the_time_before(path):
    rows = assert_finds_the_steps(stalling(6).step(path, 10))[1:]
    assert max(column(rows, "between_steps_ns")) < 500 * US
    assert min(column(rows, "dispatch_ns")) > STALL


@every_path
@pytest.mark.parametrize("seed", range(3))
def test_several_stalls_among_prefills_and_pauses(path, seed):
    server, choose = Server(layers=8, seed=seed), random.Random(seed)
    chance = 1 / calls_in_a_step(path)
    server.stall = lambda _, call: STALL * (call == 6 or (call > 0 and choose.random() < chance))
    for count in (9, 12, 7):
        server.pause().prefill().step(path, count, vary=True)
    assert_finds_the_steps(server)


@every_path
@pytest.mark.parametrize("late", [{0}, {1}, {0, 1}])
def test_on_one_rank_or_all(path, late):
    servers = [stalling(6 if rank in late else -1, tensor_parallel=True) for rank in range(2)]
    processes = [server.step(path, 10).build(pid=pid) for pid, server in enumerate(servers, 1)]
    found = [first_calls(rank) for rank in analyse(Trace(processes)).ranks]
    assert found == [[start for _, start in server.steps()] for server in servers]


@pytest.mark.parametrize(
    ("names", "gaps"),
    [
        # With no copy to go by, the ends of the trace tell.
        (["prepare", "a", "b", "c", "sample"], {0: 300, 2: 5000}),
        # A read-back inside the step is not its end, if the one at its end has the longer gap.
        (["Memcpy HtoD", "a", "Memcpy DtoH", "b", "c", "Memcpy DtoH"], {0: 900, 3: 300}),
        # Nor is the read-back itself, where some bookkeeping follows.
        (["Memcpy HtoD", "a", "b", "c", "d", "Memcpy DtoH", "update"], {0: 300, 2: 5000}),
    ],
)
def test_other_signs_of_a_boundary(names, gaps):
    timeline, at, starts = Timeline(), 0, []
    for _ in range(8):
        for index, name in enumerate(names):
            at += gaps.get(index, 10)
            starts += [at] * (index == 0)
            timeline.call(at).ran(at + 1, at + 5, name)
    analysis = analysis_of(timeline)
    assert first_calls(analysis.ranks[0]) == starts and len(rows_of(analysis)) == 8
