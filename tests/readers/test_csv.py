"""What the CSVs of `nsys stats` mean, alone and together."""

import pytest

from gpuprobe.analysis.requirement import Requirement
from gpuprobe.analysis.verify import verify
from gpuprobe.readers import read_inputs
from tests.support.common import analysed, pick, run
from tests.support.stats_csv import (
    API,
    API_SUM,
    BANNER,
    GPU,
    KERNEL_SUM,
    LAUNCH,
    REPLAY,
    TOTALS,
    api_csv,
    caveats_of,
    contents_of,
    gpu_csv,
    pair,
    refusal,
    report_of,
    totals_of,
    write,
)
from tests.support.timelines import ALLREDUCE

MS = 1_000_000
NO_LAUNCHES = dict.fromkeys(("graph_launches", "kernel_launches", "captured_launches"))
NO_KERNELS = dict.fromkeys(("kernels", "collectives", "gpu_busy_ns")) | {"complete": False}


def test_the_two_traces_join_named_in_a_folder_or_in_one_output(tmp_path):
    files = pair(tmp_path / "csv")
    other = write(tmp_path / "csv/r_nvtx_sum.csv", "Time (%),Total Time (ns),Range\n1.0,5,a\n")
    empty = write(tmp_path / "csv/r_osrt_sum.csv", "")
    parts = (("cuda_gpu_kern_sum", KERNEL_SUM), ("cuda_api_trace", API), ("cuda_gpu_trace", GPU))
    output = write(tmp_path / "out", "\n".join(BANNER.format(n) + text for n, text in parts))
    for inputs in (files, [*files, other, empty], [tmp_path / "csv"], [output]):
        assert totals_of(*inputs) == TOTALS


def test_either_trace_alone_says_what_it_lacks(tmp_path):
    gpu, api = pair(tmp_path)
    assert totals_of(gpu) == TOTALS | NO_LAUNCHES | {"complete": False}
    assert "Give cuda_api_trace too" in caveats_of(gpu)
    assert "suggests graph replay" in caveats_of(gpu)
    assert report_of(gpu).verdict.verdict == "unknown"
    assert totals_of(api) == TOTALS | NO_KERNELS
    assert "give cuda_gpu_trace too" in caveats_of(api)


def test_graphs_that_the_gpu_rows_leave_out_are_not_taken_for_nothing(tmp_path):
    gpu, api = pair(tmp_path, gpu=gpu_csv((20_003, 1001, 2, 0, "gemm")))
    assert read_inputs([gpu]).processes[0].may_hide_graphs
    assert not read_inputs([write(tmp_path / "nodes", GPU)]).processes[0].may_hide_graphs
    for inputs in ([gpu], [gpu, api]):
        assert "leaves out the graphs" in caveats_of(*inputs)
        assert totals_of(*inputs)["collectives"] is None


def ranks_with_the_same_ids(folder, lag, delay):
    """The lower pid is on the higher GPU. Process 41 launches `lag` after process 40."""
    starts = {(pid, n): n * MS + lag * (pid - 40) + 1 for pid in (40, 41) for n in range(1, 20)}
    gpu = gpu_csv(*((t + delay, 1001, n, 41 - pid, f"of {pid}") for (pid, n), t in starts.items()))
    return pair(folder, gpu, api_csv(*((t, LAUNCH, n, pid) for (pid, n), t in starts.items())))


@pytest.mark.parametrize(("lag", "delay"), [(90_000, 5000), (-90_000, 5000), (90_000, 60_000)])
def test_colliding_ids_are_told_apart_by_time(tmp_path, lag, delay):
    files = ranks_with_the_same_ids(tmp_path, lag, delay)
    found = {(pid, gpu): {row[-1] for row in ran} for pid, gpu, _, ran in contents_of(*files)}
    assert found == {(40, 1): {"of 40"}, (41, 0): {"of 41"}}
    assert "fit alike" not in caveats_of(*files)


def test_a_guess_at_the_owner_is_said(tmp_path):
    files = ranks_with_the_same_ids(tmp_path, 1000, 500 * MS)
    assert "fit alike" in caveats_of(*files)
    assert [rank.totals.kernels for rank in report_of(*files).ranks] == [19, 19]


def test_processes_on_one_gpu_are_told_apart_or_refused(tmp_path):
    def files(second_id):
        gpu = gpu_csv((5001, 11, 1, 0, "a"), (9001, 11, second_id, 0, "b"))
        return pair(tmp_path, gpu, api_csv((4001, LAUNCH, 1, 40), (8001, LAUNCH, second_id, 41)))

    owned = {pid: [row[-1] for row in ran] for pid, _, _, ran in contents_of(*files(2))}
    assert owned == {40: ["a"], 41: ["b"]}
    assert "shared a GPU" in refusal(*files(1))


