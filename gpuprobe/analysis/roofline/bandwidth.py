"""Bytes over time, for each operator and for the step, and what such a figure may not show."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gpuprobe.analysis.layers import roles
from gpuprobe.analysis.roofline.precision import other_width
from gpuprobe.analysis.roofline.result import Model, OperatorCost
from gpuprobe.analysis.roofline.times import ROWS, Times
from gpuprobe.analysis.roofline.traffic import MOST_DECODE_TOKENS, Batches, Read, reads_of
from gpuprobe.model.weights import Weights
from gpuprobe.util.words import byte_size, duration, percent, some_of

# FLOPs for each byte. An RTX 3090's tensor cores are the limit from 76, and an H100's from 295.
_ARITHMETIC_FROM = 64
# A projection that reaches this shows that the batch is small enough to be bound by memory.
_BOUND_BY_MEMORY = 0.5
# Below this share of peak, an operator's time is not spent reading its bytes.
BOUND_BY_LATENCY = 0.1
# lm_head is one large read, which kernels do at well over this share of peak.
_IMPLAUSIBLE_BELOW, _PLAUSIBLY_SLOW_NS = 0.2, 100_000
_NO_PRODUCTS = ("norm", "linear_conv", "unassigned")
CACHES = {"attention": "the KV cache", "linear_attention": "the states of linear attention"}


def add_bandwidth(
    model: Model, times: Times, weights: Weights, batches: Batches, step_ns: float | None
) -> None:
    reads = list(reads_of(weights, batches))
    by_operator = defaultdict(list)
    for read in reads:
        by_operator[read.operator].append(read)
    for cost in model.operators:
        if times.passes <= 1 and _is_whole(cost) and (own := by_operator.get(cost.name)):
            _of_operator(cost, own, times, model.peak_bytes_per_s)
    _explain(model, by_operator, weights, batches)
    if times.passes > 1:
        model.notes.append(
            f"A step holds {times.passes} passes through the layers, which may be of different "
            "models. So no operator has bytes, and the step's are those of one pass."
        )

    model.bytes_per_step = sum(float(np.mean(r.least)) for r in reads if r.least is not None)
    model.most_bytes_per_step = sum(float(np.mean(r.most)) for r in reads if r.most is not None)
    if unknown := [text for name, text in CACHES.items() if _is_unknown(by_operator[name])]:
        model.notes.append(
            f"The bytes leave out {' and '.join(unknown)}, whose size the input does not show."
        )
    if batches.tokens_are_assumed and by_operator["experts"]:
        model.notes.append("The range of experts assumes one token for each request.")
    if not weights.layers and any(cost.name == "experts" for cost in model.operators):
        model.bytes_per_step = model.most_bytes_per_step = None
        model.notes.append("The step's bytes are not known, since it reads only some experts.")
    _of_step(model, step_ns)
    _doubt(model)


def _is_whole(cost: OperatorCost) -> bool:
    """The experts' routing may be named where their products are not."""
    if cost.name == "experts" and cost.inferred:
        products = roles.PRODUCT + roles.EXPERT_PRODUCT
        return any(roles.role_of(kernel.name) in products for kernel in cost.kernels)
    return cost.name != "unassigned"


def _is_unknown(reads: Sequence[Read]) -> bool:
    return any(read.least is None for read in reads)


def _of_operator(
    cost: OperatorCost, reads: Sequence[Read], times: Times, peak: float | None
) -> None:
    """Bytes count only where its kernels were named, or the time would lack what they hold."""
    if _is_unknown(reads):
        return
    seen = times.seen[..., ROWS.index(cost.name)]
    ran_in = set(np.flatnonzero(seen.any(axis=0)).tolist())
    if not ran_in <= {read.layer % (times.layers + 1) for read in reads} and cost.name != "norm":
        return
    least, most = np.sum(
        [[np.mean(seen[:, r.layer] * np.asarray(end)) for end in (r.least, r.most)] for r in reads],
        axis=0,
    ).tolist()
    cost.bytes_per_step, cost.most_bytes_per_step = least, most
    stored = [read.weight for read in reads if read.weight]
    if stored and all(weight.parameters for weight in stored):
        cost.weight_bits = 8 * sum(w.bytes for w in stored) / sum(w.parameters or 0 for w in stored)
    _set_rates(cost, cost.ns_per_step, peak)


def _set_rates(of: OperatorCost | Model, ns: float | None, peak: float | None) -> None:
    if not ns or of.bytes_per_step is None or of.most_bytes_per_step is None:
        return
    of.bytes_per_s = 1e9 * of.bytes_per_step / ns
    of.most_bytes_per_s = 1e9 * of.most_bytes_per_step / ns
    if peak:
        if of.bytes_per_s <= peak:  # The time itself rules out the rest of a range.
            of.most_bytes_per_s = min(of.most_bytes_per_s, peak)
        of.share_of_peak, of.most_share_of_peak = of.bytes_per_s / peak, of.most_bytes_per_s / peak


