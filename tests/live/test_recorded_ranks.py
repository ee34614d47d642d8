"""What the live view says of ranks: before any step, in capture, and across restarts."""

import json
import os
import subprocess
import sys
import textwrap
from unittest.mock import Mock

import pytest

from gpuprobe.live.recording.process import RecordedProcess
from gpuprobe.live.recording.run import RecordedRun
from tests.support.common import ROOT, python, run
from tests.support.engine_hooks import WORKER

# The recorded program looks at its own recording.
LOOK = """
import os, pathlib
from tests.support.live_servers import until
from gpuprobe.live.recording.run import RecordedRun
own = RecordedRun(pathlib.Path(os.environ["GPUPROBE_RUN"]))
def look():
    (snapshot,) = own.poll().ranks
    return snapshot
def seen_when(condition):
    # Only a step's end is written at once.
    return until(lambda: condition(snapshot := own.poll().ranks) and snapshot[0])
def progress():
    return look().graphs_captured, look().graphs_planned
"""


def test_vllms_capture_counts_the_target_and_no_trial(record, site):
    program = """
        seen = []
        def keep(model, descriptor):
            seen.append((progress(), [p.name for p in look().phases if p.duration_ns is None]))
            gpu.graph_of(1), gpu.graph_of(1)
        capture.graph = keep
        worker = Worker(draft=gpu.kernel, rank=1, sizes=(2, 1, 1))
        worker.init_device()
        assert (look().rank, look().steps, look().graph_launches) == (1, {}, 0)
        worker.start()
        assert [found for found, _ in seen] == [
            *[(None, None)] * 10, *[(done, 5) for done in range(5)], *[(5, 5)] * 5
        ]
        assert seen[10][1] == ["warm_up", "capture"] and own.poll().world_size == 2
        """
    record(LOOK + WORKER + textwrap.dedent(program), env=site())


def test_a_failed_capture_of_the_v1_runner_is_not_counted(record, site):
    change = textwrap.dedent("""
        def capture_model(self):
            for size in 8, 4, 0:
                for mode in Mode.NONE, Mode.FULL:
                    self._dummy_run(size, cudagraph_runtime_mode=mode)
        def _dummy_run(self, num_tokens, cudagraph_runtime_mode=None):
            return cudagraph_runtime_mode == Mode.FULL and 1 / num_tokens
        Runner.capture_model, Runner._dummy_run = capture_model, _dummy_run
        Runner.cudagraph_dispatcher = Fields(cudagraph_keys={Mode.FULL: {8, 4, 0}})
        Worker.determine_available_memory = lambda self: None
        """)
    (snapshot,) = (
        RecordedRun(record(WORKER + "Worker().start()", env=site(change), exit_code=1)).poll().ranks
    )
    assert (snapshot.graphs_captured, snapshot.graphs_planned) == (2, 3)


def test_sglangs_capture_counts_each_size_once(record):
    program = """
        from tests.support.programs.fake_sglang import *
        seen = []
        def capture_one_shape(self, size):
            seen.append(progress())
        def twice(self, size):
            for variant in range(2):
                DecodeCudaGraphRunner.capture_one_shape(self, size)
        DecodeCudaGraphRunner.capture_one_shape = capture_one_shape
        DecodeGraphs.capture_one_shape = twice
        start(gpu=gpu)
        assert seen[::2] == [(done, 4) for done in range(4)], seen
        DecodeGraphs(type("Draft", (), {"is_draft_worker": True})())
        assert progress() == (4, 4)
        """
    record(LOOK + textwrap.dedent(program))


@pytest.mark.parametrize("timing", ["sampled", "full"])
def test_a_program_with_no_markers(record, timing):
    program = """
        assert own.poll().ranks == [] and own.poll().pids == [os.getpid()]
        graph = gpu.graph_of(3)
        for turn in range(1, 4):
            gpu.replay(graph), gpu.kernel(), gpu.kernel()
            snapshot = seen_when(lambda ranks: ranks and ranks[0].all_kernel_launches == 2 * turn)
            assert snapshot.all_graph_launches == turn
            assert snapshot.moves == 4 + 3 * turn, "the capture, its launches, and those since"
        assert snapshot.last_move == "launched GPU work"
        assert (snapshot.rank, snapshot.rank_is_given, snapshot.steps) == (0, False, {})
        assert progress() == (1, None) and snapshot.graph_launches is snapshot.last_step_ns is None
        """
    record(LOOK + textwrap.dedent(program), "--timing", timing)


def test_a_graph_of_unknown_size_has_one_path_whether_or_not_it_was_timed(record):
    program = """
        nested = gpu.capture(gpu.kernel)
        gpu.driver.standin_add_child_graph(nested)
        with step("decode"):
            gpu.replay((gpu.driver.standin_instantiate(nested), 1))
        assert look().steps == {"decode": {"graph": 1}}
        gpu.driver.standin_wait_for_gpu()
        assert seen_when(lambda ranks: ranks[0].breakdown).steps == {"decode": {"graph": 1}}
        """
    record(LOOK + textwrap.dedent(program))


def test_the_last_of_an_engines_labels_gains_its_samplers_launches(record):
    program = """
        with gpu.range("step[DECODE bs=2]"):
            gpu.kernel()
        ended = look().last_step_ns
        for launches in 2, 3:
            gpu.kernel()
            snapshot = seen_when(lambda ranks: ranks[0].kernel_launches == launches)
            assert snapshot.steps == {"decode": {"eager": 1}}
        assert ended == look().last_step_ns < gpu.time and look().last_step_requests == 2
        """
    record(LOOK + textwrap.dedent(program), "--step", "step")


