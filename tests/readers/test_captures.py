"""Several files of one run: its ranks, its capture ranges, and what else lies in their folder."""

import gzip
import io
import json
import re
import subprocess
import tarfile
import zipfile

import pytest

from gpuprobe.analysis.steps import analyse
from gpuprobe.model.trace import Trace
from gpuprobe.readers import read_inputs
from gpuprobe.readers.common import workers
from gpuprobe.readers.common.merging import merge
from tests.support.common import column, python, rows_of, steps_of
from tests.support.stats_csv import POINTER, caveats_of, refusal, report_of, write
from tests.support.timelines import Timeline
from tests.support.torch_traces import event, torch_trace

SECOND = 10**6


def capture(rank=0, ranks=2, at=0, host="alpha", pid=None, kernel="gemm"):
    """One replayed step. Every capture uses the same correlation id."""
    extra = [event("kernel", kernel, 60, 5, rank, correlation=1, device=0)]
    trace = json.loads(torch_trace(rank, ranks, waits=10 * rank, extra=extra))
    for item in trace["traceEvents"]:
        item["ts"] += at
        item["pid"] = pid or item["pid"]
    return json.dumps(trace | {"host_name": host})


def test_the_captures_of_each_rank_join_in_order_of_time(tmp_path):
    for rank in (0, 1):
        for name, at in (("a", 900 * SECOND), ("b", 0)):
            write(tmp_path / f"{name}{rank}", capture(rank, at=at, kernel=f"kernel {name}"))
    rows = steps_of(tmp_path)
    assert column(rows, "rank") == [0, 0, 1, 1]
    assert column(rows, "comm_wait_ns") == [0, 0, 10_000, 10_000]
    assert {(r["graph_launches"], r["edge"], r["period_ns"]) for r in rows} == {(1, True, None)}
    assert max(column(rows, "wall_ns")) < 100_000
    first, _ = read_inputs([tmp_path]).processes
    assert first.resumed_at == [900 * 10**9 + 10_000]
    ran = first.operations.take(first.operations.start.argsort())
    assert [first.names[name] for name in ran.name][::2] == ["kernel b", "kernel a"]
    assert "2 captures of the same processes" in caveats_of(tmp_path)
    assert "ids begin again" in caveats_of(tmp_path)
    (tmp_path / "a1").unlink()
    assert "fewer than 2 captures" in caveats_of(tmp_path)


def test_a_capture_with_no_gpu_record_joins_the_others(tmp_path):
    first = Timeline(device=3).label(10).kernels(11, 2).build()
    second = Timeline().label(100).kernels(101, 2, recorded=False).build()
    merged = merge({tmp_path / "b": Trace([second]), tmp_path / "a": Trace([first])})
    assert [process.device for process in merged.processes] == [3]
    assert column(rows_of(analyse(merged)), "evidence") == ["executed", "launched"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({}, "process 40 at the same time"),
        ({"at": 20}, "process 40 at the same time"),
        ({"at": SECOND, "pid": 77}, "one ended before the other began"),
        ({"at": SECOND, "host": "beta"}, "both have rank 0"),
        ({"rank": 1, "at": 3600 * SECOND}, "ended 0:59:59 before"),
        ({"rank": 1, "at": 200_000 * SECOND, "host": "beta"}, "ended 2 days"),
        ({"rank": 1, "ranks": 4}, "world size is 2 in one and 4"),
    ],
)
def test_another_run_or_a_copy_is_refused(tmp_path, other, words):
    message = refusal(write(tmp_path / "a", capture()), write(tmp_path / "b", capture(**other)))
    assert "a second run" in message and words in message


def test_real_capture_ranges_have_a_time_base_each_and_join(tmp_path, nsys, monkeypatch):
    program = """
        import nvtx
        for _ in range(2):
            with nvtx.annotate("capture"):
                for _ in range(3):
                    with nvtx.annotate("step"):
                        pass
    """
    flags = ["-t", "nvtx", "--sample=none", "--cpuctxsw=none", "--capture-range=nvtx"]
    flags += ["--nvtx-capture=capture", "--capture-range-end=repeat", "-o", "report"]
    command = [nsys["GPUPROBE_NSYS"], "profile", *flags, *python(program)]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=120)
    monkeypatch.setenv("GPUPROBE_NSYS", nsys["GPUPROBE_NSYS"])
    rows = rows_of(analyse(read_inputs([tmp_path]), re.compile("step")))
    assert column(rows, "rank") == [0] * 6
    assert [period is None for period in column(rows, "period_ns")] == [False, False, True] * 2


def test_one_input_is_not_scanned_for_its_times(tmp_path, monkeypatch):
    monkeypatch.delattr(workers, "event_times")
    assert len(steps_of(write(tmp_path / "a", capture()))) == 1


@pytest.mark.parametrize(
    ("name", "data", "verdict", "words"),
    [
        ("rank1.pt.trace.json.gz", POINTER, "unknown", "git lfs pull"),
        ("rank1.pt.trace.json", "", "unknown", "the file is empty"),
        ("rank1.qdstrm", "U3w[END]NVIDIA Nsight Systems Stream 2026.1", "unknown", "Qdstrm"),
        ("model.safetensors", POINTER, "proven", "are not traces"),
        ("profiler_out_0.txt", "Name   Self CPU %\n", "proven", "are not traces"),
        ("bench.csv", "batch,tokens,latency (ms)\n1,2,3.5\n", "proven", "are not traces"),
        ("verdict.json", "", "proven", "are not traces"),
        ("rank0.json.gz", gzip.compress(torch_trace()), "proven", "repeat a trace"),
    ],
)
def test_what_else_lies_in_a_folder(tmp_path, name, data, verdict, words):
    write(tmp_path / "rank0.json", torch_trace())
    write(tmp_path / name, data)
    assert report_of(tmp_path).verdict.verdict == verdict
    assert name in caveats_of(tmp_path) and words in caveats_of(tmp_path)


def archive(kind, name="trace.json"):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as file:
            file.writestr(name, torch_trace())
    else:
        with tarfile.open(fileobj=out, mode=f"w:{kind}") as file:
            file.addfile(tarfile.TarInfo(name))
    return out.getvalue()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (POINTER, "Git LFS pointer"),
        ("U3w[END]NVIDIA Nsight Systems Stream 2026.1.0.0!", "QdstrmImporter"),
        (b"\x89HDF\r\n\x1a\n", "nsys export -t sqlite"),
        ('{"data":["[Unknown]","[kernel.kallsyms]"]}', "nsys export -t sqlite"),
        (archive("gz"), "a tar archive; unpack"),
        (archive("xz"), "decompress it"),
        (archive("zip"), "a zip archive; unpack"),
        (archive("zip", "[Content_Types].xml"), "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_file_of_another_kind_is_named(tmp_path, data, words):
    assert words in refusal(write(tmp_path / "input", data))


def test_a_folder_of_pointers_gets_their_cause(tmp_path):
    write(tmp_path / "a.log", "started")
    write(tmp_path / "report.nsys-rep", POINTER)
    assert "git lfs pull" in refusal(tmp_path)
