"""`late-compile`, and the hooks that time pauses."""

import textwrap
from types import SimpleNamespace

import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.engines.pauses import PER_DOUBLING, SHORTEST_NS, Watcher
from gpuprobe.model.trace import CallKind, Pause
from tests.support.common import analysed, as_json, python, real_trace, run
from tests.support.engine_hooks import ON_GPU_CLOCK, facts_in
from tests.support.served_steps import US, Served, findings_of, vllm
from tests.support.timelines import PREFILL, Timeline, analysis_of

MS = 1000 * US
GC = "garbage-collection"
SGLANG = "from tests.support.programs.fake_sglang import *\n"


def paused(served, what, ms, name=None, inside=True, **step):
    """Adds a step that the pause is in, or that it comes before."""
    served.process.setdefault("pauses", []).append(Pause(what, served.now + US, ms * MS, name))
    if inside:
        return served.steps(1, period=1000 * ms + 10_000, **step)
    served.now += (ms + 1) * MS
    return served.steps(1, **step)


def late(*ranks, **facts):
    return findings_of(*ranks, engine=vllm(**facts)).get("late-compile")


def test_a_compilation_is_named_with_its_rank_step_and_duration():
    stalled = paused(Served(1).steps(7), "triton-compile", 2300, "fused_moe").steps(2)
    stalled.process["pauses"].append(Pause(GC, stalled.process["pauses"][0].start_ns + MS, 90 * MS))
    found = late(Served(0).steps(10), stalled)
    assert found.message == (
        "Triton compiled a kernel while serving, on rank 1. It took 2.3 s in step 7 (fused_moe)."
    )
    assert (found.severity, found.rank) == ("warning", 1)
    assert (found.cost.kind, found.cost.total_ns) == ("upper_bound", 2300 * MS)


def test_ranks_that_pause_together_are_not_added_up():
    ranks = [Served(rank).steps(3) for rank in range(3)]
    for served, ms in zip(ranks, (200, 300, 500), strict=True):
        paused(paused(served, GC, ms), GC, 20, inside=False)
    found = late(*ranks)
    assert (
        "2 times while serving, on ranks 0-2. The longest took 500.0 ms on rank 2" in found.message
    )
    assert found.cost.total_ns == 520 * MS


def test_a_pause_on_any_rank_stops_them_all():
    ranks = [paused(Served(rank).steps(3 + rank), GC, 90).steps(3 - rank) for rank in range(3)]
    assert (late(*ranks).severity, late(*ranks).cost.total_ns) == ("warning", 270 * MS)


@pytest.mark.parametrize(
    ("pauses", "steps", "severity"), [(1, 3, "info"), (6, 3, "warning"), (6, 1300, "info")]
)
def test_short_pauses_warn_only_if_they_add_up(pauses, steps, severity):
    served = Served().steps(steps)
    for _ in range(pauses):
        paused(served, GC, 20)
    assert late(served.steps(1)).severity == severity


def test_a_pause_while_idle_costs_nothing():
    idle = {"inside": False, "kind": "prefill", "request_waiting": 0}
    assert late(paused(Served().steps(3), GC, 900, **idle)) is None
    found = late(paused(Served().steps(3), "capture", 900, **idle))
    assert (found.severity, found.cost.total_ns) == ("info", 0)


def test_start_up_a_slow_step_and_another_threads_work_are_no_finding():
    assert late(paused(Served(), "torch-compile", 900, inside=False).steps(3)) is None
    assert late(paused(Served(), "capture", 900, kind="prefill").steps(3)) is None
    assert late(Served().steps(3).steps(1, period=5_000_000).steps(3)) is None
    served = paused(Served().steps(1), "triton-compile", 900)
    assert late(served, ready_ns=served.now) is None, "the server's own warm-up request"
    served = Served().steps(100)
    served.process["pauses"] = [Pause("torch-compile", served.markers[5]["start"], 500 * MS)]
    assert late(served) is None


