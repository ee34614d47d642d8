"""Forms of input that the real traces do not show, and input that is bad."""

import gzip
import sqlite3

import pytest

from gpuprobe.model.trace import CallKind
from gpuprobe.readers.common.api_calls import BEGIN_CAPTURE, role_of
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from tests.support.common import as_json, column, run, steps_of, unwrapped
from tests.support.torch_traces import event, torch_trace


@pytest.fixture
def nsys_trace(tmp_path):
    path = tmp_path / "good.sqlite"
    write_nsys(build_schedule(Scenario(steps=3, layers=3, ranks=2)), path)
    return path


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("cudaLaunchKernelExC_ptsz_v11060", CallKind.KERNEL),
        ("__cudaLaunchKernel_v13000", CallKind.KERNEL),
        ("cuLaunchCooperativeKernel", CallKind.KERNEL),
        ("hipExtModuleLaunchKernel", CallKind.KERNEL),
        ("cudaGraphLaunch_ptsz_v10000", CallKind.GRAPH),
        ("cuMemcpyHtoDAsync_v2", CallKind.MEMORY),
        ("cuStreamBeginCapture_v2_ptsz", BEGIN_CAPTURE),
        ("cudaLaunchHostFunc_v10000", -1),
        ("cuMemSetAccess", -1),
        ("cudaGraphAddMemcpyNode", -1),
    ],
)
def test_api_names(name, role):
    assert role_of(name) == role


def test_one_file_for_each_rank_with_its_own_time_base(tmp_path):
    (tmp_path / "a.json").write_bytes(torch_trace(1, 2, waits=30, base=5_000_000))
    (tmp_path / "b").write_bytes(gzip.compress(torch_trace(0, 2)))
    rows = steps_of(tmp_path, tmp_path / "b")
    assert column(rows, "comm_wait_ns") == [0, 30_000]
    assert column(rows, "comm_transfer_ns") == [20_500, 20_500]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\r\n " + data.replace(b", ", b",\r\n"),
        lambda data: data.replace(b"_RING", b"_\xff\xfe\t\nRING"),
        lambda data: data.replace(b'"device": 0', b'"device": 0, "a": inf, "b": -nan, "c": NaN'),
        lambda data: data.replace(b'"kernel"', b'"Kernel"').replace(b"cuda_runtime", b"Runtime"),
    ],
)
def test_a_trace_saved_another_way_reads_the_same(tmp_path, resave):
    (tmp_path / "a").write_bytes(torch_trace())
    (tmp_path / "b").write_bytes(resave(torch_trace()))
    assert steps_of(tmp_path / "b") == steps_of(tmp_path / "a")


def test_launches_during_capture_run_nothing_unless_they_have_records(tmp_path):
    extra = [
        event("cuda_runtime", "cudaStreamBeginCapture", 20, 1, correlation=2),
        event("cuda_runtime", "cudaLaunchKernel", 22, 2, correlation=3),
        event("cuda_driver", "cuLaunchKernel", 22.5, 1, correlation=3),
        event("cuda_runtime", "cudaLaunchKernel", 25, 1, correlation=4),
        event("kernel", "from another thread", 30, 1, correlation=4),
        event("cuda_runtime", "cudaStreamEndCapture", 28, 1, correlation=5),
    ]
    (tmp_path / "a").write_bytes(torch_trace(extra=extra))
    (row,) = steps_of(tmp_path / "a")
    assert (row["captured_launches"], row["kernel_launches"], row["evidence"]) == (1, 1, "executed")


def test_one_process_on_two_gpus_is_two_ranks(tmp_path):
    extra = [
        event("cuda_runtime", "cudaLaunchKernel", 14, 1, correlation=2),
        event("kernel", "gemm", 30, 1, correlation=2, device=1),
    ]
    (tmp_path / "a").write_bytes(torch_trace(extra=extra))
    assert column(steps_of(tmp_path / "a"), "path") == ["full", "eager"]


def test_an_export_with_no_kernel_table_proves_launches_alone(nsys_trace):
    with sqlite3.connect(nsys_trace) as db:
        db.execute("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL")
    rows = steps_of(nsys_trace)
    assert {(r["path"], r["evidence"], r["wall_ns"]) for r in rows} == {("graph", "launched", None)}
    assert as_json("report", nsys_trace)["totals"]["gpu_busy_ns"] is None


