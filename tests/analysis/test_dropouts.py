"""Ranks that died or stopped while their peers went on, and workers that were never recorded."""

import os

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.analysis.verify import verify
from gpuprobe.model.trace import Trace
from gpuprobe.readers import read_inputs
from tests.support.commands import give_input, invoke, json_of
from tests.support.common import PRELUDE, python
from tests.support.comparisons import diff, side
from tests.support.served_steps import Served, in_lockstep

SECOND = 10**9


def rank(number, steps, idle=0, **process):
    """Its steps take 10 ms. It gave signs of life for `idle` seconds after the last."""
    run = Served(**{"rank": number, "pid": number + 1, "run_has_ended": True} | process).steps(
        steps
    )
    run.process.setdefault("alive_at", run.now + int(idle * SECOND))
    return run


def unnumbered(run):
    run.process["rank"] = None
    return run


def late(run, by=10 * SECOND):
    for row in *run.markers, *run.calls:
        row["start"] += by
        row["end"] += by
    run.process["alive_at"] += by
    return run


def verdict_of(*ranks):
    return verify(analyse(Trace([rank.build() for rank in ranks])))


LIVE, APART = {"run_has_ended": False}, {"steps_are_unnumbered": True}


@pytest.mark.parametrize(
    ("ranks", "drops_out"),
    [
        ((rank(0, 100, group=0), rank(1, 95, group=0)), True),
        ((rank(0, 100, group=0), rank(1, 98, group=0)), False),
        ((rank(0, 100, group=0), rank(1, 50, group=0, host="other")), True),
        ((rank(0, 1000, group=0, **LIVE), rank(1, 980, group=0, **LIVE)), False),
        ((rank(0, 3000, group=0, **LIVE), rank(1, 2750, idle=3, group=0, **LIVE)), True),
        # One signal ends both, or one is killed and the other finishes
        ((rank(0, 1000, group=0), rank(1, 994, group=0)), False),
        ((rank(0, 1000, group=0, exited=True), rank(1, 994, group=0)), True),
        ((rank(0, 5000, group=0), rank(1, 4940, group=0)), True),
        # They did not run at the same time
        ((late(rank(0, 100, group=0, **APART)), rank(1, 100, group=0, **APART)), False),
        ((rank(0, 100, group=0, **APART), late(rank(1, 50, group=0, **APART))), True),
        ((rank(0, 100, exited=True), late(rank(1, 50))), True),
        # Replicas
        ((rank(0, 150, group=0, exited=True), rank(1, 100, group=1, exited=True)), True),
        ((late(rank(0, 300, group=0, exited=True)), rank(1, 300, group=1, exited=True)), False),
        ((rank(0, 1000, group=0), rank(1, 100, idle=9, group=1)), False),
        ((rank(0, 1000, group=0), rank(1, 100, idle=3, group=1)), True),
        ((rank(0, 150, group=0), rank(1, 100, group=1)), True),
        ((rank(0, 1000, group=0), rank(1, 990, group=1)), False),
        ((rank(0, 1000, group=0), rank(1, 100, group=1, alive_at=None)), False),
        # Under torchrun, and with no rank numbers
        ((rank(0, 100), rank(1, 50, exited=True)), True),
        ((rank(0, 100), rank(1, 100)), False),
        ((unnumbered(rank(0, 100)), unnumbered(rank(1, 50))), True),
        ((unnumbered(rank(0, 100)), unnumbered(rank(1, 50, exited=True))), False),
    ],
)
def test_a_rank_that_was_left_behind_withholds_the_proof(ranks, drops_out):
    verdict = verdict_of(*ranks)
    assert verdict.verdict == ("unknown" if drops_out else "proven")
    assert verdict.message.startswith("rank 1 died or stopped after") == drops_out