@pytest.mark.parametrize(("first", "raised"), [({}, True), ({"name": PREFILL}, False)])
def test_a_profilers_captured_launches_are_late_after_the_first_decode(first, raised):
    timeline = Timeline().label(0, **first).graph(10, 3)
    timeline.call(100, kind=CallKind.CAPTURED).call(599, kind=CallKind.CAPTURED)
    timeline.label(1000).graph(1010, 3)
    findings = build_report(analysis_of(timeline)).findings
    assert [f.cost.total_ns for f in findings if f.id == "late-compile"] == [500] * raised


def test_the_mamba_exports_capture_is_start_up():
    report = build_report(analysed(real_trace("nsys/mamba-graph-level.sqlite")))
    assert report.totals.captured_launches > 0
    assert "late-compile" not in [found.id for found in report.findings]


def test_the_recorder_times_a_capture_between_steps(record):
    program = """
        scheduler = start(gpu=gpu)
        for _ in range(2):
            scheduler.serve(decode(1))
        gpu.begin_capture(); gpu.advance(30_000_000); gpu.kernel(); gpu.end_capture()
        scheduler.serve(decode(1))
        """
    report = as_json("report", record(ON_GPU_CLOCK + SGLANG + textwrap.dedent(program)))
    (found,) = [found for found in report["findings"] if found["id"] == "late-compile"]
    assert found["message"].endswith("It took 30.0 ms after step 1.")


def test_the_number_of_pauses_is_bounded_and_long_ones_are_still_kept():
    spans, facts = [], {}
    native = SimpleNamespace(span=lambda *span, **_: spans.append(span), facts=facts.update)
    watcher = Watcher(native, None)
    for length in [SHORTEST_NS - 1, *[SHORTEST_NS] * 10_000, 2 * SHORTEST_NS]:
        watcher.record(GC, 0, length)
    assert len(spans) == PER_DOUBLING + 1 and facts == {"pauses_left_out": True}


COLLECTING = """
    import gc, os, signal, sys, time
    class Garbage:
        def __init__(self):
            self.cycle = self
        def __del__(self):
            time.sleep(0.15)
    def collect():
        Garbage()
        gc.collect(0)
        time.sleep(0.1)  # The pause is written by another thread.
    collect()
    scheduler = start()
    scheduler.serve(decode(1))
    """


def test_a_real_collection_is_recorded_in_the_worker_alone(record):
    program = """
    collect()
    scheduler.serve(decode(1))
    if not (child := os.fork()):
        collect()
        os._exit(len(gc.callbacks))
    assert os.waitpid(child, 0)[1] == 0
    Garbage()  # For the collection at exit.
    """
    folder = record(python(SGLANG + textwrap.dedent(COLLECTING + program)))
    assert "Exception" not in record.result.stderr
    assert len(facts_in(folder)) == 1
    assert_one_long_collection(folder)


def assert_one_long_collection(folder):
    findings = as_json("report", folder)["findings"]
    (found,) = [found for found in findings if found["id"] == "late-compile"]
    longest = found["evidence"]["longest"][0]
    assert (found["evidence"]["kind"], longest["step"], longest["inside_step"]) == (GC, 0, False)
    assert longest["duration_ns"] >= 150 * MS and "/freeze_gc" in found["advice"]


def test_pauses_are_found_under_nsys_too(nsys, tmp_path):
    program = textwrap.dedent(COLLECTING) + "collect()\nscheduler.serve(decode(1))"
    options = ["--nsys", "--nsys-steps", "0"]
    result = run("record", "-o", tmp_path, *options, "--", *python(SGLANG + program), env=nsys)
    assert result.returncode == 0, result.stderr
    assert_one_long_collection(tmp_path)
    assert_one_long_collection(tmp_path / "nsys/capture.sqlite")


def test_a_signal_during_a_collection_still_stops_the_worker(record):
    # The finaliser is a built-in, so that the signal is still pending when the collection ends.
    program = """
    import ctypes, functools
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    Garbage.__del__ = functools.partial(ctypes.CDLL(None).kill, os.getpid(), 15)
    collect()
    """
    record(SGLANG + textwrap.dedent(COLLECTING + program), exit_code=7)