def test_one_process_on_two_gpus_is_two_ranks(tmp_path):
    gpu = gpu_csv((5001, 11, 1, 0, "a"), (9001, 11, 2, 1, "b"), (9101, 11, 2, 1, "b"))
    ranks = report_of(*pair(tmp_path, gpu, api_csv((4001, LAUNCH, 1, 40), (8001, REPLAY, 2, 40))))
    found = [(r.pid, r.device, r.totals.graph_launches, r.totals.kernels) for r in ranks.ranks]
    assert found == [(40, 0, 0, 1), (40, 1, 1, 2)]


def test_csvs_of_two_runs_are_refused(tmp_path):
    gpu, api = pair(tmp_path / "a")
    _, other_api = pair(tmp_path / "b", api=api_csv((9001, LAUNCH, 900, 40)))
    assert "did not launch the GPU rows" in refusal(gpu, other_api)
    assert "a second run" in refusal(gpu, api, tmp_path / "b")


def test_a_report_written_with_two_options_counts_once(tmp_path):
    pair(tmp_path)
    write(tmp_path / "r_cuda_gpu_trace_nvtx-name.csv", GPU.replace('"gemm', '"step/attn/gemm'))
    assert totals_of(tmp_path) == TOTALS
    (process,) = read_inputs([tmp_path / "r_cuda_gpu_trace_nvtx-name.csv"]).processes
    assert "gemm(float, int)" in process.names


@pytest.mark.parametrize(
    ("rows", "launches"),
    [
        (f"1.0,9,500,1.0,{REPLAY}\n1.0,9,7,1.0,{LAUNCH}\n1.0,9,2,1.0,cuLaunchKernelEx\n", (9, 0)),
        (f"1.0,9,500,1.0,{REPLAY}\n1.0,9,7,1.0,{LAUNCH}\n1.0,9,7,1.0,{LAUNCH}_v7000\n", (7, 0)),
        (f"1,9,500,1,{REPLAY}\n1,9,7,1,{LAUNCH}\n1,9,1,1,cudaStreamEndCapture\n", (None, None)),
    ],
)
def test_summaries_give_totals_and_prove_nothing(tmp_path, rows, launches):
    write(tmp_path / "r_cuda_api_sum.csv", API_SUM + rows)
    write(tmp_path / "r_osrt_sum.csv", API_SUM + "1.0,9,3,1.0,poll\n")
    write(tmp_path / "r_cuda_gpu_kern_sum.csv", KERNEL_SUM)
    assert list(totals_of(tmp_path).values()) == [500, *launches, 34, 4, None, False]
    assert "sum to 5.000 ms. That is not busy time" in caveats_of(tmp_path)
    for wanted in ([], [Requirement("any", "graph")], [Requirement("any", "eager")]):
        assert verify(analysed(tmp_path), wanted, 0).verdict == "unknown"


def test_totals_cannot_tell_a_whole_low_latency_call_from_half_of_one(tmp_path):
    write(tmp_path / "sum.csv", KERNEL_SUM.replace(ALLREDUCE, "deep_ep::internode_ll::dispatch"))
    assert pick(totals_of(tmp_path), ["kernels", "collectives"]) == {
        "kernels": 34,
        "collectives": None,
    }


def test_verify_exits_3_on_a_summary_and_output_never_replaces_it(tmp_path):
    path = write(tmp_path / "sum.csv", API_SUM + f"1.0,9,500,1.0,{REPLAY}\n")
    assert run("verify", path).returncode == 3
    assert run("steps", tmp_path, "--format", "csv", "-o", path).returncode == 2


def test_the_columns_of_older_releases(tmp_path):
    old = "Start(sec),Duration(nsec),CorrId,GrdX,Device,Ctx,Strm,Name\n"
    old += "0.500001,992,5,1,V100 (2),1,7,k"
    ((_, device, _, ran),) = contents_of(write(tmp_path / "r_gputrace.csv", old))
    assert (device, ran) == (2, [(500_001_000, 500_001_992, 0, 7, 5, "k")])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BANNER.format("x") + "SKIPPED: r.sqlite does not contain GPU trace data.\n", "GPU trace"),
        (BANNER.format("x") + " Start (ns)  Duration (ns)  CorrId\n ---\n 1  2  3\n", "format csv"),
        (gpu_csv(), "no rows"),
        (GPU.replace("Strm", "Other"), "no column Strm"),
        (GPU.replace(ALLREDUCE, ""), 'line 5: "" under Name is empty'),
        (GPU.replace("(ns)", "(ticks)"), "no unit of time"),
        (GPU.replace(" (0)", " x"), "GPU's number"),
    ],
)
def test_output_that_cannot_be_used_gets_its_reason(tmp_path, text, words):
    assert words in refusal(write(tmp_path / "out", text))
