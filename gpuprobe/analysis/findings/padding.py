"""Replayed batches that are padded far up to the next captured size."""

from collections.abc import Iterator

import numpy as np

from gpuprobe.analysis.findings.case import Case
from gpuprobe.analysis.findings.costs import cost_per_step, unknown_cost
from gpuprobe.analysis.findings.evidence import Affected, replayed
from gpuprobe.analysis.findings.finding import Cost, Finding
from gpuprobe.analysis.steps import Rank
from gpuprobe.analysis.summary.selection import Selection, tally
from gpuprobe.util.columns import UNKNOWN, Bools, Ints
from gpuprobe.util.words import percent, some_of

FEWEST_STEPS = 20
# The share of replayed tokens, and the tokens a step. A few more rows cost a GPU next to nothing.
_NOTABLE, _LARGE = (0.10, 2), (0.25, 16)
_MOST_NEW_SIZES = 4
_WORTH_A_GRAPH = 0.05  # of the padding
_MOST_CANDIDATES = 512


def _sizes(case: Case) -> Ints:
    return np.unique(np.array(case.engine.advice.decode_sizes, np.int64))


def steps_with_known_padding(case: Case) -> Selection | None:
    if not len(sizes := _sizes(case)):
        return None

    def padded_by_size(rank: Rank) -> Bools:
        # More than that is padding to another rank's batch, which other sizes would not mend.
        tokens, padded = rank.steps["tokens"], rank.steps["padded_tokens"]
        return replayed(rank) & (tokens > 0) & (tokens <= padded) & (padded == _fit(sizes, tokens))

    return case.decode.where(padded_by_size)


def padding_waste(case: Case) -> Iterator[Finding]:
    sizes, steps = _sizes(case), steps_with_known_padding(case)
    if steps is None or steps.size < FEWEST_STEPS:
        return
    batches, counts = tally(*(np.concatenate(steps.column(name)) for name in ("tokens", "count")))
    share, per_step = _padding(sizes, batches, counts)
    if share < _NOTABLE[0] or per_step < _NOTABLE[1]:
        return
    added = _better_sizes(sizes, batches, counts, case.engine.tokens_per_request or 1)
    if not added:
        return
    better = np.union1d(sizes, added)
    share_after, _ = _padding(better, batches, counts)
    worst = int(batches[(counts * (_fit(sizes, batches) - batches)).argmax()])
    padded = steps.where(lambda rank: rank.steps["padded_tokens"] > rank.steps["tokens"])
    affected, flag = Affected(case, padded), case.engine.advice.capture_also(added)
    yield Finding(
        id="padding-waste",
        severity="warning" if share >= _LARGE[0] and per_step >= _LARGE[1] else "info",
        rank=affected.rank,
        message=(
            f"{percent(share)} of the tokens that {case.noun}s replay are padding, mostly where "
            f"{worst:,} tokens are padded to {int(_fit(sizes, np.array(worst))):,}."
        ),
        evidence=affected.evidence(
            padding_share=share,
            padding_tokens_per_step=per_step,
            added_sizes=added,
            better_sizes=better.tolist(),
            padding_share_after=share_after,
        ),
        advice=(
            f"Also capture {some_of([f'{size:,}' for size in added])}, which cuts padding to "
            f"{percent(share_after)} and takes some memory from the KV "
            f"cache{f': {flag}' if flag else ''}."
        ),
        cost=_cost(case, padded),
    )


def _fit(sizes: Ints, tokens: Ints) -> Ints:
    return sizes[np.searchsorted(sizes, tokens).clip(max=len(sizes) - 1)]


def _padding(sizes: Ints, batches: Ints, counts: Ints) -> tuple[float, float]:
    """As a share of the padded tokens, and in tokens a step."""
    padded = _fit(sizes, batches)
    waste = counts @ (padded - batches)
    return float(waste / (counts @ padded)), float(waste / counts.sum())


def _better_sizes(sizes: Ints, batches: Ints, counts: Ints, width: int) -> list[int]:
    """Sizes to add, the most useful each time. None is dropped: other batches may come later."""
    padded = _fit(sizes, batches)
    waste = counts * (padded - batches)
    candidates = (-(-batches[np.argsort(-waste)[:_MOST_CANDIDATES]] // width) * width)[:, None]
    added: list[int] = []
    while len(added) < _MOST_NEW_SIZES:
        padded_with = np.where(batches <= candidates, np.minimum(padded, candidates), padded)
        saved = (padded - padded_with) @ counts
        if saved.max() < _WORTH_A_GRAPH * waste.sum():
            break
        added.append(int(candidates[saved.argmax(), 0]))
        padded = padded_with[saved.argmax()]
    return sorted(added)


def _cost(case: Case, steps: Selection) -> Cost:
    means = []
    for rank, mask in steps.parts:
        times = rank.steps["step_ns"]
        if (known := mask & (times != UNKNOWN)).any():
            real = rank.steps["tokens"][known] / rank.steps["padded_tokens"][known]
            means.append(np.average(times[known] * (1 - real), weights=rank.steps["count"][known]))
    if not means:
        return unknown_cost("none of those steps was timed")
    how = "if step time is proportional to tokens"
    return cost_per_step(case, float(np.median(means)), steps.size, how, is_bound=True)
