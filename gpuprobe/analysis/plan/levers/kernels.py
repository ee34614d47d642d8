"""Operators that read their bytes faster, or read fewer."""

from dataclasses import replace

from gpuprobe.analysis.plan.levers.lever import Offers, Option, sentences
from gpuprobe.analysis.plan.result import LeftOut
from gpuprobe.analysis.plan.run import Run
from gpuprobe.analysis.plan.step import Kernels, Step
from gpuprobe.analysis.roofline.bandwidth import BOUND_BY_LATENCY, CACHES, is_bound_by_arithmetic
from gpuprobe.analysis.roofline.result import OperatorCost
from gpuprobe.util.words import duration, percent, some_of

BANDWIDTH, FEWER_BYTES = "operator-bandwidth", "fewer-weight-bytes"
# Engines and checkpoints leave the router and lm_head as they are.
_QUANTISED = ("_proj", "experts")
_PRODUCTS = (*_QUANTISED, "router", "lm_head")
# A width, what it stores with its scales, and the widths from which it is the next one down.
_WIDTHS = ((8, 8.0, 12), (4, 4.25, 6))
_MUCH_LARGER = 4
_NOTABLE, _WORTH_NAMING = 0.1, 0.02  # of the step


def why_no_bandwidth(run: Run) -> str | None:
    """What a sentence's subject needs."""
    if not run.model:
        if run.compute.complete:
            return "layers, and none were found in this input"
        return "the kernels that this input hides"
    if run.model.weights_source is None:
        return "the model's sizes: add `--model PATH`"
    if not run.model.peak_bytes_per_s:
        return "the GPU's peak: add it as in `--bandwidth 1792GB/s`"
    if not run.model.floor_ns:
        return "a model and a peak that fit this run: check `--model` and `--bandwidth`"
    return None


def best_operator(step: Step) -> OperatorCost | None:
    """By the least that it must have read, and in the run as it was measured."""
    sound = [k.measured for k in step.operators.values() if _is_judged(k.measured)]
    return max(sound, key=lambda cost: cost.share_of_peak or 0, default=None)


def _is_judged(cost: OperatorCost) -> bool:
    if cost.caveat or not cost.most_share_of_peak:
        return False
    # Over a short context attention does little but start up, which no faster read would change.
    reads_a_cache = cost.name in CACHES and cost.most_share_of_peak >= BOUND_BY_LATENCY
    return reads_a_cache or cost.name.endswith(_PRODUCTS)


def operator_bandwidth(run: Run, step: Step) -> Offers:
    if why := why_no_bandwidth(run):
        yield LeftOut(BANDWIDTH, f"Faster operators, fewer bytes and another TP size need {why}.")
        return
    yield from _not_judged(run)
    if (best := best_operator(step)) is None:
        return
    assert best.bytes_per_s and best.share_of_peak and best.bytes_per_step
    judged = [k for k in step.operators.values() if _is_judged(k.measured)]
    others = [k for k in judged if k.measured is not best]
    is_larger = any(_bytes_each(best) > _MUCH_LARGER * _bytes_each(k.measured) for k in others)
    assumes = sentences(
        f"A kernel exists that reads at {best.name}'s {percent(best.share_of_peak)} of peak, the "
        "best in this run.",
        f"That is optimistic for kernels that read much less than {best.name}'s." * is_larger,
    )
    for kernels in others:
        cost, after = kernels.measured, kernels.reading_at(best.bytes_per_s)
        is_range = cost.bytes_per_step != cost.most_bytes_per_step
        now = f"{'at most ' * is_range}{percent(cost.most_share_of_peak or 0)}"
        change = f"Bring {cost.name} from {now} to {percent(best.share_of_peak)} of peak."
        if cost.name == "attention":
            change = f"Have attention read its cache at {percent(best.share_of_peak)} of peak."
        elif after.ns == after.shortest_ns:
            each = duration(after.ns / cost.count_per_step)
            change = f"Bring {cost.name} down to {each} a kernel, like the run's short ones."
        advice = "Use another kernel or backend, or tune it for this shape. `--all` names them."
        yield Option(BANDWIDTH, change, step.with_kernels([after]), assumes, advice, (cost.name,))


