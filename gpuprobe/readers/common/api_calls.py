"""From a profiler's rows of CUDA or HIP API calls to the Calls of a Trace."""

import re
from collections.abc import Sequence

import numpy as np

from gpuprobe.model.trace import CallKind, Calls
from gpuprobe.util.columns import LATEST, UNKNOWN, Bools, Ints, at, starts_of_runs

BEGIN_CAPTURE = max(CallKind) + 1
END_CAPTURE = BEGIN_CAPTURE + 1

_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds|_spt)+$")
_PREFIX = re.compile(r"_*(?:cuda|cu|hip)(?=[A-Z])")
_ROLES = (
    (re.compile(r"GraphLaunch$"), CallKind.GRAPH),
    (re.compile(r"(Ext|Hcc|Drv)?(Module)?Launch(Grid|GridAsync|ByPtr)?$"), CallKind.KERNEL),
    (re.compile(r"(Ext|Hcc|Drv)?(Module)?Launch\w*Kernel"), CallKind.KERNEL),
    (re.compile(r"(Drv)?Mem(cpy|set)"), CallKind.MEMORY),
    (re.compile(r"StreamBegin(Capture|Recapture)(ToGraph)?$"), BEGIN_CAPTURE),
    (re.compile(r"StreamEndCapture$"), END_CAPTURE),
)


def role_of(api_name: str) -> int:
    """A CallKind, BEGIN_CAPTURE or END_CAPTURE; UNKNOWN for a call of no interest."""
    prefix = _PREFIX.match(api_name)
    if prefix:
        stem = _SUFFIX.sub("", api_name[prefix.end() :])
        for pattern, role in _ROLES:
            if pattern.match(stem):
                return role
    return UNKNOWN


def roles_of(api_names: Sequence[str]) -> Ints:
    return np.array([role_of(name) for name in api_names], np.int8)


def build_calls(start: Ints, end: Ints, role: Ints, correlation: Ints, executed: Ints) -> Calls:
    """The rows are one process's. `executed` holds the correlation ids of its GPU records."""
    rows = Calls.of(len(start), start=start, end=end, kind=role, correlation=correlation, count=1)
    # A call may appear again nested in itself, under the same id. Keep the outer row.
    rows = rows.sorted_by(correlation, start, -end)
    rows = rows.take(starts_of_runs(rows.correlation) | (rows.correlation == UNKNOWN))
    if not (rows.kind >= BEGIN_CAPTURE).any():
        return rows

    captured = _during_capture(rows)
    # Another thread's launches run as usual during a capture.
    captured[captured] = ~np.isin(rows.correlation[captured], executed)
    keep = rows.is_launch | ((rows.kind == CallKind.MEMORY) & ~captured)
    kind = np.where(captured, np.int8(CallKind.CAPTURED), rows.kind)
    return Calls(**vars(rows) | {"kind": kind}).take(keep)


def _during_capture(rows: Calls) -> Bools:
    edges = rows.take(rows.kind >= BEGIN_CAPTURE)
    edges = edges.take(np.argsort(edges.start, kind="stable"))
    depth = np.cumsum(np.where(edges.kind == BEGIN_CAPTURE, 1, -1))
    # An end with no beginning: the trace started inside that capture.
    open_at_first = -int(depth.min(initial=0))
    last_edge = np.searchsorted(np.append(edges.start, LATEST), rows.start, side="right") - 1
    return at(depth, last_edge, 0) + open_at_first > 0
