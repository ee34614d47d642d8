"""How far each operator is from the memory roofline."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuprobe.analysis.layers import Labels, label_kernels
from gpuprobe.analysis.roofline.bandwidth import add_bandwidth
from gpuprobe.analysis.roofline.fit import mismatch, refuse_unless_one_fits
from gpuprobe.analysis.roofline.result import Model
from gpuprobe.analysis.roofline.times import Times, layers_of, time_operators
from gpuprobe.analysis.roofline.traffic import Batches, known_mean
from gpuprobe.analysis.steps import Rank
from gpuprobe.model.engine import Engine
from gpuprobe.util.columns import Bools


class Basis(NamedTuple):
    """The timed steps of one kind on one rank."""

    rank: Rank
    rows: Bools
    step_ns: float | None  # None if they may hold a wait for other work


def label_bases(bases: Mapping[str, Basis]) -> dict[int, Labels]:
    """By rank, for those on which layers are found."""
    found = {}
    for rank in {basis.rank.number: basis.rank for basis in bases.values()}.values():
        rows = np.any([basis.rows for basis in bases.values() if basis.rank is rank], axis=0)
        if labels := label_kernels(rank, rows):
            found[rank.number] = labels
    return found


def summarise_models(
    bases: Mapping[str, Basis], labels_by_rank: Mapping[int, Labels], engine: Engine
) -> dict[str, Model]:
    """For each kind in which layers are found."""
    models: dict[str, Model] = {}
    for number, labels in labels_by_rank.items():
        own = {kind: basis for kind, basis in bases.items() if basis.rank.number == number}
        rank = next(iter(own.values())).rank
        times = {
            kind: time_operators(rank, basis.rows, labels, layers)
            for kind, basis in own.items()
            if (layers := layers_of(rank, basis.rows, labels))
        }
        refuse_unless_one_fits(rank.process.weights, list(times.values()))
        models |= {kind: _model(own[kind], labels, times[kind], engine) for kind in times}
    return models


def _model(basis: Basis, labels: Labels, times: Times, engine: Engine) -> Model:
    peak, weights = basis.rank.process.peak, basis.rank.process.weights
    batches = Batches.of(basis.rank, basis.rows, engine)
    model = Model(
        layers=times.layers,
        source=labels.source,
        first_layer=labels.first_layer,
        peak_bytes_per_s=peak.bytes_per_s if peak else None,
        peak_source=peak.source if peak else None,
        tokens_per_step=known_mean(batches.tokens),
        context_tokens=known_mean(batches.context),
        operators=times.operators,
        notes=[],
    )
    if weights is None:
        return model
    model.architecture, model.weights_source = weights.architecture, weights.source
    if differs := mismatch(weights, times):
        model.notes.append(f"No bytes are given, since the model does not fit: {differs}.")
        return model
    add_bandwidth(model, times, weights, batches, basis.step_ns)
    model.notes += weights.notes + (weights.kv_notes if model.context_tokens else [])
    return model
