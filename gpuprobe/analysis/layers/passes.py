"""Finds the forward passes among a step's kernels, and numbers the layers of each."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels
from gpuprobe.analysis.layers.gaps import read_gap
from gpuprobe.analysis.layers.mixers import Core, find_cores, read_core
from gpuprobe.model.operators import Operator
from gpuprobe.util.columns import UNKNOWN, Bools, Ints

# A form that so small a share of like blocks have is taken for damage.
_RARE = 0.2
_EMBEDDING = re.compile(r"[eg](?=[.fc]{0,4}[nN]?[q.]{0,2}$)")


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
    passes = [one for one in _passes(_blocks(kernels)) if _is_transformer(one)]
    if any(core.writes_cache for one in passes for core in one.cores):
        # An encoder of images or sound keeps no cache.
        passes = [one for one in passes if any(core.writes_cache for core in one.cores)]
    layers = [_layers(one) for one in passes]
    reading.layers = max(map(len, layers), default=0)
    for one, own in zip(passes, layers, strict=True):
        is_draft = len(own) < reading.layers
        if is_draft and 2 * len(own) > reading.layers:
            continue
        span = _label_pass(kernels, durations, one, own, reading)
        reading.is_draft[span] = is_draft
        reading.has_head |= not is_draft and Operator.LM_HEAD in reading.operator[span]
    return reading


def _blocks(kernels: Kernels) -> list[Placed]:
    cores = find_cores(kernels)
    # Caches are also moved and filled before and after the model.
    first, last = kernels.roles.find(r.PRODUCT), kernels.roles.rfind(r.PRODUCT)
    cores = [core for core in cores if core.attends or first < core.span.start < last]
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


def _passes(blocks: list[Placed]) -> list[_Pass]:
    passes = [_Pass(0)]
    for placed in blocks:
        if placed.block.job == Job.HEAD:
            passes[-1].head = placed
            passes.append(_Pass(placed.stop))
        else:
            passes[-1].blocks.append(placed)
    return [part for one in passes for part in _without_encoder(one)]


def _without_encoder(one: _Pass) -> list[_Pass]:
    """An encoder's layers write no cache, and more products than a layer has lead on from them."""
    cores = [index for index, placed in enumerate(one.blocks) if placed.core]
    for before, after in pairwise(cores):
        last, first = one.blocks[before].core, one.blocks[after].core
        if not last or not first or last.writes_cache or last.mixer == "linear":
            break
        jobs = [placed.block.job for placed in one.blocks[before + 1 : after]]
        if (first.writes_cache or first.mixer == "linear") and len(jobs) > 3:
            cut = after - (jobs[-1] == Job.INPUT)
            decoder = _Pass(one.blocks[cut - 1].stop, one.blocks[cut:], one.head)
            return [decoder]
    return [one]


def _is_transformer(one: _Pass) -> bool:
    cores = one.cores
    if all(core.mixer == "linear" for core in cores):
        return False
    named = Counter(placed.block.job for placed in one.blocks if placed.block.names)
    feed_forwards = named[Job.DENSE] + named[Job.EXPERTS]
    if len(cores) == 1:
        return bool(cores[0].attends and named[Job.OUTPUT] and feed_forwards)
    return 2 * sorted((named[Job.INPUT], named[Job.OUTPUT], feed_forwards))[1] >= len(cores)


