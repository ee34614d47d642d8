"""The shipped library's counting, windows and fallbacks, against the stand-in."""

import json
import tarfile

import pytest

from tests.support import ROOT, as_json, column, pick, python, run, steps_of, unwrapped


def decode_loop(count):
    return f"""
        graph = gpu.graph_of(5)
        for _ in range({count}):
            with step("decode"):
                gpu.replay(graph)
                gpu.kernel()
        gpu.driver.standin_wait_for_gpu()
        """


def timed_indexes(folder):
    return [row["index"] for row in steps_of(folder) if row["wall_ns"] is not None]


def caveats(folder):
    return " ".join(as_json("report", folder)["caveats"])


def test_windows_cover_twenty_decode_steps_and_then_a_few(record):
    folder = record(decode_loop(4100) + "print(gpu.driver.standin_synchronizations())")
    assert timed_indexes(folder) == [*range(21), *range(2000, 2006), *range(4000, 4006)]
    assert [row["index"] for row in steps_of(folder) if row["edge"]] == [0, 2000, 4000]
    assert record.result.stdout == "3\n", "the GPU is synchronised only to close a window"


def test_prefill_and_empty_steps_do_not_use_up_the_first_window(record):
    folder = record("""
        for kind in ["prefill", "empty", "mixed"] * 10 + ["decode"] * 30:
            with step(kind):
                if kind != "empty":
                    gpu.kernel()
        """)
    assert timed_indexes(folder)[-21:] == [29, *range(30, 50)]


def test_kernels_still_running_when_a_window_closes_keep_their_true_times(record):
    folder = record("""
        for index in range(25):
            with step("decode"):
                gpu.kernel(ran=(10**9 + 1000 * index, 10**9 + 1000 * (index + 1)))
        """)
    assert column(steps_of(folder)[1:21], "wall_ns") == [1000] * 20


def test_a_window_does_not_close_during_a_capture(record):
    folder = record("""
        for index in range(25):
            with step("decode"):
                gpu.kernel()
                if index == 20:
                    gpu.begin_capture()
                if index == 22:
                    gpu.end_capture()
                    gpu.kernel()
        """)
    assert column(steps_of(folder)[20:24], "captured_launches") == [0, 1, 1, 0]
    assert timed_indexes(folder)[-2:] == [20, 22]


def test_outside_windows_the_file_grows_by_step_and_not_by_launch(record):
    folder = record(
        """
        for _ in range(3):
            with step("decode"):
                for _ in range(8000):
                    gpu.kernel()
        """,
        *("--timing", "off"),
    )
    assert column(steps_of(folder), "kernel_launches") == [8000] * 3
    (file,) = (folder / "processes").iterdir()
    assert file.stat().st_size < 300_000


@pytest.mark.parametrize("timing", ["off", "full"])
def test_what_counts_as_a_launch_and_as_an_allreduce(record, timing):
    folder = record(
        """
        with step("decode"):
            gpu.kernel(), gpu.kernel(fails=True), gpu.memory(), gpu.memory(is_set=True)
            gpu.graph_of(3)
        with step("decode"):
            gpu.allreduce(100)
            gpu.nccl_range(20, old_payload=True), gpu.nccl_range(3), gpu.kernel(NCCL_KERNEL)
        with step("decode"):
            gpu.allreduce(100), gpu.kernel("_ZN4vllm26cross_device_reduce_1stageI6__halfLi2EEEv")
        with step("decode"):
            gpu.allreduce(100), gpu.kernel(name=None)
        with step("decode"):
            gpu.kernel("_Z21ncclDevKernel_Generic")
        """,
        *("--timing", timing),
    )
    names = ["kernel_launches", "captured_launches", "collectives", "allreduces", "allreduce_bytes"]
    assert [list(pick(row, names).values()) for row in steps_of(folder)] == [
        [1, 3, 0, 0, 0],
        [2, 0, 2, 2, 123],
        [2, 0, 2, 2, None],
        [2, 0, None, None, None],
        [1, 0, 1, None, None],
    ]


def test_graphs_are_followed_from_capture_to_replay_though_handles_are_reused(record):
    folder = record("""
        gpu.begin_capture(), gpu.kernel(), gpu.end_capture(fails=True)
        first, unused = gpu.graph_of(2), gpu.graph_of(7)
        gpu.replay(first)
        gpu.driver.standin_destroy_executable(first[0])
        second = gpu.graph_of(4)
        assert second[0] == first[0]
        gpu.replay(second), gpu.replay(second)
        """)
    report = as_json("report", folder)
    recording = report["ranks"][0]["recording"]
    assert [(g["kernels"], g["replays"]) for g in recording["graphs"]] == [(2, 1), (7, 0), (4, 2)]
    assert recording["graphs"][1]["capture_ns"] == 70_000
    assert (recording["captures"], recording["failed_captures"]) == (3, 1)
    assert pick(report["totals"], ["graph_launches", "captured_launches", "kernels"]) == {
        "graph_launches": 3,
        "captured_launches": 14,
        "kernels": None,
    }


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
    [({"STANDIN_VERSION": "130000"}, "13.0.0"), ({"STANDIN_NO_ACTIVITY": "1"}, "ActivityEnable")],
)
def test_without_timing_replay_is_still_proven(record, env, reason):
    folder = record(decode_loop(25), env=env)
    assert timed_indexes(folder) == []
    assert run("verify", folder).returncode == 0
    assert reason in caveats(folder)