def _bytes_each(cost: OperatorCost) -> float:
    return (cost.most_bytes_per_step or 0) / cost.count_per_step


def _not_judged(run: Run) -> Offers:
    """The large operators, so that their silence is not taken for health."""
    reasons: dict[str, list[OperatorCost]] = {}
    for cost in (k.measured for k in run.step.operators.values()):
        if cost.caveat == "arithmetic":
            why = "arithmetic may be the limit at this batch"
        elif cost.caveat == "other_width":
            why = "the kernels are for weights of another width than the model's"
        elif cost.caveat:
            why = "the bandwidth is above peak, so the bytes may be wrong"
        elif cost.name in CACHES and cost.bytes_per_step is None:
            why = "the input has no context lengths, which `gpuprobe record` gives"
        elif cost.name == "experts" and cost.bytes_per_step != cost.most_bytes_per_step:
            why = "only one token a step shows how many are read, so record a single request"
        elif cost.name == "unassigned":
            why = "their operators are not known"
        elif cost.name.endswith(_PRODUCTS) and cost.bytes_per_step is None:
            why = "their bytes are not known"
        else:
            continue
        reasons.setdefault(why, []).append(cost)
    for why, costs in reasons.items():
        if (ns := sum(cost.ns_per_step for cost in costs)) > _NOTABLE * run.step.ns:
            names = some_of(
                [cost.name.replace("unassigned", "unassigned kernels") for cost in costs]
            )
            yield LeftOut(BANDWIDTH, f"More may be gained in {names} ({duration(ns)}): {why}.")


def fewer_weight_bytes(run: Run, step: Step) -> Offers:
    if why_no_bandwidth(run):
        return
    assert run.model and step.peak
    held = [k for k in step.operators.values() if k.name.endswith(_QUANTISED) and k.bits]
    for bits, stored, wider_from in _WIDTHS:
        wide = [k for k in held if (k.bits or 0) >= wider_from and not k.measured.caveat]
        if not wide:
            continue
        # Below 8 bits only the weights are narrow, and the arithmetic is no faster.
        if bits < 8 and is_bound_by_arithmetic(run.model.tokens_per_step or 1, stored):
            return
        narrow = [replace(k.resized(stored / (k.bits or 1), step.peak), bits=stored) for k in wide]
        names, after = tuple(k.name for k in wide), step.with_kernels(narrow)
        what = (
            "the layers' weights"
            if len(wide) == len(held)
            else " and ".join(names)
            if len(names) == 2
            else some_of(names, 2)
        )
        if all(k.bits == k.measured.weight_bits for k in held):
            yield Option(
                FEWER_BYTES,
                f"Store {what} in {bits} bits.",
                after,
                "Their kernels keep their share of peak, which smaller reads often do not, and "
                "the answers stay good enough.",
                _how_to_quantise(run, bits, wide, held),
                names,
                weight_bits=bits,
            )
        elif step.ns - after.ns > _WORTH_NAMING * step.ns:
            yield LeftOut(
                FEWER_BYTES,
                f"Going on to {bits} bits might save {duration(step.ns - after.ns)} more, but a "
                "plan halves the weights only once.",
            )
        return


def _how_to_quantise(run: Run, bits: int, wide: list[Kernels], held: list[Kernels]) -> str:
    is_unquantised = bits == 8 and all((k.bits or 0) >= 16 for k in held)
    if is_unquantised and (flag := run.case.engine.advice.eight_bit_weights()):
        return f"Serve with {flag}, or serve an 8-bit checkpoint."
    if len(wide) < len(held):
        return "Serve a checkpoint that quantises these too."
    return "Serve a checkpoint quantised to that width."
