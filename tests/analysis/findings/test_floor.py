"""`report --floor`, and the output of nccl-tests. Tables written here are made up."""

import re
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest

import gpuprobe
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.floor import SizeFloor, allreduces_of
from gpuprobe.analysis.nccl_settings import Difference
from gpuprobe.analysis.report import build_report
from gpuprobe.hardware.allreduce.floor_file import read_floor
from gpuprobe.hardware.allreduce.nccl_tests import list_runs
from gpuprobe.hardware.allreduce.plan import choose_sizes
from gpuprobe.hardware.allreduce.result import BenchmarkGpu, Result, Sweep, Timing
from gpuprobe.hardware.allreduce.settings import list_settings
from gpuprobe.model.floor import Floor, Point, bus_bandwidth
from gpuprobe.model.manifest import describe_run
from gpuprobe.model.trace import CallKind, Configuration
from gpuprobe.synthetic.nsys_writer import write_nsys
from gpuprobe.synthetic.schedule import Scenario, build_schedule
from gpuprobe.util.errors import InputError
from tests.support.collectives.sizes import write_sized_traces
from tests.support.commands import invoke, json_of, text_of
from tests.support.common import ROOT, analysed, real_trace, unwrapped
from tests.support.doctor_output import NEWER_CHOICES
from tests.support.served_steps import in_lockstep
from tests.support.timelines import ALLREDUCE as NCCL_ALLREDUCE
from tests.support.timelines import Timeline, analysis_of

TIMES = {8192: 25.0, 16384: 27.0, 1 << 24: 1200.0}


def table(ranks=8, old=False, name=None, wrong="0", factor=None, root="-1", parts=1, graph=100):
    lines = [f"# Collective test starting: {name}"] if name else []
    lines += ["# nThread 1 nGpus 1 iters: 20" + ("" if old else f" agg iters: 1 graph: {graph}")]
    group = "" if old else " Group  0"
    lines += [f"#  Rank {n:2}{group} Pid 7 on  box device {n} [0x01] Made up" for n in range(ranks)]
    part = f"time algbw busbw {'error' if old else '#wrong'}"
    lines += [f"#  size count type redop {'' if old else 'root'} {part} {part}"]
    for size, us in TIMES.items():
        rate = size / us / 1e3
        part = f"{us:.2f} {rate:.2f} {rate * (factor or 2 * (ranks - 1) / ranks):.2f} {wrong}"
        lines += [f"  {size} {size // 4 // parts} float sum {'' if old else root}  {part}  {part}"]
    return "\n".join([*lines, "# Avg bus bandwidth : 1", ""])


@pytest.fixture
def saved(tmp_path):
    def saved(text, encoding="utf-8"):
        (tmp_path / "floor.txt").write_text(text, encoding)
        return tmp_path / "floor.txt"

    return saved


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """157 allreduces of 12,288 bytes in a graph, at 48 µs, with a late rank."""
    folder = tmp_path_factory.mktemp("run")
    write_sized_traces(folder, [12288], Scenario(steps=4))
    return folder


@pytest.fixture(scope="module")
def analysis(run):
    return analysed(run)


def beside(analysis, *points, **facts):
    return build_report(analysis, floor=Floor("gpuprobe", list(points), [], [], **facts)).floor


def advice_of(report):
    return next(finding.advice for finding in report.findings if finding.id == "comm-bound")


def test_the_real_output_and_its_bus_bandwidth():
    path = real_trace("logs/nccl-tests-8x4090.txt")
    rows = [row for run in list_runs(path.read_text()) for row in run.rows]
    assert [row.bytes for row in rows] == [2**power for power in range(6, 33)]
    for row in rows:
        assert bus_bandwidth(row.bytes, row.ns, 8) == pytest.approx(row.bus_gb_per_s, abs=0.0051)
    floor = read_floor(path)
    assert floor.points[8] == Point(8, 16384, "eager", pytest.approx(77_960))
    assert len(floor.points) == 27 and floor.notes == ["The benchmark did not check its sums."]


