"""When something fails, the program finishes and the report says what was lost."""

import pytest

from tests.standin.build import compile_library
from tests.support.common import as_json, column, python, run, steps_of, unwrapped
from tests.support.recordings import caveats, decode_loop, timed_indexes


def test_lost_records_leave_their_step_untimed_and_are_counted(record):
    folder = record("""
        graph = gpu.graph_of(5)
        for index in range(5):
            with step("decode"):
                gpu.replay(graph, lost=2 * (index == 1))
                gpu.kernel(ran=(0, 0) if index == 3 else None)
        """)
    assert timed_indexes(folder) == [0, 2, 4]
    assert column(steps_of(folder), "path") == ["full"] * 5
    text = caveats(folder)
    assert "CUPTI dropped 2 records" in text and "1 record with no valid time" in text


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"STANDIN_VERSION": "130000"}, "13.0.0"),
        ({"STANDIN_VERSION": "17"}, "too old"),
        ({"STANDIN_NO_ACTIVITY": "1"}, "ActivityEnable"),
    ],
)
def test_without_timing_replay_is_still_proven(record, env, reason):
    folder = record(decode_loop(25), env=env)
    assert timed_indexes(folder) == []
    assert run("verify", folder).returncode == 0
    assert reason in caveats(folder)


@pytest.mark.slow
def test_timing_stops_at_its_budget_of_records(record):
    program = decode_loop(10) + "import time; time.sleep(1.5)" + decode_loop(10)
    program += "import os; assert gpu.driver.standin_disabled_by_thread() == os.getpid()"
    folder = record(program, "--timing", "full", env={"GPUPROBE_RECORD_BUDGET": "50"})
    assert len(steps_of(folder)) == 20
    assert 8 <= max(timed_indexes(folder)) < 10
    assert "budget of 50" in caveats(folder)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"STANDIN_TAKEN": "1"}, "Another profiler"),
        ({"STANDIN_VERSION": "14"}, "This CUPTI may be too old"),
        ({"GPUPROBE_CUPTI_LIBRARY": "/nowhere/libcupti.so"}, "libcupti did not load"),
        ({"GPUPROBE_CUPTI_LIBRARY": "libm.so.6"}, "lacks cuptiSubscribe"),
    ],
)
def test_when_cupti_refuses_record_says_why(record, env, reason):
    folder = record(decode_loop(3), env=env)
    assert reason in unwrapped(record.result.stderr)
    assert column(steps_of(folder), "path") == ["unknown"] * 3
    assert run("verify", folder).returncode == 3


@pytest.mark.slow
def test_a_cupy_program_gets_the_cupti_wheel_beside_it(record, tmp_path):
    wheel, extension = tmp_path / "nvidia/cu13/lib", tmp_path / "cupy_backends/runtime.so"
    wheel.mkdir(parents=True), extension.parent.mkdir()
    compile_library("bare_cupti.cpp", wheel / "libcupti.so.13")
    compile_library("nvml.cpp", extension)  # Any library will do.
    folder = record(
        python(f"""
        import ctypes, gpuprobe, os
        ctypes.CDLL({str(extension)!r})
        ctypes.CDLL(os.environ["CUDA_INJECTION64_PATH"]).InitializeInjection()
        with gpuprobe.step("decode"):
            pass
        """)
    )
    assert column(steps_of(folder), "path") == ["empty"]


def test_steps_after_a_fatal_cupti_error_are_unknown_and_not_empty(record):
    folder = record(decode_loop(3) + "gpu.driver.standin_fatal_error()" + decode_loop(30))
    assert column(steps_of(folder), "path") == ["full"] * 3 + ["unknown"] * 30
    assert run("verify", folder).returncode == 3
    assert as_json("report", folder)["totals"]["graph_launches"] is None


def test_a_limit_on_the_size_of_files_harms_nothing(record):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
    source = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n" + limit
    source += "from gpuprobe import step\nfrom tests.standin.gpu import Gpu\ngpu = Gpu()\n"
    folder = record(python(source + "if True:" + decode_loop(3000)))
    assert column(steps_of(folder), "path") == ["full"] * 3000
    assert run("verify", folder).returncode == 0


def test_a_kill_in_the_middle_of_a_step_does_not_look_eager(record):
    program = (
        decode_loop(30)
        + "import os\n        with step('decode'): gpu.kernel(), os.kill(os.getpid(), 9)"
    )
    folder = record(program, exit_code=137)
    assert column(steps_of(folder), "path") == ["full"] * 30


