"""Where compute goes: the time of each category of kernel."""

from dataclasses import replace

import numpy as np
import pytest

from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.summary.kinds import summarise_kinds
from gpuprobe.analysis.summary.selection import kind_steps
from gpuprobe.model.engine import Engine
from gpuprobe.model.trace import CallKind, OperationKind
from gpuprobe.render.text.report import SCREEN_LINES, render_report
from tests.support.common import analysed, real_trace, unwrapped
from tests.support.timelines import ALLREDUCE, PREFILL, Timeline, analysis_of


def compute_of(*timelines, kind="decode"):
    return build_report(analysis_of(*timelines)).kinds[kind].compute


def model(slowdown=0, **process):
    line = Timeline(**process).label(0, name=PREFILL).call(1).ran(2, 900, "fused_moe_kernel")
    for start, gemm in ((1000, 100), (2000, 200)):
        line.label(start).call(start + 1, kind=CallKind.GRAPH)
        line.ran(start + 10, start + 10 + gemm + slowdown)
        # Launched early, it waits until 300 for its predecessor.
        line.ran(start + 290, start + 300, "rms_norm").ran(start + 295, start + 310, "rms_norm")
        line.ran(start + 10, start + 40, "paged_attention", stream=8)
        line.ran(start + 400, start + 500, ALLREDUCE)
        line.ran(start + 500, start + 600, "gemm", kind=OperationKind.MEMORY)
    return line


def test_times_and_counts_per_step_for_each_kind():
    compute = compute_of(model())
    assert (compute.steps, compute.kernel_ns_per_step, compute.complete) == (2, 200, True)
    assert [(k.name, k.ns_per_step, k.count_per_step, k.share) for k in compute.top_kernels] == [
        ("gemm", 150, 1, 0.75),
        ("paged_attention", 30, 1, 0.15),
        ("rms_norm", 20, 2, 0.1),
    ]
    times = {name: found.ns_per_step for name, found in compute.categories.items()}
    absent = dict.fromkeys(("moe", "quantisation", "sampling", "other"), 0)
    assert times == {"gemm": 150, "attention": 30, "norm": 20} | absent
    assert compute_of(model(), kind="prefill").categories["moe"].ns_per_step == 898


def test_it_is_the_median_ranks_and_ranks_are_not_added():
    compute = compute_of(model(60, pid=1), model(0, pid=2), model(20, pid=3))
    assert (compute.rank, compute.categories["gemm"].ns_per_step) == (2, 170)


def test_narrow_columns_do_not_overflow():
    line = model()
    line.names += [""] * 100
    (rank,) = analysis_of(line).ranks
    operations = rank.work.operations
    narrow = {name: getattr(operations, name).astype(np.int8) for name in ("name", "kind")}
    steps = rank.work.step_of_operation.astype(np.int8)
    work = replace(rank.work, operations=replace(operations, **narrow), step_of_operation=steps)
    narrowed, wide = (kind_steps([one]) for one in (replace(rank, work=work), rank))
    assert summarise_kinds(narrowed, Engine()) == summarise_kinds(wide, Engine())


@pytest.mark.parametrize("kind", [OperationKind.OPAQUE_GRAPH, OperationKind.KERNEL])
def test_what_hidden_or_nameless_kernels_may_hold_is_not_zero(kind):
    line = Timeline().label(0).call(1, kind=CallKind.GRAPH).ran(10, 2_000_010, "", kind=kind)
    assert compute_of(line).kernel_ns_per_step is None
    assert "Kernel time by category: not known" in render_report(build_report(analysis_of(line)))
    compute = compute_of(line.call(2).ran(3_000_000, 3_500_000))
    assert (compute.complete, compute.hidden_ns_per_step) == (False, 2_000_000)
    known = {name: c.ns_per_step for name, c in compute.categories.items() if c.share is not None}
    assert known == {"gemm": 500_000}
    assert compute.categories["attention"].ns_per_step is None
    text = unwrapped(render_report(build_report(analysis_of(line))))
    assert (
        "2.00 ms of hidden kernels cannot be broken down. Of the other 0.50 ms a step: GEMM 100%"
    ) in text


def test_a_name_stays_text_and_is_whole_in_json():
    name = "\x1b[2Jgemm" + "x" * 300
    report = build_report(analysis_of(Timeline().label(0).call(1).ran(2, 9, name)))
    assert report.kinds["decode"].compute.top_kernels[0].name == name
    text = render_report(report)
    assert "\x1b" not in text and r"\x1b[2Jgemmxxx" in text
    assert max(map(len, text.splitlines())) == 100


def test_caveats_outrank_kernels_on_a_full_screen():
    def text_with(caveats):
        report = build_report(analysis_of(model()))
        report.caveats = [f"Caveat {number}." for number in range(caveats)]
        text = render_report(report)
        assert len(text.splitlines()) <= SCREEN_LINES
        return text

    assert "paged_attention" in text_with(1)
    for count in range(1, SCREEN_LINES):
        text = text_with(count)
        assert "Kernel time" in text and "Caveat 0." in text
        assert not ("1x  GEMM" in text and "more, listed by" in text)
    assert "more, listed by" in text


def test_the_rtx_3090s_categories_sum_to_its_compute_time():
    analysis = analysed(real_trace("kineto/vllm-full-decode-rtx3090.json.gz"))
    compute = build_report(analysis).kinds["decode"].compute
    rows = [row for row in analysis.ranks[0].rows() if row["kind"] == "decode"]
    mean = np.mean([row["compute_ns"] for row in rows])
    assert compute.kernel_ns_per_step == pytest.approx(mean, rel=1e-3)
    assert list(compute.categories)[:3] == ["moe", "gemm", "sampling"]
    top = compute.top_kernels[0]
    # Two for each of the model's 24 layers.
    assert (top.short_name, top.count_per_step) == ("marlin_moe_wna16::Marlin", 48)
