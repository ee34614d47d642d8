"""The rows of `communication`: one for each kind, backend and message size."""

import json
import re
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import gpuprobe
from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.layers.follows import PARTS, parts_before
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.summary.communication import MOST_SIZES
from gpuprobe.api.frames import collectives_frame
from gpuprobe.model.operators import Operator
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from gpuprobe.synthetic.moe import MoeScenario, build_moe_run, write_torch_traces
from tests.support.common import analysed, as_json, real_trace, run, unwrapped
from tests.support.html_pages import Sections
from tests.support.perfetto_file import parse
from tests.support.timelines import ALLGATHER, ALLREDUCE, Timeline, analysis_of, exchanging

TWO_GPUS = "nsys/vllm-2gpu-nccl.sqlite"
B200 = "kineto/vllm-eager-tp8-rank0-b200.json.gz"
CUSTOM = "cross_device_reduce_1stage"


def rows_of(*timelines, **trace):
    return build_report(analysis_of(*timelines, **trace)).kinds["decode"].communication


def test_a_row_for_each_kind_backend_and_size():
    step = [(ALLREDUCE, 64, 10)] * 3 + [(ALLREDUCE, 96, 20), (CUSTOM, 64, 5), (ALLGATHER, -1, 45)]
    rows = rows_of(exchanging([step] * 3))
    assert [(r.kind, r.backend, r.bytes, r.count_per_step, r.ns_per_step) for r in rows] == [
        ("allgather", "NCCL", None, 1, 45),
        ("allreduce", "NCCL", 64, 3, 30),
        ("allreduce", "NCCL", 96, 1, 20),
        ("allreduce", "custom", 64, 1, 5),
    ]
    row = rows[1]
    assert (row.share, row.ns_each, row.short_name, row.fused) == (0.3, 10, ALLREDUCE, False)
    assert row.transfer_ns_each is row.wait_ns_per_step is row.group is row.follows is None
    assert row.unsplit_ns_per_step == 30


def test_waiting_is_the_mean_of_the_ranks():
    ranks = [exchanging([[(ALLGATHER, 8, ns)]] * 3, pid=ns) for ns in (10, 40, 70)]
    kind = build_report(analysis_of(*ranks)).kinds["decode"]
    (row,) = kind.communication
    assert (row.ns_each, row.transfer_ns_each, row.wait_ns_each) == (40, 10, 30)
    assert (row.count_per_step, row.unsplit_ns_per_step) == (1, 0)
    assert kind.communication_ranks == [0, 1, 2]


def test_many_sizes_share_a_row_that_keeps_their_time_and_names_no_size():
    steps = [[(ALLREDUCE, 16 * n, n), (ALLREDUCE, -1, 1)] for n in range(1, 42)]
    report = build_report(analysis_of(exchanging(steps)))
    rows = report.kinds["decode"].communication
    assert len(rows) == MOST_SIZES + 1
    assert {row.bytes for row in rows} == {None, *(16 * n for n in range(31, 42))}
    ranges = [(row.least_bytes, row.most_bytes) for row in rows if row.bytes is None]
    assert ranges == [(32, 480), (None, None)]  # The first step is an edge.
    assert sum(row.ns_per_step for row in rows) == pytest.approx(sum(range(2, 42)) / 40 + 1)
    assert sum(row.count_per_step for row in rows) == pytest.approx(2)

    brief, whole = render_report(report), render_report(report, whole=True)
    assert "smaller rows" in brief and brief.count("\n") <= SCREEN_LINES
    assert whole.count("allreduce by NCCL") == len(rows) and "32-480" in whole


def test_hidden_kernels_are_not_an_empty_list():
    hidden, plain = Timeline(), Timeline()
    for start in (0, 100, 200):
        hidden.label(start).call(start + 1, kind=CallKind.GRAPH)
        hidden.ran(start + 2, start + 50, kind=OperationKind.OPAQUE_GRAPH)
        plain.label(start).graph(start + 1, 3)
    assert rows_of(hidden) is None
    assert rows_of(plain) == []


def test_a_size_that_is_known_only_as_a_sum_is_called_an_average():
    line = exchanging([[(ALLREDUCE, -1, 10)] * 2] * 3)
    for call in line.calls:
        call["allreduce_bytes"] = 160
    report = build_report(analysis_of(line))
    assert [row.bytes for row in report.kinds["decode"].communication] == [None]
    assert "2 per decode step, 80 bytes on average" in render_report(report)


def test_a_hostile_group_name_stays_text_within_the_width():
    line = exchanging([[(ALLREDUCE, 2**40, 10**8)]] * 3, group_name="\x1b[2J" + "x" * 300)
    text = render_report(build_report(analysis_of(line)), whole=True)
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 100


