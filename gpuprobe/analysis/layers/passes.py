"""Finds the forward passes among a step's kernels, and numbers the layers of each."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from gpuprobe.analysis.layers import roles as r
from gpuprobe.analysis.layers.blocks import Block, Job, Kernels
from gpuprobe.analysis.layers.feed_forward import looks_like_feed_forward
from gpuprobe.analysis.layers.gaps import read_gap
from gpuprobe.analysis.layers.mixers import Core, find_cores, read_core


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
class Pass:
    begins: int  # where the one before it ended
    blocks: list[Placed] = field(default_factory=list)
    head: Placed | None = None

    @property
    def cores(self) -> list[Core]:
        return [placed.core for placed in self.blocks if placed.core]


def find_passes(kernels: Kernels) -> tuple[Kernels, list[Pass]]:
    """Those of a language model, and the kernels with the roles that their places add."""
    if r.BACKWARD in kernels.roles:
        return kernels, []
    kernels = Kernels(r.with_lone_ropes(kernels.roles), kernels.streams)
    cores = _cores(kernels)
    kernels = Kernels(r.with_boundaries(kernels.roles, len(cores)), kernels.streams)
    passes = [one for one in _passes(kernels, _blocks(kernels, cores)) if _is_transformer(one)]
    # An encoder of images or sound keeps no cache.
    passes = [one for one in passes if any(core.writes_cache for core in one.cores)] or passes
    # A few kernels of another program may fall into a layer's form by chance.
    explained = sum(core.writes_cache for one in passes for core in one.cores)
    return kernels, passes if 2 * explained >= sum(core.writes_cache for core in cores) else []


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


def _passes(kernels: Kernels, blocks: list[Placed]) -> list[Pass]:
    passes = [Pass(0)]
    for placed in blocks:
        if placed.block.job == Job.HEAD:
            passes[-1].head = placed
            passes.append(Pass(placed.stop))
        else:
            passes[-1].blocks.append(placed)
    return [_without_encoder(kernels, one) for one in passes]


def _without_encoder(kernels: Kernels, one: Pass) -> Pass:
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
                return Pass(lead.start, one.blocks[after - 1 :], one.head)
    return one


def _is_transformer(one: Pass) -> bool:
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


def _bare_mixers(one: Pass) -> int:
    """Those that no MLP follows."""
    jobs = (placed.block.job for placed in one.blocks)
    return sum(pair == (Job.OUTPUT, Job.INPUT) for pair in pairwise(jobs))


def layers_of(one: Pass) -> list[list[Placed]]:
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
