"""HTML reports of a model and a plan whose figures are made up."""

from gpuprobe.analysis.charts import build_charts
from gpuprobe.analysis.plan.result import LeftOut, Plan, PlannedChange
from gpuprobe.analysis.report import build_report
from gpuprobe.analysis.roofline.result import Model, OperatorCost, OperatorKernel
from gpuprobe.analysis.steps import analyse
from gpuprobe.render.html import render_html
from tests.support.long_runs import LongRun, trace_of

PEAK = 1e12


def operator(name, ns_by_layer, least=None, most=None, kernels=("kernel",), **more):
    """`least` and `most` are its shares of PEAK."""
    ns = sum(ns_by_layer) or 1e6
    most = most or least
    rates = {"bytes_per_s": least * PEAK, "most_bytes_per_s": most * PEAK} if least else {}
    return OperatorCost(
        name=name,
        ns_per_step=ns,
        count_per_step=len(ns_by_layer),
        share_of_peak=least,
        most_share_of_peak=most,
        ns_by_layer=list(ns_by_layer),
        kernels=[OperatorKernel(f"void {one}", one, ns / len(kernels), 1) for one in kernels],
        **{"inferred": True} | rates | more,
    )


def model_of(layers=24, **changes):
    """Its first layer is dense, its attention alternates, and `rope` is slow in its last layer."""
    others = layers - 1
    attention = [(20e3, 60e3)[layer % 2] for layer in range(layers)]
    operators = [
        operator("experts", [0] + [200e3] * others, 0.3, 0.85, ("gather", "grouped_gemm")),
        operator("lm_head", [0] * layers, 0.93),
        operator("attention", attention),
        operator("qkv_proj", [40e3] * layers, 0.2, caveat="arithmetic", note="bound by arithmetic"),
        operator("gate_up_proj", [300e3] + [0] * others, 4.2, caveat="above_peak", note="a cache"),
        operator("rope", [2e3] * others + [4e3]),
    ]
    facts = {
        **{"source": "inferred", "weights_source": "config", "peak_bytes_per_s": PEAK},
        "peak_source": "given",
        **{"bytes_per_step": 3e9, "most_bytes_per_step": 5e9, "floor_ns": 3e6},
        **{"bytes_per_s": 3e11, "most_bytes_per_s": 5e11},
        **{"share_of_peak": 0.3, "most_share_of_peak": 0.5, "operators": operators},
    }
    return Model(layers=layers, **facts | changes)


def plan_of(text="Pass `--fast`."):
    changes = [
        PlannedChange("first", text, 7.5e6, 12.5e6, 80, "It assumes the first thing."),
        PlannedChange("second", "Use TP=4.", 4.5e6, 8e6, 125, text, "Add GPUs."),
    ]
    message, left_out = f"Two changes reach it. {text}", [LeftOut("third", text)]
    return Plan(100, 20e6, 50, changes, 125, True, message, text, [text], left_out)


def page_with(model, plan=None):
    trace = trace_of([LongRun.steady(20, timed_share=1).process(0)])
    trace.synthetic = True
    analysis = analyse(trace)
    report = build_report(analysis)
    report.kinds[report.main_kind].model, report.plan = model, plan
    return render_html(report, build_charts(analysis, report))