def test_the_rows_sum_to_the_collectives_time_on_every_real_trace():
    with_rows = set()
    for name in json.loads(real_trace("expected.json").read_text()):
        case = Case(analysed(real_trace(name)))
        for label, kind in case.kinds.items():
            if kind.communication is None:
                continue
            steps = ns = 0
            for rank, mask in case.steps_by_kind[label].basis.parts:
                work, places = rank.work, set(rank.places[mask].tolist())
                steps += len(places)
                for row in (work.collective > 0).nonzero()[0]:
                    if work.step_of_operation[row] in places:
                        ns += work.operations.end[row] - work.operations.start[row]
            assert sum(r.ns_per_step for r in kind.communication) == pytest.approx(ns / steps), name
            with_rows |= {name} if kind.communication else set()
    assert with_rows >= {TWO_GPUS, B200, "kineto/torch-partial-nccl-v100.json.gz"}


@pytest.mark.parametrize("name", [TWO_GPUS, B200])
def test_the_rows_sum_to_the_time_that_was_worked_out_separately(name):
    known = json.loads(real_trace("expected.json").read_text())[name]["steps"]
    timed = [step for step in known if step["wall_ns"]]
    ns = sum(time for step in timed for key, time in step.items() if key.startswith("comm_"))
    rows = as_json("report", real_trace(name))["kinds"]["prefill"]["communication"]
    assert sum(row["ns_per_step"] for row in rows) == pytest.approx(ns / len(timed), rel=1e-3)


def test_six_allgathers_are_most_of_the_communication_of_two_gpus():
    assert "88% in 6 allgathers" in unwrapped(run("report", real_trace(TWO_GPUS)).stdout)


def test_the_b200_shows_only_sizes_that_calls_had():
    report = build_report(analysed(real_trace(B200)))
    rows = [row for row in report.kinds["prefill"].communication if row.kind == "allreduce"]
    assert {row.bytes: row.count_per_step for row in rows} == {5_114_880: 37, 5_455_872: 36}
    text = render_report(report)
    assert re.search(r"5,114,880 +37 ", text) and re.search(r"5,455,872 +36 ", text)
    assert "5,283,040" not in render_report(report, whole=True)
    assert [row.follows for row in rows] == [{"attention": 36, "embedding": 1}, {"mlp": 36}]


def test_a_collective_of_two_kernels_counts_once_with_the_time_of_both():
    line = Timeline()
    for start in (0, 100, 200):
        line.label(start).call(start + 1, kind=CallKind.GRAPH).ran(start + 2, start + 10)
        line.ran(start + 10, start + 40, "twoshotAllreduceKernel")
        line.ran(start + 40, start + 50, "rmsNormLamport")
    analysis = analysis_of(line)
    (row,) = build_report(analysis).kinds["decode"].communication
    assert (row.kind, row.count_per_step, row.ns_each, row.fused) == ("allreduce", 1, 40, True)
    assert [kernel.ns_per_step for kernel in row.kernels] == [30, 10]
    frame = collectives_frame(analysis)
    assert (set(frame["kind"]), frame["begins"].sum(), frame["fused"].sum()) == (
        {"allreduce"},
        3,
        3,
    )


def test_an_unread_block_does_not_make_its_allreduce_follow_attention():
    step = [ALLREDUCE, "o_proj", ALLREDUCE, "norm", "unassigned", ALLREDUCE, "experts", ALLREDUCE]
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH)
    for time, name in enumerate(step, 2):
        line.ran(time, time + 1, name)
    (rank,) = analysis_of(line).ranks
    operators = [0 if name == ALLREDUCE else Operator[name.upper()] for name in step]
    labels = SimpleNamespace(operator=np.array(operators))
    parts = parts_before(rank.work, labels, rank.work.members.rows).tolist()
    assert parts == [-1, PARTS.index("attention"), -1, PARTS.index("mlp")]


def test_each_group_of_a_mixture_of_experts_is_split_as_it_was_made(tmp_path):
    moe = build_moe_run(MoeScenario(layers=3, steps=6))
    write_torch_traces(moe, tmp_path)
    report = as_json("report", tmp_path, "--target", "9000")
    rows = report["kinds"]["decode"]["communication"]
    assert [(r["kind"], r["group"], r["count_per_step"]) for r in rows] == [
        ("all_to_all", "ep", 6),
        ("allreduce", "tp", 3),
    ]
    steps = [step for own in moe.steps.values() for step in own[1:]]
    for row, part in product(rows, ("transfer_ns", "wait_ns")):
        made = sum(step.answers[row["group"]][part] for step in steps) / len(steps)
        assert row[f"{part}_per_step"] == pytest.approx(made)
    assert "gpuprobe allreduce" not in json.dumps([report["findings"], report["plan"]])
    assert "all_to_all (ep)" in run("steps", tmp_path, "--index", "2").stdout
    profile = gpuprobe.load(tmp_path)
    assert "all-to-all ep not known 6 " in Sections(profile.report_html()).text["waiting"]
    slices = parse(profile.report_perfetto()).of("collective")
    drawn = {(one.name.split()[0], one.arguments["group"]) for one in slices}
    assert drawn == {("all_to_all", "ep"), ("allreduce", "tp")}
    frame = profile.collectives
    assert set(zip(frame["kind"], frame["group"], strict=True)) == drawn