@pytest.mark.parametrize(
    "text",
    [
        table(name="all_reduce_perf"),
        table(old=True, wrong="2e-07"),
        table().replace("\n", "\r\n"),
        "".join(f"[1,0]<stdout>:{line}" for line in table().splitlines(True)),
        "".join(f" 0: {line}" for line in table().splitlines(True)),
        table().replace("-1 ", "-1box:7:7 [0] NCCL INFO Launch mode Parallel\n"),
        "".join(line for line in table().splitlines(True) if line[0] != "#"),
        table(name="all_gather_perf") + table() + table(wrong="3").replace("25.00", "24.90"),
    ],
)
def test_layouts(saved, text):
    for encoding in ("utf-8", "utf-16"):
        points = read_floor(saved(text, encoding)).points
        assert {(p.ranks, p.bytes, p.ns) for p in points} == {
            (8, b, t * 1e3) for b, t in TIMES.items()
        }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(name="all_gather_perf"), "another collective"),
        (table(factor=7 / 8, parts=8), "not those of an allreduce"),
        (table(ranks=2, root="0"), "not those of an allreduce"),
        (table(factor=1), "bus bandwidth is not"),
        (table(wrong="12"), "sums were wrong"),
        (table(wrong="1e+06"), "sums were wrong"),
        (table(old=True, wrong="1e-01") + "# Out of bounds values : 4 FAILED\n", "sums were wrong"),
        (table(old=True, wrong="1e-02"), "sums were wrong"),
        (table() + "box: Test CUDA failure common.cu:9 'an illegal access'", "benchmark failed"),
        (table().partition("  8192")[0], "before its first row"),
        (table().replace("agg iters: 1", "agg iters: 8"), "groups of calls"),
        (table().replace(".", ","), "do not add up"),
        (table(ranks=1), "one rank"),
        ("", "no table"),
        ('{"schema": 1, "steps": []}', "not a whole result"),
    ],
)
def test_what_is_no_floor(saved, text, cause):
    with pytest.raises(InputError, match=cause):
        read_floor(saved(text))


def test_a_floor_says_what_its_benchmark_did_not_show(saved):
    assert read_floor(saved(table())).notes == []
    (note,) = read_floor(saved(table().partition("  16777216")[0])).notes
    assert "may have hung" in note
    (note,) = read_floor(saved(table().replace("graph:", "validation: 0 graph:"))).notes
    assert "did not check its sums" in note


@pytest.mark.parametrize("old", [False, True])
def test_a_row_with_a_damaged_byte_is_read_right_or_said_to_be_left_out(saved, old):
    text = table(old=old)
    whole = read_floor(saved(text)).points
    for at in range(*re.search(r"  16384 .*", text).span()):
        floor = read_floor(saved(f"{text[:at]}\0{text[at + 1 :]}"))
        assert all(point in whole for point in floor.points)
        assert floor.points == whole or "The floor skips 1 damaged row." in floor.notes, text[at:]


def test_it_shows_in_every_form(run, saved):
    floor = saved(table())
    line = "157 allreduces at 48 µs; this host takes 26 µs; up to 3.5 ms a step to gain."
    text = text_of("report", run, "--floor", floor)
    assert text.count(line) == 1 and "interpolated between 8,192 and 16,384" in text
    assert "excludes waiting for a straggler" in unwrapped(text)
    profile = gpuprobe.load(run, floor=floor)
    assert line in profile.report_html().split('id="floor"')[1].split("</section>")[0]
    assert advice_of(profile.report).startswith(line)
    found = json_of("report", run, "--floor", floor)["floor"]
    assert found == profile.report_dict()["floor"]
    assert found["gain_ns_per_step"] == pytest.approx(157 * 22_000, rel=0.02)
    assert found["wait_ns_per_step"] > 1e6 and found["floor_mode"] == "graph"
    with pytest.raises(InputError, match="part of the input"):
        invoke("report", run, "--floor", floor, "-o", floor)


@pytest.mark.parametrize(
    ("ranks", "sizes", "match"),
    [
        (8, [12288], "exact"),
        (8, [14000], "nearest"),
        (8, [65536], None),
        (8, [8, 1 << 20], None),
        (4, [12288], None),
    ],
)
def test_sizes_and_ranks_must_match(analysis, ranks, sizes, match):
    found = beside(analysis, *(Point(ranks, size, "graph", 26e3) for size in sizes))
    assert found.size_match == match and (found.gain_ns_per_step is None) == (match is None)


def test_the_gain_is_never_negative_and_graphs_meet_graphs(analysis):
    found = beside(analysis, Point(8, 12288, "graph", 60e3), Point(8, 12288, "eager", 20e3))
    assert found.gain_ns_per_step == 0 and found.message.endswith("takes 60 µs; nothing to gain.")
    assert "benchmark's were eager" in beside(analysis, Point(8, 12288, "eager", 20e3)).notes[0]


