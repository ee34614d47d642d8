"""CUPTI serves one profiler. gpuprobe gives way, and says so."""

import pytest

from tests.support.common import as_json, column, real_part, run, steps_of, unwrapped
from tests.support.recordings import caveats, decode_loop, timed_indexes


@pytest.fixture
def with_torch(tmp_path):
    """A torch whose profiler does to the stand-in what Kineto does to CUPTI."""
    module = tmp_path / "site/torch/autograd/profiler.py"
    module.parent.mkdir(parents=True)
    module.write_text("def _prepare_profiler(driver): return driver.standin_start_other_profiler()")
    return {"PYTHONPATH": str(tmp_path / "site")}


@pytest.mark.parametrize("before", [0, 5, 30])
@pytest.mark.slow_after_first
def test_the_torch_profiler_gets_cupti_and_earlier_steps_are_kept(record, with_torch, before):
    start = "import torch.autograd.profiler as p; assert p._prepare_profiler(gpu.driver) == 0"
    folder = record(decode_loop(before) + start + decode_loop(10), env=with_torch)
    assert column(steps_of(folder), "path") == ["full"] * before + ["unknown"] * 10
    assert timed_indexes(folder) == list(range(min(before, 21)))
    assert "stepped aside when the torch profiler started" in caveats(folder)
    assert run("verify", folder).returncode == 3


def test_the_real_torch_profiler_is_noticed_and_still_works(record):
    program = """if True:
        import torch
        with torch.profiler.profile() as profile:
            torch.ones(3).sum()
        print("aten::sum" in [event.name for event in profile.events()])
        from tests.standin.gpu import Gpu
        Gpu().kernel()"""
    folder = record([real_part("vllm-0.35/bin/python"), "-c", program])
    assert record.result.stdout == "True\n"
    assert "stepped aside for the torch profiler" in caveats(folder)


def test_the_real_proton_gets_cupti(record, standin):
    program = """if True:
        import os
        from tests.standin.gpu import Gpu
        Gpu().kernel()
        from triton.profiler.profile import libproton
        try:  # What triton.profiler.start comes to, where there is a GPU.
            libproton.start(os.environ["GPUPROBE_RUN"] + "/proton", "shadow", "tree", "cupti", "")
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)"""
    variables = {"TRITON_CUPTI_LIB_PATH": str(standin)}
    folder = record([real_part("vllm-0.35/bin/python"), "-c", program], env=variables)
    assert "cuptiSubscribe" not in record.result.stdout
    assert "Triton's Proton" in caveats(folder)


def test_a_window_whose_records_went_elsewhere_is_reported_and_not_idle(record):
    theft = "assert gpu.driver.standin_start_other_profiler() == 39"
    folder = record(theft.join(["\n        ", decode_loop(2100)]), env={"STANDIN_ALLOW_THEFT": "1"})
    rows = steps_of(folder)
    assert {(row["path"], row["wall_ns"], row["between_steps_ns"]) for row in rows} == {
        ("full", None, None)
    }
    assert not rows[2001]["traced"], "no later window is opened"
    text = caveats(folder)
    assert "yielded no GPU record" in text and "GPU records are missing for 42 launches" in text


def test_a_lost_launch_between_steps_is_not_shown_as_host_time(record):
    folder = record("""
        for index in range(4):
            with step("decode"):
                gpu.kernel()
            if index == 1:
                gpu.kernel(ran=(DROPPED, 0))
            gpu.advance(1_000_000)
        """)
    rows = [
        (row["between_steps_ns"] > 900_000, row["unknown_ns"] > 900_000) for row in steps_of(folder)
    ]
    assert rows[1:] == [(True, False), (False, True), (True, False)]


def test_under_nsys_cupti_is_left_alone(record):
    free = "assert gpu.driver.standin_start_other_profiler() == 0"
    folder = record(decode_loop(3) + free, env={"NSYS_PROFILING_SESSION_ID": "1"})
    assert "nsys will trace the launches" in record.result.stderr
    assert "stepped aside for Nsight Systems" in unwrapped(record.result.stderr)
    assert as_json("report", folder)["kinds"]["decode"]["paths"] == {"unknown": 1}
