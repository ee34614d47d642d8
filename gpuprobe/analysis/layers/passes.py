"""Finds the forward passes among a step's kernels, and numbers the layers of each."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels
from gpuprobe.analysis.layers.feed_forward import looks_like_feed_forward
from gpuprobe.analysis.layers.gaps import read_gap
from gpuprobe.analysis.layers.mixers import Core, find_cores, read_core
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

# A form that so small a share of like blocks have is taken for damage.
_RARE = 0.2
_NEAR_EMBEDDING = 8  # kernels before the first layer
_PRODUCT = re.compile("q?G,*")
_EMBEDDING = re.compile(r"e|g(?=[.fc]{0,4}[nNB]?[q.]{0,2}$)")


class Placed(NamedTuple):
    block: Block
    offset: int  # of the kernels that the block counts from
    core: Core | None = None

    @property
    def start(self) -> int:
        return self.offset + self.block.span.start

    @property
    def stop(self) -> int:
        return self.offset + self.block.span.stop


@dataclass
class Reading:
    """A column for each kernel of one step."""

    layer: Ints
    operator: Ints
    is_draft: Bools
    layers: int = 0
    has_head: bool = False

    @classmethod
    def blank(cls, length: int) -> "Reading":
        layer = np.full(length, UNKNOWN, np.int32)
        return cls(layer, np.zeros(length, np.int8), np.zeros(length, bool))


@dataclass
class _Pass:
    begins: int  # where the one before it ended
    blocks: list[Placed] = field(default_factory=list)
    head: Placed | None = None

    @property
    def cores(self) -> list[Core]:
        return [placed.core for placed in self.blocks if placed.core]


def read_step(kernels: Kernels, durations: Ints) -> Reading:
    reading = Reading.blank(len(kernels.roles))
    if r.BACKWARD in kernels.roles:
        return reading
    kernels = Kernels(r.with_lone_ropes(kernels.roles), kernels.streams)
    cores = _cores(kernels)
    kernels = Kernels(r.with_boundaries(kernels.roles, len(cores)), kernels.streams)
    passes = [one for one in _passes(kernels, _blocks(kernels, cores)) if _is_transformer(one)]
    # An encoder of images or sound keeps no cache.
    passes = [one for one in passes if any(core.writes_cache for core in one.cores)] or passes
    # A few kernels of another program may fall into a layer's form by chance.
    explained = sum(core.writes_cache for one in passes for core in one.cores)
    if not passes or 2 * explained < sum(core.writes_cache for core in cores):
        return reading
    layers = [_layers(one) for one in passes]
    times = [int(durations[own[0][0].start : own[-1][-1].stop].sum()) for own in layers]
    longest, reading.layers = max(zip(times, map(len, layers), strict=True))
    for one, own, time in zip(passes, layers, times, strict=True):
        is_draft = 2 * time <= longest
        if is_draft or len(own) == reading.layers:
            span = _label_pass(kernels, durations, one, own, reading)
            reading.is_draft[span] = is_draft
            reading.has_head |= not is_draft and Operator.LM_HEAD in reading.operator[span]
    return reading


def _cores(kernels: Kernels) -> list[Core]:
    """Caches and states are also prepared and moved before the model's first product, and after."""
    first, last = kernels.roles.find(r.PRODUCT), kernels.roles.rfind(r.PRODUCT)
    cores = find_cores(kernels)
    ends = [*(core.span.start for core in cores[1:]), len(kernels.roles)]

    def is_of_a_layer(core: Core, end: int) -> bool:
        if first < core.span.start < last:
            return True
        is_whole = core.writes_cache or kernels.has(r.CONVOLUTION, core.span)
        has_mlp = looks_like_feed_forward(kernels, range(core.span.stop, end))
        return core.mixes and (is_whole or has_mlp)

    return [core for core, end in zip(cores, ends, strict=False) if is_of_a_layer(core, end)]


def _blocks(kernels: Kernels, cores: list[Core]) -> list[Placed]:
    placed: list[Placed] = []
    for before, after in pairwise([None, *cores, None]):
        start = before.span.stop if before else 0
        gap = kernels[start : after.span.start if after else None]
        anywhere = after._replace(span=range(0)) if after else None
        blocks = read_gap(gap, before.mixer if before else None, anywhere)
        placed += [Placed(block, start) for block in blocks]
        if after:
            own = kernels[after.span.start : after.span.stop]
            placed.append(Placed(read_core(own, after.mixer), after.span.start, after))
    return placed


def _passes(kernels: Kernels, blocks: list[Placed]) -> list[_Pass]:
    passes = [_Pass(0)]
    for placed in blocks:
        if placed.block.job == Job.HEAD:
            passes[-1].head = placed
            passes.append(_Pass(placed.stop))
        else:
            passes[-1].blocks.append(placed)
    return [_without_encoder(kernels, one) for one in passes]