@pytest.mark.parametrize(
    ("steps", "may_lack", "run", "peer"),
    [
        (1000, 3, {}, {"exited": True}),
        (1000, 20, {}, {}),
        (3000, 50, {}, {}),
        (300, 50, LIVE, {}),
        (1000, 100, LIVE, {}),
        (3000, 201, LIVE, {}),
    ],
    ids=["killed alone", "2%", "50 steps", "live: 50 steps", "live: a tenth", "live: 2 s"],
)
def test_each_limit_on_how_far_a_rank_may_be_behind_its_group(steps, may_lack, run, peer):
    ahead = rank(0, steps, group=0, **run, **peer)
    behind = (rank(1, steps - lacks, group=0, **run) for lacks in (may_lack, may_lack + 1))
    assert [verdict_of(ahead, one).verdict for one in behind] == ["proven", "unknown"]


@pytest.mark.parametrize(
    ("kind", "seconds", "run", "expected"),
    [
        ("decode", 121, LIVE, "unknown"),
        ("decode", 120, LIVE, "proven"),
        ("decode", 9, {}, "unknown"),
        ("prefill", 9, {}, "proven"),
    ],
)
def test_a_replica_that_hangs_within_a_step_has_stopped(kind, seconds, run, expected):
    hung = rank(1, 100, idle=seconds, group=1, **run).steps(1, kind=kind)
    hung.markers[-1]["closed"] = 0
    assert verdict_of(rank(0, 1000, group=0, **run), hung).verdict == expected


def test_a_profilers_trace_of_a_rank_may_end_early():
    assert verdict_of(*in_lockstep({}, {}, steps=40)).verdict == "proven"
    whole, short = in_lockstep({}, {}, steps=40)[0], in_lockstep({}, {}, steps=20)[1]
    assert verdict_of(whole, short).message.startswith("rank 1 ends after 20 steps, while rank 0")


def test_a_choice_of_the_living_or_of_the_time_before_can_be_proven(monkeypatch):
    give_input(monkeypatch, rank(0, 100, group=0), rank(1, 50, group=0))
    choices = [[], ["--rank", 1], ["--rank", 0], ["--index", "0-49"]]
    assert [invoke("verify", "x", *choice).exit_code for choice in choices] == [3, 3, 0, 0]


def test_diff_does_not_pass_it_either():
    old, new = (side(rank(0, 100, group=0), rank(1, steps, group=0)) for steps in (100, 50))
    assert diff(old, new).message == "an input is incomplete."


@pytest.mark.slow
def test_a_recording_tells_a_killed_replica_from_an_idle_one(record):
    folder = record(
        python("""
        import os, time
        from gpuprobe import step
        from tests.standin.gpu import Gpu
        from gpuprobe.engines.native import recorder
        def serve(rank, steps, pause):
            gpu = Gpu(time.time_ns())
            recorder().facts(rank=rank, group=rank, world_size=3)
            graph = gpu.graph_of(5)
            for _ in range(steps):
                gpu.set_time(time.time_ns())
                with step("decode"):
                    gpu.replay(graph)
                time.sleep(pause)
        if not (killed := os.fork()):
            serve(1, 10, 0)
            os.kill(os.getpid(), 9)
        if not (idle := os.fork()):
            serve(2, 10, 0)
            time.sleep(60)
        os.waitpid(killed, 0)
        serve(0, 125, 0.02)
        os.kill(idle, 9)
        """)
    )
    message = json_of("verify", folder)["message"]
    assert message.startswith("rank 1 died or stopped after 10 steps") and "rank 2" not in message
    exited = {p.rank: p.exited for p in read_inputs([folder]).processes}
    assert exited == {0: True, 1: False, 2: False}


@pytest.mark.parametrize("lacks", ["GPUPROBE_RUN", "GPUPROBE_LIBRARY"])
def test_a_worker_that_cannot_be_recorded_is_missed_even_with_no_stderr(record, lacks):
    worker = python("import gpuprobe\nwith gpuprobe.step('decode'): pass")
    folder = record(
        python(
            PRELUDE + "import os, subprocess\ngraph = gpu.graph_of(5)\n"
            "with step('decode'): gpu.replay(graph)\n"
            f"subprocess.run({worker!r}, env=os.environ | {{{lacks!r}: {os.devnull!r}}},"
            " stderr=subprocess.DEVNULL)"
        )
    )
    result = json_of("verify", folder)
    assert result["verdict"] == "unknown" and "could not write it" in " ".join(result["caveats"])
