"""Finds the symbols that recur with the same calls in between: once a layer, step or request."""

from dataclasses import dataclass

import numpy as np

from gpuprobe.analysis.steps.inference.sequence import SYMBOLS, CallSequence, Symbols
from gpuprobe.util.columns import Bools, Ints

FEWEST_OCCURRENCES = 3
# Steps of several shapes may take turns, so a cycle is compared with this many before it.
_LAGS = (1, 2, 3)
# Shorter cycles are of about the same length by chance, and must hold the same symbols.
_SHORTEST_COMPARED_BY_LENGTH = 12
_LENGTH_TOLERANCE = 0.15
_LEAST_AGREEMENT = 0.35
_LONGEST_SHIFT = 8
_PAIRS_COMPARED = 9
_BLOCKS, _CYCLES_PER_BLOCK = 16, 256
_LEAST_REACH, _LEAST_REACH_IF_WIDE = 0.2, 0.05
_WIDE = 0.4


@dataclass(frozen=True)
class Rhythm:
    """A cycle runs from one occurrence of the symbol to the next."""

    symbol: int
    at: Ints
    repeats: Ints  # a sample of the cycles that are like an earlier one
    models: Ints  # those earlier ones
    reach: float  # the share of calls in such cycles, plus the share of graph launches


def find_rhythms(calls: CallSequence) -> list[Rhythm]:
    """Those that explain most of the sequence, the slowest first."""
    positions = np.flatnonzero(calls.opens_run)
    symbols = calls.symbol[positions]
    counts = np.bincount(symbols, minlength=SYMBOLS)
    positions, stops = positions[np.argsort(symbols, kind="stable")], np.cumsum(counts)
    found = (
        rhythm_of(calls, symbol, positions[stops[symbol] - counts[symbol] : stops[symbol]])
        for symbol in np.flatnonzero(counts >= FEWEST_OCCURRENCES).tolist()
    )
    rhythms: list[Rhythm] = []
    for rhythm in sorted(filter(None, found), key=lambda rhythm: -rhythm.reach):
        if rhythm.reach < (_LEAST_REACH_IF_WIDE if rhythms else _LEAST_REACH):
            break
        # A few short steps between long prefills hold few of the calls, but run all through them.
        is_wide = rhythm.at[-1] - rhythm.at[0] >= _WIDE * len(calls)
        matters = not rhythms or is_wide or rhythm.reach >= max(_LEAST_REACH, rhythms[0].reach / 4)
        if matters and _contents_agree(calls, rhythm):
            rhythms.append(rhythm)
    return sorted(rhythms, key=lambda rhythm: len(rhythm.at))


def rhythm_of(calls: CallSequence, symbol: int, at: Ints) -> Rhythm | None:
    if len(at) < FEWEST_OCCURRENCES:
        return None
    cycles = _sample_in_blocks(len(at) - 1)
    models = np.full(len(cycles), -1)
    for lag in reversed(_LAGS):
        earlier = (cycles - lag).clip(min=0)
        like = (cycles >= lag) & are_alike(calls, at, cycles, earlier)
        models[like] = earlier[like]
    repeats = cycles[models >= 0]
    if 2 * len(repeats) < len(cycles) - 1 or not len(repeats):
        return None
    models = models[models >= 0]
    both = cycles[np.isin(cycles, np.append(repeats, models), kind="table")]
    first, stop = at[both], at[both + 1]
    reach = (stop - first).sum() / len(calls)
    reach += calls.graphs_in(first, stop).sum() / max(len(calls.graphs), 1)
    return Rhythm(symbol, at, repeats, models, reach * (len(at) - 1) / len(cycles))


def are_alike(calls: CallSequence, at: Ints, these: Ints, those: Ints) -> Bools:
    one, other = (at[these], at[these + 1]), (at[those], at[those + 1])
    length, other_length = one[1] - one[0], other[1] - other[0]
    close = abs(length - other_length) <= _LENGTH_TOLERANCE * length
    same = calls.fingerprint(*one) == calls.fingerprint(*other)
    return same | (close & (length >= _SHORTEST_COMPARED_BY_LENGTH))


def spread_out(values: Ints, most: int) -> Ints:
    """At most so many, from all over, and at no fixed stride that a rhythm could fall in with."""
    if len(values) <= most:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), most, replace=False))]


def _sample_in_blocks(cycles: int) -> Ints:
    if cycles <= _BLOCKS * _CYCLES_PER_BLOCK:
        return np.arange(cycles)
    firsts = np.linspace(0, cycles - _CYCLES_PER_BLOCK, _BLOCKS).astype(np.int64)
    return (firsts[:, None] + np.arange(_CYCLES_PER_BLOCK)).ravel()


def _contents_agree(calls: CallSequence, rhythm: Rhythm) -> bool:
    pairs = spread_out(np.arange(len(rhythm.repeats)), _PAIRS_COMPARED)

    def cycle(index: int) -> Symbols:
        return calls.symbol[rhythm.at[index] : rhythm.at[index + 1]]

    agreeing = sum(_agree(cycle(rhythm.repeats[i]), cycle(rhythm.models[i])) for i in pairs)
    return 2 * agreeing > len(pairs)


def _agree(one: Symbols, other: Symbols) -> bool:
    """Well beyond chance, though kernels change variant and a few come or go."""
    if np.array_equal(one, other):
        return True
    chance = np.square(np.bincount(one) / len(one)).sum()
    reach = min(_LONGEST_SHIFT, len(one) // 8)
    for shift in sorted({*range(-reach, reach + 1), len(one) - len(other)}, key=abs):
        these, those = one[max(shift, 0) :], other[max(-shift, 0) :]
        n = min(len(these), len(those))
        if np.count_nonzero(these[:n] == those[:n]) >= len(one) * (
            chance + _LEAST_AGREEMENT * (1 - chance)
        ):
            return True
    return False