def test_a_benchmark_that_was_held_back_is_no_floor(analysis):
    for point in (Point(8, 12288, "eager", 50e3), Point(8, 12288, "graph", 200e3)):
        found = beside(analysis, point)
        assert found.gain_ns_per_step is None and found.message.endswith("gain is not known.")


def sweep_file(folder, own=None, default="measured", **facts):
    """NCCL_P2P_LEVEL=SYS is best, at 26 µs."""

    def timings(ns):
        return [Timing("decode", 1, 12288, "graph", ns, None, 10, 20, 1, None, None, [ns])]

    settings = list_settings(own or {}, True)
    for setting in settings:
        setting.timings = timings(26e3 if setting.name == "NCCL_P2P_LEVEL=SYS" else 47e3)
    if default != "measured":
        settings[0].status, settings[0].timings = default, []
    facts |= {"kind": "allreduce", "backend": "nccl", "device": "gpu", "dtype": "bfloat16"}
    result = Result(
        ranks=8,
        allreduces_per_step=157,
        timings=settings[0].timings,
        sweep=Sweep(3, settings, "NCCL_P2P_LEVEL=SYS", [], []),
        environment=own or {},
        **facts | dict.fromkeys(("python", "gpuprobe", "started"), "made up"),
    )
    (folder / "floor.json").write_bytes(msgspec.json.encode(result))
    return read_floor(folder / "floor.json")


def recorded_with(analysis, **variables):
    manifest = msgspec.structs.replace(describe_run([], "off", None), environment=variables)
    return replace(analysis, trace=replace(analysis.trace, manifests=[manifest]))


def test_the_advice_unsets_what_would_overrule_the_best_setting(analysis, tmp_path):
    own = {"NCCL_P2P_DISABLE": "1"}
    floor = sweep_file(tmp_path, own)
    before = build_report(recorded_with(analysis, **own), floor=floor)
    assert "`unset NCCL_P2P_DISABLE; export NCCL_P2P_LEVEL=SYS`" in advice_of(before)
    after = build_report(recorded_with(analysis, NCCL_P2P_LEVEL="SYS"), floor=floor)
    assert "best setting" not in advice_of(after)
    assert (before.floor.run_has_setting, after.floor.run_has_setting) == (False, True)
    assert not any("differ in" in note for note in before.floor.notes + after.floor.notes)


def test_each_size_is_compared_at_its_own_floor(tmp_path):
    write_sized_traces(tmp_path / "run", [8192, 8192, 65536])
    mixed = analysed(tmp_path / "run")
    small, large = Point(2, 8192, "graph", 10e3), Point(2, 65536, "graph", 25e3)
    found = beside(mixed, small, large, Point(2, 22528, "graph", 1e3))
    assert (round(found.floor_ns), found.size_match, found.bytes_each) == (15e3, "exact", None)
    assert found.sizes == [SizeFloor(8192, 6, 10e3), SizeFloor(65536, 3, 25e3)]
    assert found.gain_ns_per_step == pytest.approx(9 * (found.ns_each - 15e3))
    refused = beside(mixed, small, Point(2, 22528, "graph", 1e3))
    assert refused.floor_ns is None and "the run's are 8,192, 65,536 bytes" in refused.message


def test_the_b200_trace_has_two_sizes():
    case = Case(analysed(real_trace("kineto/vllm-eager-tp8-rank0-b200.json.gz")))
    run = allreduces_of(case, case.main_kind)
    assert run.shares == {5_114_880: 37 / 73, 5_455_872: 36 / 73}
    sizes = choose_sizes([run], None, [], None, None, "bfloat16", False).sizes
    assert [size.bytes for size in sizes if size.phase == "prefill"] == [5_114_880, 5_455_872]


@pytest.mark.parametrize(("total", "size"), [(4 * 8192, 8192), (4 * 8192 + 2, None)])
def test_a_sum_gives_a_size_only_if_the_calls_can_be_alike(total, size):
    timeline = Timeline().label(0, 50).call(1, kind=CallKind.GRAPH)
    timeline.calls[-1] |= {
        "kernels": 4,
        "collectives": 4,
        "allreduces": 4,
        "allreduce_bytes": total,
    }
    for start in range(10, 50, 10):
        timeline.ran(start, start + 5, NCCL_ALLREDUCE)
    run = allreduces_of(Case(analysis_of(timeline)), "decode")
    assert (run.bytes, run.size_is_mean) == (size, size is not None)


