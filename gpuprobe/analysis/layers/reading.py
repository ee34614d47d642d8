"""Labels one step: tells its target model from a draft, and trusts only undamaged blocks."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels
from gpuprobe.analysis.layers.passes import Pass, Placed, find_passes, layers_of
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

# A form that so small a share of like blocks have is taken for damage.
_RARE = 0.2
_NEAR_EMBEDDING = 8  # kernels before the first layer
_PRODUCT = re.compile("q?G,*")
_EMBEDDING = re.compile(r"e|g(?=[.fc]{0,4}[nNB]?[q.]{0,2}$)")


@dataclass
class Reading:
    """A column for each kernel of one step."""

    layer: Ints
    operator: Ints
    is_draft: Bools
    layers: int = 0
    has_head: bool = False
    passes: int = 0  # through those layers

    @classmethod
    def blank(cls, length: int) -> "Reading":
        layer = np.full(length, UNKNOWN, np.int32)
        return cls(layer, np.zeros(length, np.int8), np.zeros(length, bool))


def read_step(kernels: Kernels, durations: Ints) -> Reading:
    reading = Reading.blank(len(kernels.roles))
    kernels, passes = find_passes(kernels)
    if not passes:
        return reading
    layers = [layers_of(one) for one in passes]
    times = [int(durations[own[0][0].start : own[-1][-1].stop].sum()) for own in layers]
    longest, reading.layers = max(zip(times, map(len, layers), strict=True))
    for one, own, time in zip(passes, layers, times, strict=True):
        is_draft = 2 * time <= longest
        if is_draft or len(own) == reading.layers:
            span = _label_pass(kernels, durations, one, own, reading)
            reading.is_draft[span] = is_draft
            reading.passes += not is_draft
            reading.has_head |= not is_draft and Operator.LM_HEAD in reading.operator[span]
    return reading


def _label_pass(
    kernels: Kernels, durations: Ints, one: Pass, layers: list[list[Placed]], reading: Reading
) -> slice:
    roles, end = kernels.roles, layers[-1][-1].stop
    lasts = [None, *(layer[-1] for layer in layers)]
    starts = [
        _start_of_layer(roles, own[0], last) for own, last in zip(layers, lasts, strict=False)
    ]
    starts = list(accumulate(starts, max))
    reading.layer[starts[0] : end] = np.repeat(np.arange(len(layers)), np.diff([*starts, end]))
    reading.operator[starts[0] : end] = r.evident_operators(roles[starts[0] : end])
    blocks = [placed for layer in layers for placed in layer]
    if end == len(roles) and _may_be_cut_off(roles, blocks):
        blocks.pop()
    for placed in _not_shared_experts(kernels, durations, _undamaged(blocks)):
        for place, operator in placed.block.names.items():
            reading.operator[placed.offset + place] = operator

    first = starts[0]
    lead = max(one.begins, first - _NEAR_EMBEDDING), first + (roles[first] in r.NORMS)
    for found in _EMBEDDING.finditer(roles, *lead):
        first = min(first, found.start())
        reading.operator[found.start()] = Operator.EMBEDDING
    if one.head:
        reading.operator[kernels.places(r.NORM, range(end, one.head.start))] = Operator.NORM
        if _is_lm_head(kernels, durations, one.head, layers[-1]):
            _label_head(kernels, range(one.head.start, one.head.stop), reading.operator)
        end = one.head.stop
    return slice(one.begins or first, end)


def _start_of_layer(roles: str, first: Placed, last: Placed | None) -> int:
    """At the norm before its first block. `last` is the previous layer's last block."""
    if first.core and last:
        rope = roles.find(r.ROPE, last.stop if last.core else last.start, first.start)
        begins = first.start if rope < 0 else rope
        return begins if last.core else min(last.stop, begins)
    if first.start and roles[first.start - 1] in r.NORMS:
        return first.start - 1
    product = None if last else _PRODUCT.search(roles, first.start, first.stop)
    return product.start() if product else first.start


def _may_be_cut_off(roles: str, blocks: list[Placed]) -> bool:
    """A pipeline stage also ends with no norm. The first part of one MLP may look like another."""
    *earlier, last = (placed.block for placed in blocks)
    like = [block for block in earlier if block.is_feed_forward][-2:]
    forms = [(block.job, list(block.names.values())) for block in like]
    return roles[-1] not in r.EXCHANGES and (last.job, list(last.names.values())) not in forms


def _undamaged(blocks: list[Placed]) -> list[Placed]:
    """A block that has lost or gained a product may still fit a form, with its names shifted."""
    counts: dict[tuple[Job, str], Counter[int]] = defaultdict(Counter)
    for placed in blocks:
        counts[placed.block.job, placed.block.variant][placed.block.products] += 1

    def is_usual(block: Block) -> bool:
        like = counts[block.job, block.variant]
        count = like[block.products]
        return count == like.total() or (count > 1 and count >= _RARE * like.total())

    damaged = {index for index, placed in enumerate(blocks) if not is_usual(placed.block)}
    # What a mixer has lost may be found in the blocks on either side.
    beside = {index + side for index in damaged if blocks[index].core for side in (-1, 1, 2)}
    damaged |= beside
    return [placed for index, placed in enumerate(blocks) if index not in damaged]


def _not_shared_experts(kernels: Kernels, durations: Ints, blocks: list[Placed]) -> list[Placed]:
    """These pass for a dense MLP if the router and the routed experts have no known names.

    Routed experts take about as long as shared ones, or longer. Blocks of one form go together.
    """
    forms: dict[int, str] = {}
    excess: Counter[str] = Counter()
    for index, placed in enumerate(blocks):
        span = range(placed.start, placed.stop)
        if (
            placed.block.job == Job.DENSE
            and len(unknown := kernels.places(r.UNKNOWN_ROLE, span)) > 1
        ):
            forms[index] = form = "".join(sorted(kernels.roles[span.start : span.stop]))
            products = kernels.places(r.PRODUCT, span)
            excess[form] += int(2 * durations[unknown].sum() - durations[products].sum())
    return [one for i, one in enumerate(blocks) if i not in forms or excess[forms[i]] < 0]


def _is_lm_head(kernels: Kernels, durations: Ints, head: Placed, last_layer: list[Placed]) -> bool:
    """As against a pooling model's head, or the first product of a layer that is cut off."""
    roles = kernels.roles
    product = roles.find(r.PRODUCT, head.start)
    if r.PICKING in roles[product : head.stop]:
        return True
    if kernels.has(r.PRODUCT + r.ROPE, range(product + 1, len(roles))):
        return False
    first = kernels.places(r.PRODUCT, range(last_layer[0].start, last_layer[0].stop))
    return bool(first) and bool(durations[product] > 2 * durations[first].max())


def _label_head(kernels: Kernels, span: range, operators: Ints) -> None:
    found = _PRODUCT.search(kernels.roles, span.start)
    if found:
        operators[found.start() : found.end()] = Operator.LM_HEAD
        sampling = kernels.places(r.SMALL + r.SAMPLING, range(found.end(), span.stop))
        operators[sampling] = Operator.SAMPLER
