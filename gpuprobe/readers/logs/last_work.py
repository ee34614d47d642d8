"""When a log last shows work, to hold the recordings' last step against."""

from collections.abc import Mapping

from gpuprobe.model.log_state import LogState
from gpuprobe.readers.logs.clock import zone_offset

_SLACK_SECONDS = 3


def worked_after(
    state: LogState, started: float | None, written: float | None, variables: Mapping[str, str]
) -> float | None:
    """A Unix time since which the model has run. None if the log shows no work.

    `started` is the server's time, and `written` its log's. Each estimate errs to the early.
    """
    requests, first, last = state.requests, state.first_line_time, state.last_line_time
    stamps = []
    if requests.answers and first is not None and state.ready_after_ns is not None:
        stamps.append(first + state.ready_after_ns / 1e9)
    if requests.tokens_time is not None and (dialect := state.engine.traits.dialect):
        interval = dialect.statistics_interval(variables)
        stamps.append(requests.tokens_time - _SLACK_SECONDS - interval)
    if not (state.was_ready and (stamps or requests.answers)):
        return None
    if not (stamps and started and written and first and last):
        return 0
    offset = zone_offset(first, started)
    if offset is None and state.ends_unstamped and not state.ends_in_answer:
        return 0  # Nothing ties its times to the wall clock.
    from_start = max(stamps) - (first - started if offset is None else offset)
    # Since the start, its clock may have been set forward, as for summer time.
    return min(from_start, written - (last - max(stamps)) - 1)