def test_timing_stops_at_its_budget_of_records(record):
    program = decode_loop(10) + "import time; time.sleep(1.5)" + decode_loop(10)
    folder = record(program, "--timing", "full", env={"GPUPROBE_RECORD_BUDGET": "50"})
    assert len(steps_of(folder)) == 20
    assert 8 <= max(timed_indexes(folder)) < 10
    assert "budget of 50" in caveats(folder)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"STANDIN_TAKEN": "1"}, "Another profiler"),
        ({"GPUPROBE_CUPTI_LIBRARY": "/nowhere/libcupti.so"}, "libcupti did not load"),
        ({"GPUPROBE_CUPTI_LIBRARY": "libm.so.6"}, "lacks cuptiSubscribe"),
    ],
)
def test_when_cupti_refuses_record_says_why(record, env, reason):
    folder = record(decode_loop(3), env=env)
    assert reason in unwrapped(record.result.stderr)
    assert column(steps_of(folder), "path") == ["unknown"] * 3
    assert run("verify", folder).returncode == 3


def test_steps_after_a_fatal_cupti_error_are_unknown_and_not_empty(record):
    folder = record(decode_loop(3) + "gpu.driver.standin_fatal_error()" + decode_loop(30))
    assert column(steps_of(folder), "path") == ["full"] * 3 + ["unknown"] * 30
    assert run("verify", folder).returncode == 3


def test_a_file_that_cannot_grow_harms_nothing(record):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))\n"
    source = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n" + limit
    source += "from gpuprobe import step\nfrom tests.standin.gpu import Gpu\ngpu = Gpu()\n"
    folder = record(python(source + "if True:" + decode_loop(3000)))
    rows = steps_of(folder)
    assert 100 < len(rows) < 3000
    assert {(row["graph_launches"], row["kernel_launches"]) for row in rows[:-1]} == {(1, 1)}
    assert "could not grow" in caveats(folder)


def test_a_kill_in_the_middle_of_a_step_does_not_look_eager(record):
    program = (
        decode_loop(30)
        + "import os\n        with step('decode'): gpu.kernel(), os.kill(os.getpid(), 9)"
    )
    folder = record(program, exit_code=137)
    assert column(steps_of(folder), "path") == ["full"] * 30
    assert "still open" in caveats(folder)


def test_correlation_ids_may_wrap_and_threads_may_launch(record):
    folder = record("""
        import threading
        gpu.driver.standin_set_correlation(2**32 - 3)
        for _ in range(25):
            with step("decode"):
                threads = [
                    threading.Thread(target=lambda: [gpu.kernel(call=(t, t)) for _ in range(50)])
                    for t in [gpu.time + 10] * 8
                ]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                gpu.advance()
            gpu.advance()
        """)
    assert column(steps_of(folder), "kernel_launches") == [400] * 25
    assert timed_indexes(folder) == list(range(21))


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


def test_chosen_ranges_replace_other_markers_and_nest(record):
    folder = record(
        """
        for index in range(3):
            with gpu.range("outer"), gpu.range(f"token {index}"), step("prefill"):
                gpu.kernel()
                with gpu.range("token inner"):
                    gpu.kernel()
                gpu.kernel()
            with gpu.range("not a token 7"):
                gpu.kernel()
        """,
        *("--step", r"token \w+"),
    )
    assert [(r["kind"], r["kernel_launches"]) for r in steps_of(folder)] == [("unknown", 3)] * 3
    assert len(as_json("steps", folder, "--step", "token [02]")["steps"]) == 2


def test_a_claim_that_the_driver_contradicts_is_a_finding(record):
    folder = record("""
        graph = gpu.graph_of(5)
        for replayed in (True, False, False):
            with step("decode"):
                recorder().decide_step("full", 4, "=graph-matches")
                gpu.replay(graph) if replayed else gpu.kernel()
        """)
    assert run("verify", folder).returncode == 1
    (finding,) = as_json("report", folder)["findings"]
    assert (finding["id"], finding["rank"]) == ("declared-mismatch", 0)
    assert pick(finding["evidence"], ["steps", "first_step"]) == {"steps": 2, "first_step": 1}
    assert ",'=graph-matches," in run("steps", folder, "--format", "csv").stdout


def test_format_1_still_opens(tmp_path):
    with tarfile.open(ROOT / "tests/data/synthetic-format-1.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    known = json.loads((tmp_path / "steps.json").read_text())["steps"]
    rows = steps_of(tmp_path / "run")
    assert len(known) == 48
    assert [pick(row, known[0]) for row in rows] == known
    assert (
        as_json("report", tmp_path / "run")["ranks"][1]["recording"]["graphs"][0]["replays"] == 24
    )
