"""The shipped library's counting and windows, against the stand-in."""

import json

import pytest

from gpuprobe.model.recording_format import VERSION
from tests.support.common import as_json, column, pick, run, steps_of, unwrapped
from tests.support.recordings import decode_loop, timed_indexes, unpack_sample


def test_windows_cover_twenty_decode_steps_and_then_a_few(record):
    folder = record(decode_loop(4100) + "print(gpu.driver.standin_synchronizations())")
    assert timed_indexes(folder) == [
        *range(21),
        *range(200, 211),
        *range(2000, 2006),
        *range(4000, 4006),
    ]
    assert [row["index"] for row in steps_of(folder) if row["edge"]] == [0, 200, 2000, 4000]
    assert record.result.stdout == "4\n", "the GPU is synchronised only to close a window"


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
        for launches in [1] * 21 + [8000] * 3:
            with step("decode"):
                for _ in range(launches):
                    gpu.kernel()
        """,
    )
    assert column(steps_of(folder)[21:], "kernel_launches") == [8000] * 3
    assert sum(file.stat().st_size for file in folder.glob("processes/*")) < 540_000  # The ring.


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


def test_a_replay_counts_while_another_thread_captures(record):
    folder = record("""
        from threading import Thread
        graph = gpu.graph_of(3)
        with step("decode"):
            gpu.begin_capture()
            (other := Thread(target=gpu.replay, args=[graph])).start(), other.join()
            gpu.kernel(), gpu.end_capture()
        """)
    names = ["path", "graph_launches", "captured_launches"]
    assert [list(pick(row, names).values()) for row in steps_of(folder)] == [["full", 1, 1]]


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
    finding = as_json("verify", folder)["findings"][0]
    assert (finding["id"], finding["rank"]) == ("declared-mismatch", 0)
    assert pick(finding["evidence"], ["steps", "first_step"]) == {"steps": 2, "first_step": 1}
    assert ",'=graph-matches," in run("steps", folder, "--format", "csv").stdout


def test_graphs_in_a_step_that_the_engine_ran_eager_prove_nothing(record):
    folder = record("""
        draft = gpu.graph_of(9)
        with step("decode"):
            recorder().decide_step("eager", 1, None)
            gpu.kernel(), gpu.replay(draft)
        """)
    result = run("verify", folder)
    assert result.returncode == 3
    assert "the engine chose eager but the driver saw full" in unwrapped(result.stdout)


def test_cloned_updated_and_nested_graphs(record):
    folder = record(
        """
        driver = gpu.driver
        def replay(executable):
            with step("decode"):
                gpu.replay((executable, 1))
        executable = driver.standin_instantiate(
            driver.standin_clone(gpu.capture(lambda: gpu.allreduce(100)))
        )
        replay(executable)
        driver.standin_update(executable, gpu.capture(lambda: gpu.allreduce(200)))
        replay(executable)
        nested = gpu.capture(gpu.kernel)
        driver.standin_add_child_graph(nested)
        replay(driver.standin_instantiate(nested))
        """,
        *("--timing", "off"),
    )
    rows = [(row["path"], row["allreduce_bytes"]) for row in steps_of(folder)]
    assert rows == [("full", 100), ("full", 200), ("graph", None)]


def test_unloaded_kernels_and_destroyed_contexts_are_forgotten(record):
    folder = record("""
        for index in range(25):
            with step("decode"):
                if index < 20:
                    gpu.kernel(NCCL_KERNEL)
                if index == 20:
                    gpu.driver.standin_destroy_context()
                    gpu.driver.standin_unload_module_of(NCCL_KERNEL.encode())
                if index > 20:
                    gpu.kernel("gemm")
        """)
    assert column(steps_of(folder), "allreduces") == [1] * 20 + [0] * 5
    assert as_json("report", folder)["ranks"][0]["recording"]["nccl_allreduce_calls"] is None


@pytest.mark.parametrize(("steps", "timed_requests"), [(500, 1), (2100, 64)])
def test_a_smoke_test_in_the_first_window_does_not_pass_for_the_load(record, steps, timed_requests):
    folder = record(f"""
        for requests in [1] * 220 + [64] * {steps}:
            with step("decode", requests=requests):
                gpu.allreduce(8 * requests)
        """)
    decode = as_json("report", folder)["kinds"]["decode"]
    assert (decode["requests"]["median"], decode["timed_requests"]["median"]) == (
        64,
        timed_requests,
    )
    assert decode["allreduce"]["bytes_each"]["median"] == 8 * timed_requests
    warned = "NOT TYPICAL: most steps differ" in unwrapped(run("report", folder).stdout)
    assert decode["timed_steps_are_atypical"] == warned == (timed_requests == 1)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_format_still_opens(tmp_path, version):
    unpack_sample(version, tmp_path)
    known = json.loads((tmp_path / "steps.json").read_text())["steps"]
    rows = steps_of(tmp_path / "run")
    assert len(known) == 48
    assert [pick(row, known[0]) for row in rows] == known
    assert (
        as_json("report", tmp_path / "run")["ranks"][1]["recording"]["graphs"][0]["replays"] == 24
    )


def test_an_engines_labels_are_counted_by_kind_though_their_steps_are_gone(record):
    labels = [
        *("execute_context_0(0)_generation_3(3)", "execute_9_context_1(sq6sk6)_generation_3(sq3)"),
        *("execute_context_2(sq70sk9)_generation_0(sq0)", "execute_new_0_cached_5", "execute_7"),
        *("execute_context_2(8)_generation_3(12)", "execute_4_context_1(sq1sk1)_generation_3(sq3)"),
        *("execute_4_context_1(sq1sk7)_generation_3(sq3)", "step[SPLIT_PREFILL bs=2]"),
        "step[VERIFY bs=3]",
        *(
            "step[DECODE bs=4]",
            "step[EXTEND bs=2 toks=90]",
            "step[IDLE]",
            "step[TARGET_VERIFY bs=1]",
        ),
    ]
    program = f"""
        graph = gpu.graph_of(2)
        for index in range(3000):
            with gpu.range({labels}[index % {len(labels)}] + f" {{index}}"):
                gpu.replay(graph)
            for _ in range(index % 4):  # The sampler's, which count as the label's.
                gpu.kernel()
        """
    folder = record(program, "--step", "execute_|step", "--timing", "off")

    def counts():
        kinds = as_json("report", folder)["kinds"]
        fields = ["steps", "paths", "requests", "tokens", "kernel_launches"]
        return {name: pick(kind, fields) for name, kind in kinds.items()}

    known = counts()
    assert len(known) == 5 and set(known["decode"]["paths"]) == {"full", "partial"}
    for file in folder.glob("processes/*.gpsteps"):
        file.unlink()
    assert len(steps_of(folder)) < 2500 and counts() == known
