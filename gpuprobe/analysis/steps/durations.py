"""How long each step took, whether or not it was timed."""

import numpy as np

from gpuprobe.analysis.steps.launches import Work
from gpuprobe.model.step_fields import StepKind
from gpuprobe.model.trace import Markers
from gpuprobe.util.columns import EARLIEST, LATEST, UNKNOWN, Bools, Ints, max_by


def duration_columns(
    markers: Markers, work: Work, timed: Bools, resumes: Bools, wall: Ints, period: Ints
) -> dict[str, Ints]:
    """`step_ns` is a timed step's own time; else its period, if a request waited all through that.

    `duration_ns` fills in the rest, and never holds the wait for a request.
    """
    waiting = markers.request_waiting
    assumed = ~np.isin(markers.kind, (StepKind.PREFILL, StepKind.EMPTY))
    follows_on = _of_next(np.where(waiting == UNKNOWN, assumed, waiting == 1))
    follows_on = np.where(markers.follows_on == UNKNOWN, follows_on, markers.follows_on == 1)
    # A step's own time holds the gap before it, so the gap after a window would be nobody's.
    longer = np.maximum(wall, np.where(follows_on, period, UNKNOWN))
    step = np.where((wall != UNKNOWN) & _of_next(timed & ~resumes), wall, longer)
    duration = np.where(step == UNKNOWN, _host_spans(markers, work), step)
    return {"step_ns": step, "duration_ns": duration}


def _of_next(flags: Bools) -> Bools:
    return np.append(flags[1:], False)[: len(flags)]


def _host_spans(markers: Markers, work: Work) -> Ints:
    end = markers.end
    # A label owns all until the next one, idle time too, so its work ends with its last call.
    runs_on = end >= np.append(markers.start[1:], LATEST)[: len(markers)]
    if runs_on.any():
        calls = work.calls
        # A row of counters has no length, and says nothing of when its launches were made.
        is_call = (calls.end > calls.start) & (not work.calls_are_implied)
        rows = np.flatnonzero(is_call & np.append(runs_on, False)[work.step_of_call])
        last_call = max_by(work.step_of_call[rows], len(markers), calls.end[rows], EARLIEST)
        end = np.where(runs_on, last_call, end)
    return np.where(end > markers.start, end - markers.start, UNKNOWN)