def _layers(one: _Pass) -> list[list[Placed]]:
    jobs = [placed.block.job for placed in one.blocks]
    # In Nemotron-H a layer is a mixer or an MLP, not both.
    bare = sum(pair == (Job.OUTPUT, Job.INPUT) for pair in pairwise(jobs))
    stand_alone = bare > 1 and any(core.mixer == "linear" for core in one.cores)
    layers: list[list[Placed]] = []
    others: list[Placed] = []
    previous = None
    for placed in one.blocks:
        block = placed.block
        if block.job == Job.OTHER:
            others.append(placed)
            continue
        begins = block.job == Job.INPUT or (block.job == Job.MIXER and previous != Job.INPUT)
        if block.is_feed_forward:
            # Products between two MLPs are those of a mixer whose kernels are not known.
            is_hidden = sum(other.block.products for other in others) > 1
            if is_hidden and previous in (None, Job.DENSE, Job.EXPERTS):
                layers.append([])
            elif previous is None:
                others = []
                continue
            elif previous in (Job.DENSE, Job.EXPERTS) and not stand_alone:
                placed = placed._replace(block=Block(Job.OTHER, block.span, block.products))
            begins = stand_alone
        if layers:
            layers[-1] += others
        if begins:
            layers.append([])
        layers[-1].append(placed)
        previous, others = block.job, []
    if layers:
        layers[-1] += others
    return layers


def _label_pass(
    kernels: Kernels, durations: Ints, one: _Pass, layers: list[list[Placed]], reading: Reading
) -> slice:
    roles = kernels.roles
    starts = [_start_of_layer(roles, layers[0][0].start, one.begins)]
    starts += [
        _start_of_layer(roles, own[0].start, last[-1].start) for last, own in pairwise(layers)
    ]
    end = layers[-1][-1].stop
    reading.layer[starts[0] : end] = np.repeat(np.arange(len(layers)), np.diff([*starts, end]))
    reading.operator[starts[0] : end] = r.evident_operators(roles[starts[0] : end])
    for placed in _undamaged([placed for layer in layers for placed in layer]):
        for place, operator in placed.block.names.items():
            reading.operator[placed.offset + place] = operator

    first = starts[0]
    if found := _EMBEDDING.search(roles, max(one.begins, first - 8), layers[0][0].start):
        first = min(first, found.start())
        reading.operator[found.start()] = Operator.EMBEDDING
    if one.head:
        for place in kernels.places(r.NORM, range(end, one.head.start)):
            reading.operator[place] = Operator.NORM
        if _is_lm_head(kernels, durations, one.head, layers[-1]):
            _label_head(kernels, range(one.head.start, one.head.stop), reading.operator)
        end = one.head.stop
    return slice(one.begins or first, end)


def _start_of_layer(roles: str, first_block: int, earliest: int) -> int:
    """At the norm before its first block."""
    has_norm = first_block > earliest and roles[first_block - 1] in r.NORMS
    return first_block - has_norm


def _undamaged(blocks: list[Placed]) -> list[Placed]:
    """A block that has lost or gained a product may still fit a form, with its names shifted."""
    counts: dict[tuple[Job, str], Counter[int]] = defaultdict(Counter)
    for placed in blocks:
        counts[placed.block.job, placed.block.variant][placed.block.products] += 1

    def is_usual(block: Block) -> bool:
        like = counts[block.job, block.variant]
        count = like[block.products]
        return count == like.total() or (count > 1 and count >= _RARE * like.total())

    return [placed for placed in blocks if is_usual(placed.block)]


def _is_lm_head(kernels: Kernels, durations: Ints, head: Placed, last_layer: list[Placed]) -> bool:
    """As against the first product of a layer in which the trace ends."""
    roles = kernels.roles
    product = roles.find(r.PRODUCT, head.start)
    if r.SAMPLING in roles[product : head.stop]:
        return True
    if r.PRODUCT in roles[product + 1 :] or r.ROPE in roles[product:]:
        return False
    if r.LOOKUP in roles[head.start : product]:
        return True
    first = kernels.places(r.PRODUCT, range(last_layer[0].start, last_layer[0].stop))
    return bool(first) and bool(durations[product] > 2 * durations[first].max())


def _label_head(kernels: Kernels, span: range, operators: Ints) -> None:
    found = re.compile("q*G,*").search(kernels.roles, span.start)
    if found:
        operators[found.start() : found.end()] = Operator.LM_HEAD
        sampling = kernels.places(r.SMALL + r.SAMPLING, range(found.end(), span.stop))
        operators[sampling] = Operator.SAMPLER