def test_with_no_cuda_nothing_is_known_of_launches(record):
    folder = record([sys.executable, "tests/support/programs/marked_ranks.py", "12"], exit_code=3)
    found = RecordedRun(folder).poll()
    assert [snapshot.rank for snapshot in found.ranks] == [0, 1] and found.engine.name == "made up"
    for snapshot in found.ranks:
        counts = {"prefill": 1, "decode": 11, "empty": 2}
        assert snapshot.steps == {kind: {"unknown": count} for kind, count in counts.items()}
        assert snapshot.declared_steps == {
            "prefill": {"eager": 1},
            "decode": {"full": 8, "eager": 3},
        }
        assert (
            snapshot.graph_launches
            is snapshot.all_kernel_launches
            is snapshot.replayed_share
            is None
        )
        assert snapshot.allreduce_ns_per_step is None and not snapshot.watched
        assert (snapshot.steps_begun, snapshot.last_step_requests) == (14, 12)


def test_the_rate_is_of_the_last_ten_seconds_and_an_empty_step_is_no_work(record, monkeypatch):
    program = """
        for second in range(1, 31):
            gpu.set_time(second * 10**9)
            with step("decode" if second <= 28 else "empty", requests=2):
                gpu.kernel()
        """
    recorded = RecordedRun(record(program))
    for now, rate in (30.5, 0.8), (37.5, 0.1), (39, 0):
        monkeypatch.setattr(
            "gpuprobe.live.recording.run.time", Mock(time_ns=lambda t=now: int(t * 1e9))
        )
        (snapshot,) = recorded.poll().ranks
        assert snapshot.steps_per_second == rate
    assert (snapshot.last_step_ns // 10**9, snapshot.last_step_requests) == (28, 0)


@pytest.mark.parametrize(("steps", "p99"), [(99, None), (200, 30e6)])
def test_step_times_leave_out_the_wait_for_a_request(record, steps, p99):
    program = f"""
        now, native = 10**9, recorder()
        for index in range({steps}):
            was_idle = index % 4 == 0
            now += 3600 * 10**9 if was_idle else 0
            gpu.set_time(now)
            native.begin_step("decode", 7, 7, not was_idle)
            gpu.kernel()
            now += 30_000_000 if index % 20 == 10 else 12_000_000
            gpu.set_time(now)
            native.end_step()
        """
    (snapshot,) = RecordedRun(record(program, "--timing", "off")).poll().ranks
    recent, times = snapshot.recent_decode, snapshot.step_times["decode"]
    assert (recent.steps, recent.requests, snapshot.breakdown) == (min(steps, 100), 7, None)
    assert recent.p50_ns == pytest.approx(12e6) and recent.p99_ns == (p99 and pytest.approx(p99))
    slow = len(range(10, steps - 1, 20))
    assert [times.at_most[bound] for bound in ("0.01", "0.015", "0.04")] == [
        *(0, steps - 1 - slow, steps - 1)
    ]
    assert times.total_ns == pytest.approx((steps - 1) * 12e6 + slow * 18e6, rel=1e-4)


def test_the_last_work_is_known_behind_any_number_of_dummy_steps(record):
    program = """
        for kind in ["decode"] * 3 + ["dummy"] * 6000:
            with step(kind, requests=2):
                gpu.kernel()
        """
    (snapshot,) = RecordedRun(record(program, "--timing", "off")).poll().ranks
    assert (snapshot.recent_decode.steps, snapshot.replayed_share, snapshot.last_step_requests) == (
        3,
        0,
        0,
    )
    assert snapshot.last_step_ns < snapshot.last_move_ns


@pytest.fixture
def service(tmp_path):
    """Runs a process that writes into a folder made by `env`, and returns its pid."""
    printed = run("env", "-o", tmp_path / "run", "--format", "json").stdout
    variables = os.environ | json.loads(printed)["variables"]

    def service(steps, **facts):
        program = f"""
            import os, gpuprobe
            gpuprobe.engines.native.recorder().facts(**{facts})
            for _ in range({steps}):
                with gpuprobe.step("decode"):
                    pass
            print(os.getpid())
            """
        return int(subprocess.check_output(python(program), env=variables, cwd=ROOT))

    return service


def test_a_restart_replaces_the_ranks_from_when_its_front_end_begins(service, tmp_path):
    recorded, engine = RecordedRun(tmp_path / "run"), {"name": "vllm"}
    for steps in 5, 2:
        front_end = service(0, engine=engine, world_size=1)
        found = recorded.poll()
        assert (found.pids, found.ranks, found.world_size) == ([front_end], [], 1)
        worker = service(steps, engine=engine, rank=0, group=0)
        for found in recorded.poll(), RecordedRun(tmp_path / "run").poll():
            assert found.pids == [front_end, worker]
            assert [snapshot.steps_begun for snapshot in found.ranks] == [steps]


def test_an_earlier_start_is_read_once(service, tmp_path, monkeypatch):
    service(5, rank=0, group=0)
    latest, recorded, read = service(2, rank=0, group=0), RecordedRun(tmp_path / "run"), []
    recorded.poll()
    monkeypatch.setattr(RecordedProcess, "read", lambda process: read.append(process.path.name))
    assert recorded.poll().pids == [latest] == [int(name.partition("-")[0]) for name in read]


def test_of_unnumbered_processes_that_ran_in_turn_the_latest_is_shown(service, tmp_path):
    service(5)
    latest, found = service(2), RecordedRun(tmp_path / "run").poll()
    assert [(snapshot.pid, snapshot.steps_begun) for snapshot in found.ranks] == [(latest, 2)]
    assert "may be several starts" in found.caveats[0]
