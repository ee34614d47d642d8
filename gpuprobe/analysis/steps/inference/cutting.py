"""Cuts a sequence into passes: each occurrence of the anchor, with what belongs to it.

A pass reaches from its first landmark to its last, whatever ran in between, and beyond them as
far as the template does.
"""

import numpy as np

from gpuprobe.analysis.steps.inference.sequence import AFTER_GAP, SYMBOLS, CallSequence
from gpuprobe.analysis.steps.inference.template import Template
from gpuprobe.model.trace import CallKind
from gpuprobe.util.columns import Bools, Ints, rows_from

# More than this between two passes is other work, and not a longer sampler or preparation.
_MOST_EXTRA_CALLS = 64
_MOST_EXTRA_GPU_TIME = 0.25
# A pass at an end of the trace may lack this many calls, as any other may.
_MOST_MISSING_CALLS = 2


def cut_passes(calls: CallSequence, anchors: Ints, template: Template) -> tuple[Ints, Ints]:
    """Each whole pass's first position and stop."""
    length = len(template.symbols)
    anchors = _with_lost_anchors(calls, anchors, template)
    head, tail = int(template.landmarks[0]), int(template.landmarks[-1])
    opening, opens = _nearest(calls, anchors, template, head)
    closing, closes = _nearest(calls, anchors, template, tail)
    first, stop = opening - head, closing + length - tail
    whole = (first >= -_MOST_MISSING_CALLS) & (stop <= len(calls) + _MOST_MISSING_CALLS)
    first = first.clip(np.append(0, anchors[:-1] + 1), anchors)
    stop = stop.clip(anchors + 1, np.append(anchors[1:], len(calls)))

    # Counting calls across the model holds only where this pass is just like the template.
    exact = _is_exact(calls, template, anchors, first, stop)
    sure_first = exact | (opens & (not _crosses_model(template, slice(0, head))))
    sure_stop = exact | (closes & (not _crosses_model(template, slice(tail + 1, length))))
    first[1:] = np.where(~sure_first[1:] & sure_stop[:-1], stop[:-1], first[1:])
    stop[:-1] = np.where(~sure_stop[:-1] & sure_first[1:], first[1:], stop[:-1])
    whole[:1] &= sure_first[:1]
    whole[-1:] &= sure_stop[-1:]

    low, high = np.minimum(stop[:-1], first[1:]), np.maximum(stop[:-1], first[1:])
    apart = (stop[:-1] < first[1:]) & _is_other_work(calls, template, low, high)
    meet = np.flatnonzero(~apart & (low < high))
    stop[meet] = first[meet + 1] = _boundary(calls, template, low[meet], high[meet])

    known = np.zeros(SYMBOLS, bool)
    known[template.symbols] = True
    for index in np.flatnonzero(np.append(True, apart) & ~exact & opens).tolist():
        foreign = np.flatnonzero(~known[calls.symbol[first[index] : opening[index]]])
        first[index] += foreign[-1] + 1 if len(foreign) else 0
    for index in np.flatnonzero(np.append(apart, True) & ~exact & closes).tolist():
        foreign = np.flatnonzero(~known[calls.symbol[closing[index] : stop[index]]])
        stop[index] = closing[index] + foreign[0] if len(foreign) else stop[index]
    whole &= ~calls.is_broken(first, stop)
    return first[whole], stop[whole]


def _with_lost_anchors(calls: CallSequence, anchors: Ints, template: Template) -> Ints:
    """A call whose GPU row was dropped has no name, and is known by its neighbours."""
    nameless = template.kinds[template.anchor]
    if template.symbols[template.anchor] in (nameless, AFTER_GAP):
        return anchors
    lost = np.flatnonzero(calls.symbol == nameless)
    for distance in (-1, 1):
        neighbour = template.symbols.take(template.anchor + distance, mode="wrap")
        lost = lost[calls.symbol.take(lost + distance, mode="clip") == neighbour]
    return np.union1d(anchors, lost) if len(lost) else anchors


def _nearest(
    calls: CallSequence, anchors: Ints, template: Template, offset: int
) -> tuple[Ints, Bools]:
    """Where each pass has the landmark at `offset`, or would have, and whether it does."""
    if offset == template.anchor:
        return anchors, np.ones(len(anchors), bool)
    at = calls.occurrences(int(template.symbols[offset]))
    following = np.searchsorted(at, anchors)
    if offset < template.anchor:
        nearest = np.append(-1, at)[following]
        found = nearest > np.append(-1, anchors[:-1])
    else:
        nearest = np.append(at, len(calls))[following]
        found = nearest < np.append(anchors[1:], len(calls))
    return np.where(found, nearest, anchors + offset - template.anchor), found


def _crosses_model(template: Template, part: slice) -> bool:
    is_graph = template.kinds == CallKind.GRAPH
    if is_graph.any():
        return bool(is_graph[part].any())
    return 2 * len(template.symbols[part]) > len(template.symbols)


def _is_exact(
    calls: CallSequence, template: Template, anchors: Ints, first: Ints, stop: Ints
) -> Bools:
    in_place = (anchors - first == template.anchor) & (stop - first == len(template.symbols))
    return in_place & (calls.fingerprint(first, stop) == template.fingerprint)


def _is_other_work(calls: CallSequence, template: Template, first: Ints, stop: Ints) -> Bools:
    return (
        (stop - first > _MOST_EXTRA_CALLS)
        | (calls.graphs_in(first, stop) > 0)
        | (calls.gpu_ns_in(first, stop) > _MOST_EXTRA_GPU_TIME * template.gpu_ns)
        | calls.is_broken(first - 1, stop + 1)
    )


def _boundary(calls: CallSequence, template: Template, low: Ints, high: Ints) -> Ints:
    """From `low` to `high`, both included: between the template's last call and its first, or
    else after the longest gap."""
    if not len(low):
        return low
    sizes = high - low + 1
    firsts = np.cumsum(sizes) - sizes
    positions = rows_from(low, sizes)
    is_usual = calls.symbol[positions - 1] == template.symbols[-1]
    is_usual &= calls.symbol[positions] == template.symbols[0]
    gaps = calls.gap[positions] + is_usual * calls.gap[positions].max()
    longest = np.flatnonzero(gaps == np.repeat(np.maximum.reduceat(gaps, firsts), sizes))
    return positions[longest[np.searchsorted(longest, firsts)]]
