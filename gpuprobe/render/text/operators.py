"""A step by operator, against the memory roofline."""

from collections.abc import Callable, Sequence

from gpuprobe.analysis.roofline.result import Model, OperatorCost
from gpuprobe.analysis.summary.compute import Compute
from gpuprobe.render.blocks import Block, Grid, Prose, Title
from gpuprobe.render.text.compute import kernel_grid
from gpuprobe.render.text.terminal import (
    NOT_KNOWN,
    milliseconds,
)
from gpuprobe.util.words import byte_size, counted, percent

FEWEST_OPERATORS_SHOWN = 6
# These read next to nothing but activations, so their cells are blank and not unknown.
_WITHOUT_BYTES = (
    *("embedding", "norm", "rope", "kv_write", "activation", "sampler"),
    *("unassigned", "draft"),
)
_PEAK_SOURCES = {"given": "as given", "nvml": "NVML", "nsys": "nsys", "table": "by GPU name"}
_WEIGHT_SOURCES = {
    "recorded": "the loaded weights",
    "headers": "the model's files",
    "config": "the model's config",
}


def range_text(least: float | None, most: float | None, show: Callable[[float], str]) -> str:
    if least is None or most is None:
        return NOT_KNOWN
    low, high = show(least), show(most)
    return low if low == high else f"{low.removesuffix('%')}-{high}"


def gigabytes(bytes_per_s: float) -> str:
    return "<1" if 0 < bytes_per_s < 5e8 else f"{bytes_per_s / 1e9:,.0f}"


def bandwidth_cells(of: OperatorCost | Model) -> list[str]:
    """GB/s, and the share of peak."""
    if isinstance(of, OperatorCost) and of.name in _WITHOUT_BYTES:
        return ["", ""]
    return [
        range_text(of.bytes_per_s, of.most_bytes_per_s, gigabytes),
        range_text(of.share_of_peak, of.most_share_of_peak, percent),
    ]


def names_text(model: Model) -> str:
    """Where the layers and operators come from."""
    if model.source == "inferred":
        return "Layers and operators are inferred from the order of the kernels."
    if any(cost.inferred for cost in model.operators):
        return "Layers are recorded. Operators with * are inferred from the order of the kernels."
    return "The layers and the named operators are recorded."


def step_text(model: Model) -> str:
    """The whole step against the roofline, or what to give for that."""
    if model.weights_source is None:
        return "Add `--model PATH` for each operator's memory bandwidth and the step's floor."
    if model.bytes_per_step is None or model.most_bytes_per_step is None:
        return ""
    sizes = dict.fromkeys(map(byte_size, (model.bytes_per_step, model.most_bytes_per_step)))
    text = (
        f"Estimated from {_WEIGHT_SOURCES[model.weights_source]}, a step reads {' to '.join(sizes)}"
    )
    if not (model.peak_bytes_per_s and model.peak_source):
        return f"{text}. This GPU's peak is not known: give it as in `--bandwidth 1792GB/s`."
    peak = f"{gigabytes(model.peak_bytes_per_s)} GB/s ({_PEAK_SOURCES[model.peak_source]})"
    if model.share_of_peak is None:
        text += f". The peak is {peak}."
    else:
        text += f", which is {bandwidth_cells(model)[1]} of the peak of {peak}."
    if model.floor_ns:
        text += f" The floor, at peak bandwidth, is {milliseconds(model.floor_ns)} ms."
    return text


def operator_blocks(model: Model, compute: Compute, several_ranks: bool, shown: int) -> list[Block]:
    """The `shown` slowest operators have a row each."""
    listed = [cost for cost in model.operators if cost.count_per_step]
    listed, rest = (listed, []) if len(listed) <= shown + 1 else (listed[:shown], listed[shown:])
    has_bytes = any(cost.bytes_per_s for cost in model.operators)
    wanted = 2 + has_bytes + (has_bytes and model.peak_bytes_per_s is not None)
    head = [f"  {counted(model.layers, 'layer')}", "ms a step", "GB/s", "of peak"]
    rows = [[*head[:wanted], ""]]
    for cost in listed:
        star = "*" * (cost.inferred and model.source == "recorded")
        cells = [f"  {cost.name}{star}", milliseconds(cost.ns_per_step), *bandwidth_cells(cost)]
        rows.append([*cells[:wanted], cost.note or ""])
    if rest:
        cells = [f"  {len(rest)} others", milliseconds(sum(c.ns_per_step for c in rest)), "", ""]
        rows.append([*cells[:wanted], _unassigned_among(rest)])
    where = f" on rank {compute.rank}" if several_ranks else ""
    hidden = (
        ""
        if compute.complete
        else f" Hidden kernels take another {milliseconds(compute.hidden_ns_per_step)} ms (mean)."
    )
    title = (
        f"Kernel time, {milliseconds(compute.kernel_ns_per_step)} ms a step{where} "
        f"(mean, summed over streams).{hidden}"
    )
    notes = " ".join([names_text(model), *model.notes])
    return [
        Prose(title),
        Grid(rows, left=(0, wanted)),
        Prose(step_text(model), "  "),
        Prose(notes, "  "),
    ]


def _unassigned_among(costs: Sequence[OperatorCost]) -> str:
    ns = sum(cost.ns_per_step for cost in costs if cost.name == "unassigned")
    return f"{milliseconds(ns)} ms of it unassigned" if ns else ""


def every_kernel_blocks(model: Model) -> list[Block]:
    named = [(kernel, cost.name) for cost in model.operators for kernel in cost.kernels]
    return [Title("Every kernel, by operator (means)"), kernel_grid(named, "operator")]
