"""The real traces in every form, against their SQLite exports and the real `nsys stats`."""

import csv
import shutil
import subprocess
from collections import Counter

import pytest

from gpuprobe.model.trace import OperationKind
from gpuprobe.readers import read_inputs
from gpuprobe.render.text.report import render_report
from tests.support.common import GPUPROBE, ROOT, in_own_namespaces, real_trace, steps_of
from tests.support.stats_csv import (
    calls_of,
    caveats_of,
    operations_of,
    refusal,
    report_of,
    totals_of,
    write,
    zstd,
)

NO_GPU_WORK = {
    "no-cuda.sqlite": "nsys may have missed the workers",
    "vllm-frontend-no-gpu.json.gz": "API server's trace",
}


@pytest.fixture(autouse=True)
def stats(nsys, tmp_path, monkeypatch, private_cache):
    monkeypatch.setenv("GPUPROBE_NSYS", nsys["GPUPROBE_NSYS"])

    def stats(name, reports, *options):
        copy = shutil.copyfile(real_trace(f"nsys/{name}.sqlite"), tmp_path / "copy.sqlite")
        command = [nsys["GPUPROBE_NSYS"], "stats", "-f", "csv", "-r", reports, *options, copy]
        return write(tmp_path / "output", subprocess.check_output(command))

    return stats


def on_own_clock(*paths, calls=True):
    """Each rank's rows, timed from the first, without what a CSV does not hold."""
    ranks = sorted((p for p in read_inputs(paths).processes if p.used_gpu), key=lambda p: p.device)
    zero = min(int(p.operations.start.min()) for p in ranks)

    def moved(rows):
        return [(start - zero, end - zero, *rest) for start, end, *rest in rows]

    def operations(process):
        rows = (row for row in operations_of(process) if row[2] != OperationKind.OPAQUE_GRAPH)
        return moved(row[:-1] if row[2] == OperationKind.MEMORY else row for row in rows)

    return [(p.device, operations(p), calls and (p.pid, moved(calls_of(p)))) for p in ranks]


def test_every_file_gives_a_report_or_the_reason():
    paths = [path for folder in ("nsys", "kineto") for path in real_trace(folder).iterdir()]
    assert len(paths) >= 24
    for path in paths:
        report = report_of(path)
        text = " ".join(render_report(report).split())
        if path.name in NO_GPU_WORK:
            assert not report.ranks and NO_GPU_WORK[path.name] in text
        else:
            totals = report.totals
            assert totals.kernels or totals.graph_launches, path


def test_the_report_agrees_with_its_export(tmp_path):
    export, report = (real_trace(f"nsys/vllm-2gpu-nccl.{end}") for end in ("sqlite", "nsys-rep"))
    data = report.read_bytes()
    for copy in (write(tmp_path / "a.qdrep", data), write(tmp_path / "b", zstd(data))):
        assert on_own_clock(copy) == on_own_clock(export)
        assert [row["wall_ns"] for row in steps_of(copy)] == [
            row["wall_ns"] for row in steps_of(export)
        ]
    assert "truncated" in refusal(write(tmp_path / "cut", data[:70_000]))


def test_the_published_csvs_agree_with_their_exports():
    folder = real_trace("nsys")
    gpu, api = (folder / f"graph-and-eager_cuda_{name}_trace.csv" for name in ("gpu", "api"))
    export = folder / "graph-and-eager-node-level.sqlite"
    assert on_own_clock(gpu, api) == on_own_clock(export)
    assert totals_of(gpu, api) == totals_of(export) == totals_of(gpu, api, export)
    two_gpus = folder / "vllm-2gpu-nccl_cuda_gpu_trace.csv", folder / "vllm-2gpu-nccl.sqlite"
    assert on_own_clock(two_gpus[0], calls=False) == on_own_clock(two_gpus[1], calls=False)
    summary, mamba = folder / "mamba_cuda_api_sum.csv", folder / "mamba-graph-level.sqlite"
    totals = totals_of(mamba)
    assert totals_of(summary)["graph_launches"] == totals["graph_launches"] == 396
    calls = totals["kernel_launches"] + totals["captured_launches"]
    assert f"{calls:,} calls to launch a kernel" in caveats_of(summary)