def test_a_call_that_failed_is_no_launch(nsys_trace):
    assert set(column(steps_of(nsys_trace), "graph_launches")) == {1}
    with sqlite3.connect(nsys_trace) as db:
        db.execute(
            "UPDATE CUPTI_ACTIVITY_KIND_RUNTIME SET returnValue = 700 WHERE nameId IN "
            "(SELECT id FROM StringIds WHERE value LIKE 'cudaGraphLaunch%')"
        )
    assert set(column(steps_of(nsys_trace), "graph_launches")) == {0}


def foreign_database(_):
    with sqlite3.connect(":memory:") as db:
        db.execute("CREATE TABLE t (a)")
        return db.serialize() if hasattr(db, "serialize") else pytest.skip("needs Python 3.11")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (None, "no such file"),
        (lambda _: b"", "empty"),
        (lambda _: b"INFO server started\n", "not a trace"),
        (lambda _: b"NVIDIA Tegra Profiler Report 1.", "no-such-nsys was not found"),
        (lambda good: good[:9], "truncated"),
        (lambda good: good[: len(good) // 2], "truncated"),
        (lambda good: good[:4096] + bytes(len(good) - 4096), "damaged"),
        (foreign_database, "nsys did not export"),
        (lambda _: b'{"schemaVersion": 1, "deviceProperties": [{"id": 0', "before its first event"),
        (lambda _: torch_trace().replace(b'"dur": 2,', b""), "damaged"),
        (lambda _: torch_trace().replace(b'"dur": 2,', b'"dur": [],'), "damaged"),
        (lambda _: gzip.compress(b"a log"), "holds no trace"),
        (lambda _: b"```json\n{}\n```", "a code fence"),
        (lambda _: b'{"model": "m"}', "not a torch profiler trace"),
        (lambda _: b'{"traceEvents": []}', "did not write"),
        (lambda _: torch_trace(extra=[event("Runtime", "cuLaunch", 1, 1, 9)]), "several processes"),
        (lambda _: b"GPUPROBE\1\0\0\0", "truncated"),
        (lambda _: b"GPUPROBE\x63" + bytes(4087), "upgrade gpuprobe"),
    ],
)
def test_bad_input_gets_one_line_with_file_cause_and_remedy(nsys_trace, tmp_path, make, cause):
    path = tmp_path / "input"
    if make:
        path.write_bytes(make(nsys_trace.read_bytes()))
    result = run("verify", path)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith(f"gpuprobe: {path}: ")
    assert cause in line and "; " in line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--require", "decode"], "KIND=PATH"),
        (["--min-share", "99"], "as 0.95"),
        (["--min-share", "nan"], "as 0.95"),
        (["--step", "step["], "not a regular expression"),
        (["--rank", "4"], "it has ranks 0-1"),
    ],
)
def test_bad_options(nsys_trace, options, words):
    result = run("verify", nsys_trace, *options)
    assert result.returncode == 2
    assert words in result.stderr


def test_two_runs_do_not_pass_for_two_ranks(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(torch_trace())
    result = run("report", tmp_path)
    assert result.returncode == 2
    assert "second run" in result.stderr


def test_output_never_replaces_an_input(nsys_trace, tmp_path):
    before = nsys_trace.read_bytes()
    for source in (nsys_trace, tmp_path):
        assert run("report", source, "-o", nsys_trace).returncode == 2
    assert nsys_trace.read_bytes() == before
    for _ in range(2):
        assert run("report", tmp_path, "-o", tmp_path / "report.txt").returncode == 0
    assert "PROVEN" in (tmp_path / "report.txt").read_text()


def test_names_stay_text_in_the_terminal(tmp_path):
    (tmp_path / "a").write_bytes(torch_trace(label="\x1b]0;owned\x07 {x}"))
    for result in (run("report", tmp_path / "a"), run("steps", tmp_path / "a", "--step", "z")):
        assert r"\x1b]0;owned\x07 {x}" in unwrapped(result.stdout + result.stderr)


def test_an_ascii_terminal_gets_bars_too(nsys_trace):
    text = run("report", nsys_trace, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "####" in text and "us each" in text