def _explain(
    model: Model, reads: dict[str, list[Read]], weights: Weights, batches: Batches
) -> None:
    measured = [cost for cost in model.operators if cost.bytes_per_step]
    shows_small_batch = any(
        _BOUND_BY_MEMORY <= (cost.share_of_peak or 0) <= 1
        for cost in measured
        if cost.name.endswith("_proj")
    )
    for cost in measured:
        own, share = reads[cost.name], cost.share_of_peak
        width = weights.source != "recorded" and other_width(cost)
        if share is not None and share > 1:
            cost.caveat, cost.note = "above_peak", "above peak"
        elif width:
            cost.caveat, cost.note = "other_width", f"its kernel is for {width} weights"
        elif cost.name in _NO_PRODUCTS:
            continue
        elif _may_be_arithmetic(cost, own, weights, batches, shows_small_batch):
            cost.caveat, cost.note = "arithmetic", "may be bound by arithmetic"
        elif cost.name == "experts" and cost.bytes_per_step != cost.most_bytes_per_step:
            cost.note = "depends on how many experts the batch picks"
        elif (cost.most_share_of_peak or 1) < BOUND_BY_LATENCY and any(cost.ns_by_layer):
            layers = np.count_nonzero(cost.ns_by_layer)
            cost.note = (
                f"{duration(cost.ns_per_step / layers)} a layer to read "
                f"{byte_size((cost.most_bytes_per_step or 0) / layers)}"
            )
    if above := [cost.name for cost in measured if cost.caveat == "above_peak"]:
        model.notes.append(
            f"Over 100% of peak ({some_of(above)}) means that the model, its split over ranks or "
            "the peak is not the one that ran, or that a cache served those bytes."
        )
    if any(cost.caveat == "arithmetic" for cost in measured):
        why = "The batch size is not known. " if batches.tokens is None else ""
        model.notes.append(f"{why}Where arithmetic is the limit, low bandwidth is no fault.")


def _doubt(model: Model) -> None:
    """Signs that the bytes are not those that were read."""
    costs = model.operators if model.weights_source != "recorded" else []
    if narrower := [cost.name for cost in costs if other_width(cost) == "quantised"]:
        model.notes.append(
            f"Kernels for quantised weights ran ({some_of(narrower)}), and the model's are not "
            "quantised, so there is no floor. Give the checkpoint that was served, or add the "
            "server's log if the engine quantised it."
        )
        model.floor_ns = None
    if wider := [cost.name for cost in costs if other_width(cost) == "unquantised"]:
        model.notes.append(
            f"Kernels for unquantised weights ran ({some_of(wider)}), and the model's are "
            "quantised. Unless the engine unpacks them first, it is not the one that was served."
        )
    head = next((cost for cost in costs if cost.name == "lm_head" and not cost.caveat), None)
    share = head and head.ns_per_step > _PLAUSIBLY_SLOW_NS and head.share_of_peak
    if share and share < _IMPLAUSIBLE_BELOW:
        model.notes.append(
            f"Even lm_head, one large read, is at {percent(share)} of peak. Check that `--model`, "
            "its split over ranks and the peak are those that ran."
        )
    if model.floor_ns and any(cost.caveat == "above_peak" for cost in model.operators):
        model.notes.append("The floor counts the bytes that are above peak, so it may be too high.")


def _may_be_arithmetic(
    cost: OperatorCost,
    reads: Sequence[Read],
    weights: Weights,
    batches: Batches,
    shows_small_batch: bool,
) -> bool:
    # All of MLA's heads share one latent, so each byte of it feeds hundreds of FLOPs.
    if cost.name == "attention" and any(layer.mixer == "mla" for layer in weights.layers):
        return True
    if batches.tokens is None:
        return not shows_small_batch
    if cost.name in CACHES:
        requests = 1 if batches.requests is None else batches.requests
        return bool((batches.tokens / requests).mean() > MOST_DECODE_TOKENS)
    tokens = max(read.tokens or 0 for read in reads)
    return is_bound_by_arithmetic(tokens, cost.weight_bits or 16)


def is_bound_by_arithmetic(tokens: float, weight_bits: float) -> bool:
    """Whether a matrix product may be, on some GPU."""
    return 2 * tokens * 8 / weight_bits >= _ARITHMETIC_FROM


def _of_step(model: Model, step_ns: float | None) -> None:
    _set_rates(model, step_ns, model.peak_bytes_per_s)
    if not (model.peak_bytes_per_s and model.bytes_per_step):
        return
    floor = 1e9 * model.bytes_per_step / model.peak_bytes_per_s
    kernel_ns = sum(cost.ns_per_step for cost in model.operators)
    if floor <= (step_ns or kernel_ns):
        model.floor_ns = floor
    else:
        model.notes.append(
            f"There is no floor: the step would run at {percent(floor / (step_ns or kernel_ns))} "
            "of peak, so the model or the peak is wrong."
        )