def test_a_forked_child_writes_a_file_of_its_own(record):
    folder = record("""
        import os
        with step("decode"):
            gpu.kernel()
            if os.fork() == 0:
                with step("prefill"):
                    pass
                os._exit(0)
            assert os.wait()[1] == 0
            gpu.kernel()
        """)
    rows = {row["kind"]: row["kernel_launches"] for row in steps_of(folder)}
    assert rows == {"decode": 2, "prefill": None}


@pytest.mark.slow
def test_a_hung_flush_does_not_hold_the_steps_up(record):
    wait = "import time\n        while not gpu.driver.standin_flush_is_hanging(): time.sleep(0.02)"
    folder = record(decode_loop(2) + wait + decode_loop(50), env={"STANDIN_FLUSH_HANGS": "1"})
    assert column(steps_of(folder), "path") == ["full"] * 52
    assert "flush did not return" in caveats(folder)


@pytest.mark.slow
def test_the_budget_ends_tracing_though_a_capture_never_ends(record):
    program = """
        import time
        gpu.driver.standin_begin_capture(99)
        for _ in range(3000):
            gpu.kernel()
        while not gpu.driver.standin_disabled_by_thread():
            time.sleep(0.05)
        """
    folder = record(program, "--timing", "full", env={"GPUPROBE_RECORD_BUDGET": "500"})
    assert "budget of 500" in caveats(folder)


def test_steps_in_which_launches_stopped_arriving_block_the_proof(record):
    blind = "import ctypes; ctypes.CDLL('libcupti.so.13').cuptiUnsubscribe(None)"
    result = run("verify", record(decode_loop(2) + blind + decode_loop(30)))
    assert result.returncode == 3
    assert "no launch was seen in 30 decode steps" in unwrapped(result.stdout)


@pytest.mark.parametrize(
    "disturbance",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))",
        "import os; os.closerange(3, 99); mine = open(os.environ['MINE'], 'w')",
    ],
)
def test_the_recording_outlasts_trouble_with_descriptors(record, tmp_path, disturbance):
    (tmp_path / "mine").touch()
    folder = record(
        decode_loop(1) + disturbance + decode_loop(1500), env={"MINE": f"{tmp_path}/mine"}
    )
    assert len(steps_of(folder)) == 1501
    assert (tmp_path / "mine").stat().st_size == 0


def test_a_window_closes_though_the_gpu_waits_for_a_later_step(record):
    folder = record("""
        import time
        graph = gpu.graph_of(5)
        for index in range(212):
            if index in (20, 25):
                gpu.driver.standin_hold_gpu(index == 20)
                while index == 25 and not gpu.driver.standin_synchronizations():
                    time.sleep(0.01)
                time.sleep(0.05)
            with step("decode"):
                gpu.replay(graph)
                gpu.kernel(ran=(gpu.time, gpu.time + 10**7) if index == 20 else None)
            assert index != 24 or gpu.driver.standin_is_tracing() & 1, "kernels were running"
            assert index != 100 or not gpu.driver.standin_is_tracing() & 1
        """)
    assert timed_indexes(folder) == [*range(21), *range(200, 211)]
    assert steps_of(folder)[20]["compute_ns"] >= 10**7 > steps_of(folder)[20]["compute_ns"] - 10**6
    assert "Timing stopped" not in caveats(folder)


def test_a_long_start_up_spends_none_of_the_budget(record):
    start_up = """
        import time
        recorder().expect_steps()
        for _ in range(5000):
            gpu.kernel()
        time.sleep(0.3)"""
    folder = record(start_up + decode_loop(220), env={"GPUPROBE_RECORD_BUDGET": "1000"})
    assert timed_indexes(folder) == [*range(21), *range(200, 211)]


def test_a_step_that_hangs_is_seen_as_open(record):
    hang = """import glob, os, time
        from gpuprobe.readers.recording.sealed.process_file import ProcessFile
        (file,) = glob.glob(os.environ["GPUPROBE_RUN"] + "/processes/*.gprec")
        with step("decode"):
            while ProcessFile(file).steps_begun < 4:
                time.sleep(0.02)
            os.kill(os.getpid(), 9)"""
    folder = record(decode_loop(3) + hang, exit_code=137)
    assert len(steps_of(folder)) == 3 and "still running" in caveats(folder)