@pytest.mark.parametrize(
    ("name", "gpu_report", "unit"),
    [
        ("vllm-2gpu-nccl", "cuda_gpu_trace:nvtx-name", "nsec"),
        ("vllm-2gpu-nccl", "cuda_gpu_trace", "usec"),
        ("mamba-graph-level", "cuda_gpu_trace", "nsec"),
    ],
)
def test_what_nsys_prints_agrees_with_the_export(stats, name, gpu_report, unit):
    output = stats(name, f"nvtx_sum,{gpu_report},cuda_api_sum,cuda_api_trace", "--timeunit", unit)
    assert on_own_clock(output) == on_own_clock(real_trace(f"nsys/{name}.sqlite"))


@pytest.mark.parametrize(
    ("reports", "options"),
    [
        ("cuda_gpu_sum,cuda_api_gpu_sum", ()),
        ("cuda_api_sum,cuda_gpu_kern_gb_sum:mangled,cuda_gpu_mem_time_sum", ()),
        ("cuda_api_sum,cuda_kern_exec_sum:base", ("--timeunit", "msec")),
        ("cuda_api_trace,cuda_gpu_trace", ("--timeunit", "sec")),
    ],
)
def test_counts_agree_with_the_export(stats, reports, options):
    expected = totals_of(real_trace("nsys/vllm-2gpu-nccl.sqlite"))
    unknown = {"gpu_busy_ns": None, "complete": False}
    assert totals_of(stats("vllm-2gpu-nccl", reports, *options)) == expected | unknown


@pytest.mark.parametrize(
    "name",
    [
        *("vllm-2gpu-nccl", "mamba-graph-level", "graph-node-level-pdl"),
        *("graph-and-eager-node-level", "user-nvtx-steps", "nccl-sendrecv-2gpu"),
    ],
)
def test_kernel_counts_and_durations_agree_with_nsys_stats(stats, name):
    theirs, ours = Counter(), Counter()
    for row in csv.DictReader(stats(name, "cuda_gpu_kern_sum", "-q").read_text().splitlines()):
        theirs[row["Name"], "count"] += int(row["Instances"])
        theirs[row["Name"], "ns"] += int(row["Total Time (ns)"])
    for process in read_inputs([real_trace(f"nsys/{name}.sqlite")]).processes:
        for start, end, kind, _, _, kernel in operations_of(process):
            if kind == OperationKind.KERNEL:
                ours[kernel, "count"] += 1
                ours[kernel, "ns"] += end - start
    assert ours and ours == theirs


def test_every_form_with_an_odd_name_in_a_read_only_folder(tmp_path):
    folder = tmp_path / "a b?#%h%q{X}"
    names = ["vllm-2gpu-nccl" + end for end in (".nsys-rep", ".sqlite", "_cuda_gpu_trace.csv")]
    for name in names:
        data = real_trace(f"nsys/{name}").read_bytes()
        write(folder / f"-%p ?#{name}", data)
        write(folder / f"-%n ?#{name}.zst", zstd(data))
    program = (
        "import sys; from pathlib import Path; from tests.support.stats_csv import totals_of\n"
        "print([totals_of(path)['kernels'] for path in Path(sys.argv[1]).iterdir()])"
    )
    script = 'mount --bind -o ro "$1" "$1" && ! touch "$1/x" 2>/dev/null && "$2" -c "$3" "$1"'
    command = [
        *in_own_namespaces("--mount"),
        "sh",
        "-c",
        script,
        "sh",
        folder,
        GPUPROBE[0],
        program,
    ]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{[224] * 6}\n"
