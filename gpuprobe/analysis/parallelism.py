"""Among how many ranks a run divided its model, where its engine may not have said."""

from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.steps import Analysis
from gpuprobe.model.kernels.collectives import Collective
from gpuprobe.util.errors import GpuprobeError
from gpuprobe.util.words import counted


class Parallelism(NamedTuple):
    tensor: int
    pipeline: int
    note: str | None = None  # what was assumed


def parallelism_of(analysis: Analysis, tp: int | None, pp: int | None) -> Parallelism:
    """`tp` and `pp` are the user's word."""
    engine, world = analysis.trace.engine, analysis.trace.world_size
    stated = ("--tp", tp, engine.tensor_parallel), ("--pp", pp, engine.pipeline_parallel)
    for flag, given, said in stated:
        if given and said and given != said:
            raise GpuprobeError(f"{flag} {given}: the engine says that it was {said}; leave it out")
    tensor, pipeline = tp or engine.tensor_parallel, pp or engine.pipeline_parallel
    if tensor:
        if tp and world and world % (tensor * (pipeline or 1)):
            flags = f"--tp {tp}" + (f" --pp {pp}" if pp else "")
            raise GpuprobeError(
                f"{flags}: the trace's world size is {world}; give sizes whose product divides it"
            )
        copies = (world or 0) // (tensor * (pipeline or 1))
        note = f"The run is taken to hold {copies} replicas; give `--pp` if they are stages."
        return Parallelism(tensor, pipeline or 1, note if copies > 1 and not pipeline else None)
    ranks, kinds = world or len(analysis.all_ranks), _collectives(analysis)
    if pipeline and ranks % pipeline:
        raise GpuprobeError(
            f"--pp {pipeline}: the trace has {counted(ranks, 'rank')}; "
            + ("give a number that divides that" if world else "give --tp N as well")
        )
    if not world and ranks == 1 and kinds:
        raise GpuprobeError(
            "--model: the trace has collectives and only one rank, so the rank's share of the "
            "model is not known; give the tensor-parallel size with --tp N"
        )
    if pipeline or ranks == 1:
        return Parallelism(ranks // (pipeline or 1), pipeline or 1)
    source = f"From the trace's {f'world size of {world}' if world else f'{ranks} ranks'}"
    remedy = "give `--tp` or `--pp` if that is wrong."
    if not (world or kinds):
        note = f"{source} and no collective, each is taken to hold the whole model; {remedy}"
        return Parallelism(1, 1, note)
    if kinds == {Collective.SENDRECV}:
        note = f"{source} and only sends and receives, the run is taken to be PP={ranks}; {remedy}"
        return Parallelism(1, ranks, note)
    return Parallelism(ranks, 1, f"{source}, the run is taken to be TP={ranks}; {remedy}")


def _collectives(analysis: Analysis) -> set[int]:
    kinds: set[int] = set()
    for rank in analysis.all_ranks:
        own = rank.work.collective
        kinds.update(np.unique(own[own > 0]).tolist())
    return kinds