def test_it_warns_of_other_settings_than_the_workers_had(analysis, saved):
    point, own = Point(8, 12288, "graph", 26e3), {"NCCL_NVLS_ENABLE": "0", "NCCL_DEBUG": "INFO"}
    run = recorded_with(analysis)
    run = replace(run, trace=replace(run.trace, configurations=[Configuration(0, environment=own)]))
    found = beside(run, point, environment={"NCCL_PROTO": "LL"})
    assert found.different_settings == [
        Difference("NCCL_NVLS_ENABLE", "0", None),
        Difference("NCCL_PROTO", None, "LL"),
    ]
    assert "NCCL_NVLS_ENABLE (0 in the run; unset in the benchmark)" in found.notes[0]
    alike = beside(run, point, environment={"NCCL_NVLS_ENABLE": "0"})
    assert alike.different_settings == [] and "differ" not in " ".join(alike.notes)
    unknown = beside(analysis, point, environment={"NCCL_PROTO": "LL"})
    assert unknown.different_settings is None and "settings are not known" in unknown.notes[0]
    notes = " ".join(
        build_report(run, floor=read_floor(saved(NEWER_CHOICES + table()))).floor.notes
    )
    assert "needs those of the run: NCCL_NVLS_ENABLE=0." in notes and "symmetric kernels" in notes


def test_a_floor_file_from_before_the_runs_settings_opens():
    path = ROOT / "docs/guides/samples/floor.json"
    assert "run_settings" not in path.read_text()
    assert {point.setting for point in read_floor(path).points} == {None, "NCCL_P2P_LEVEL=SYS"}


def test_what_went_wrong_in_the_benchmark_reaches_the_report(analysis, tmp_path):
    busy = [BenchmarkGpu(0, "made up", 24 << 30, 3 << 30, host="other")]
    floor = sweep_file(tmp_path, default="wrong-sums", gpus=busy, hosts=["other"])
    found = build_report(recorded_with(analysis), floor=floor).floor
    notes = " ".join(found.notes)
    assert "no timing for: default (wrong-sums)" in notes and "memory on GPU 0 of other" in notes
    assert "the benchmark's host takes 26 µs" in found.message


def test_it_can_be_imported_first():
    subprocess.run([sys.executable, "-c", "import gpuprobe.analysis.findings.floor"], check=True)


def test_runs_with_no_sizes_or_no_times(tmp_path):
    points = [Point(8, 1024, "graph", 25e3), Point(8, 1 << 20, "graph", 90e3)]
    write_nsys(build_schedule(Scenario(steps=4, path="eager")), tmp_path / "a.sqlite")
    eager = analysed(tmp_path / "a.sqlite")
    found = beside(eager, *points, Point(8, 1024, "eager", 40e3, host_bound=True))
    assert (found.size_match, found.floor_ns) == ("fastest", 25e3)
    assert beside(eager, points[1]).floor_ns is None
    (advice,) = [
        finding.advice
        for finding in build_report(eager, floor=Floor("gpuprobe", points, [], [])).findings
        if finding.id == "comm-bound"
    ]
    assert "may be for a smaller message" in advice
    write_nsys(build_schedule(Scenario(steps=4, requests=64)), tmp_path / "large.sqlite")
    assert beside(analysed(tmp_path / "large.sqlite"), *points).floor_ns is None
    write_nsys(build_schedule(Scenario(steps=4)), tmp_path / "b.sqlite", graph_level=True)
    hidden = beside(analysed(tmp_path / "b.sqlite"), *points)
    assert hidden.gain_ns_per_step is None and "cannot be compared with" in hidden.message


def test_the_engines_own_kernels_one_rank_and_a_synthetic_floor():
    point = Point(2, 1024, "graph", 26e3)
    custom = analysis_of(*in_lockstep({}, {}, name="cross_device_reduce_1stage"))
    assert beside(custom, point).message.endswith("NCCL on this host takes 26 µs; nothing to gain.")
    assert beside(custom, point, synthetic=True).floor_ns is None
    alone = beside(analysis_of(in_lockstep({}, {"compute": 2000})[0], world_size=2), point)
    assert alone.includes_waiting and "may include waiting" in " ".join(alone.notes)
