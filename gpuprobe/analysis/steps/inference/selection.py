"""Which passes count as steps. The others are prefills, warm-up, or cannot be told from those."""

import numpy as np

from gpuprobe.analysis.steps.inference.rhythms import FEWEST_OCCURRENCES
from gpuprobe.analysis.steps.inference.sequence import CallSequence
from gpuprobe.util.columns import Bools, Ints, starts_of_runs

# A pass with this many times the usual GPU time has far more tokens than the steps around it.
HEAVY = 2.5
# Fewer eager passes in a row, among replayed ones, may be a burst of short prefills.
_FEWEST_EAGER_IN_A_ROW = 5
# More heavy passes in a row are taken for a larger batch, and not for chunks of a prompt.
_MOST_CHUNKS = 32
# Before the first replay, a loop with less of the usual time than this is start-up's.
LIGHT = 0.25
_FEW = 0.2
# The calls that a replayed pass may have beyond the leanest: in all, and for each piece.
_LOOSE_CALLS, _LOOSE_CALLS_PER_PIECE = 64, 24
_MOST_DRAFTS = 8


def select_steps(calls: CallSequence, first: Ints, stop: Ints) -> Bools:
    graphs, size = calls.graphs_in(first, stop), stop - first
    period = calls.start[np.minimum(stop, len(calls) - 1)] - calls.start[first]
    replayed = graphs > 0
    if replayed.any():
        leanest = np.quantile(size[replayed], 0.1)
        pieces = (graphs - _MOST_DRAFTS).clip(min=0)
        replayed &= size <= leanest + _LOOSE_CALLS + _LOOSE_CALLS_PER_PIECE * pieces
    replays = np.count_nonzero(replayed) >= FEWEST_OCCURRENCES
    usual = np.ones(len(first), bool)
    if replays:
        usual = replayed & (graphs == np.bincount(graphs[replayed]).argmax())

    gpu_ns = calls.gpu_ns_in(first, stop)
    is_timed = np.median(gpu_ns[usual]) > 0
    weight = (gpu_ns if is_timed else period).astype(np.float64)
    usual_weight = np.median(weight[usual])
    if usual.mean() < _FEW:
        # The few that replay may be the prefills.
        usual_weight = min(usual_weight, np.median(weight))
    weight = weight / max(usual_weight, 1)
    # One graph is a full one, and only decode steps have those.
    heavy = (weight > HEAVY) & ~(replayed & (graphs == 1))
    if not is_timed:
        # A period may hold a pause, so it only decides where a verdict is at stake.
        heavy &= replays & ~replayed
    adjoins = np.append(False, first[1:] == stop[:-1])
    prefill = heavy & (_run_lengths(heavy, adjoins) <= _MOST_CHUNKS)
    if not replays:
        return ~prefill

    eager = ~replayed & ~heavy
    early = np.arange(len(first)) < replayed.argmax()
    eager &= ~early | (weight >= LIGHT)
    eager &= _run_lengths(eager, adjoins) >= _FEWEST_EAGER_IN_A_ROW
    # Heavy eager passes may all be prefill, unless they are most of what the server did.
    overloaded = heavy & ~replayed & ~prefill
    overloaded &= np.count_nonzero(overloaded) > np.count_nonzero(replayed)
    return (replayed & ~prefill) | eager | overloaded


def _run_lengths(flag: Bools, adjoins: Bools) -> Ints:
    """For each pass, how many in a row have the same flag."""
    run = np.cumsum(starts_of_runs(flag) | ~adjoins)
    return np.bincount(run)[run]