def _without_encoder(kernels: Kernels, one: _Pass) -> _Pass:
    """An encoder's layers write no cache, and more blocks than a layer has lead on from them."""
    cores = [(index, placed.core) for index, placed in enumerate(one.blocks) if placed.core]
    for (before, last), (after, first) in pairwise(cores):
        if last.writes_cache or last.mixer != "attention":
            break
        between = one.blocks[before + 1 : after]
        if len(between) > 3 and between[-1].block.job == Job.INPUT:
            lead = range(between[1].stop, between[-1].start)
            embeds = kernels.has(r.LOOKUP + r.EMBEDDING, lead)
            if embeds or first.writes_cache or first.mixer == "linear":
                return _Pass(lead.start, one.blocks[after - 1 :], one.head)
    return one


def _is_transformer(one: _Pass) -> bool:
    cores = one.cores
    mixers = {core.mixer for core in cores}
    if mixers <= {"linear"}:
        return False
    # A layer that attends twice is a diffusion model's or a translator's, and would count as two.
    if "linear" not in mixers and 3 * _bare_mixers(one) >= len(cores):
        return False
    named = Counter(placed.block.job for placed in one.blocks if placed.block.names)
    feed_forwards = named[Job.DENSE] + named[Job.EXPERTS]
    if len(cores) == 1:
        is_whole = one.head is not None or cores[0].writes_cache
        return bool(is_whole and cores[0].mixes and named[Job.OUTPUT] and feed_forwards)
    return 2 * sorted((named[Job.INPUT], named[Job.OUTPUT], feed_forwards))[1] >= len(cores)


def _bare_mixers(one: _Pass) -> int:
    """Those that no MLP follows."""
    jobs = (placed.block.job for placed in one.blocks)
    return sum(pair == (Job.OUTPUT, Job.INPUT) for pair in pairwise(jobs))


def _layers(one: _Pass) -> list[list[Placed]]:
    # In Nemotron-H a layer is a mixer or an MLP, not both.
    stand_alone = _bare_mixers(one) > 1 and any(core.mixer == "linear" for core in one.cores)
    layers: list[list[Placed]] = []
    others: list[Placed] = []
    last: Block | None = None
    for placed in one.blocks:
        block = placed.block
        if block.job == Job.OTHER and not (stand_alone and last):
            others.append(placed)
            continue
        if block.job == Job.MIXER:
            # Falcon-H1 runs attention and a state-space model side by side.
            is_beside = last and last.job == Job.MIXER and block.variant == "linear" != last.variant
            begins = not (last and last.job == Job.INPUT) and not is_beside
        elif stand_alone:
            begins = block.job != Job.OUTPUT
        elif block.is_feed_forward and (not last or last.is_feed_forward):
            begins = False
            # Products between two MLPs are those of a mixer whose kernels are not known.
            if sum(other.block.products for other in others) > 1:
                layers.append(others)
                others = []
            elif not last:
                others = []
                continue
            else:
                placed = placed._replace(block=Block(Job.OTHER, block.span, block.products))
        else:
            begins = block.job == Job.INPUT
        if layers:
            layers[-1] += others
        if begins:
            layers.append([])
        layers[-1].append(placed)
        last, others = block, []
    layers[-1] += others
    return layers


def _label_pass(
    kernels: Kernels, durations: Ints, one: _Pass, layers: list[list[Placed]], reading: Reading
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
    for placed in _undamaged(blocks):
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


def _is_lm_head(kernels: Kernels, durations: Ints, head: Placed, last_layer: list[Placed]) -> bool:
    """As against the first product of a layer in which the trace ends."""
    roles = kernels.roles
    product = roles.find(r.PRODUCT, head.start)
    if r.SAMPLING in roles[product : head.stop]:
        return True
    if kernels.has(r.PRODUCT + r.ROPE, range(product + 1, len(roles))):
        return False
    if kernels.has(r.LOOKUP + r.INDEXING, range(head.start, product)):
        return True
    first = kernels.places(r.PRODUCT, range(last_layer[0].start, last_layer[0].stop))
    return bool(first) and bool(durations[product] > 2 * durations[first].max())


def _label_head(kernels: Kernels, span: range, operators: Ints) -> None:
    found = _PRODUCT.search(kernels.roles, span.start)
    if found:
        operators[found.start() : found.end()] = Operator.LM_HEAD
        sampling = kernels.places(r.SMALL + r.SAMPLING, range(found.end(), span.stop))
        operators[sampling] = Operator.SAMPLER
