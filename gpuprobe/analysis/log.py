"""What a report says of a server's log, beyond the engine's settings."""

import msgspec

from gpuprobe.model.engine import Phase
from gpuprobe.model.log_state import Failure, RankLog, Resources
from gpuprobe.model.phases import ServerPhase
from gpuprobe.model.trace import LogInput

_PROOF = (
    "For proof, start the server under `gpuprobe record -o run -- COMMAND`, send it requests and "
    "verify that folder, or give an nsys or torch profiler trace."
)


class CaptureSummary(msgspec.Struct):
    rank: int
    graphs_captured: int | None
    graphs_planned: int | None
    duration_ns: int | None
    took_gib: float | None
    free_before_gib: float | None
    free_after_gib: float | None


class LogSummary(msgspec.Struct):
    """Times count from the first line of the start that was read."""

    file: str
    is_alone: bool  # there is no trace beside it
    starts: int  # only the last is described
    phase: ServerPhase  # at the log's end
    was_ready: bool
    ready_after_ns: int | None
    headless: bool
    timeline: list[Phase]
    resources: Resources
    # Of a rank that has progress bars, or else of the slowest. A trial capture is left out.
    capture: CaptureSummary | None
    ranks: list[RankLog]
    failure: Failure | None


def summarise_log(log: LogInput) -> LogSummary:
    state = log.state
    captures = filter(None, map(_capture_of, state.ranks))
    return LogSummary(
        file=log.name,
        is_alone=log.is_alone,
        starts=state.starts,
        phase=state.phase,
        was_ready=state.was_ready,
        ready_after_ns=state.ready_after_ns,
        headless=state.headless,
        timeline=state.timeline,
        resources=state.resources,
        capture=max(
            captures, key=lambda c: (bool(c.graphs_captured), c.duration_ns or 0), default=None
        ),
        ranks=state.ranks,
        failure=state.failure,
    )


def _capture_of(rank: RankLog) -> CaptureSummary | None:
    kept = [capture for capture in rank.captures if not capture.trial]
    if not kept:
        return None
    times = [c.end_ns - c.start_ns for c in kept if c.end_ns is not None and c.start_ns is not None]
    sizes = [capture.took_gib for capture in kept if capture.took_gib is not None]
    return CaptureSummary(
        rank=rank.rank,
        graphs_captured=rank.graphs_captured,
        graphs_planned=rank.graphs_planned,
        duration_ns=sum(times) if len(times) == len(kept) else None,
        took_gib=round(sum(sizes), 2) if len(sizes) == len(kept) else None,
        free_before_gib=kept[0].free_before_gib,
        free_after_gib=kept[-1].free_after_gib,
    )


def why_a_log_is_no_proof(log: LogInput) -> str:
    engine, failure = log.state.engine, log.state.failure
    if failure and not log.state.was_ready:
        claim = "It says that the server failed before it was ready."
    elif engine.enforce_eager:
        claim = "It declares that graphs were turned off."
    elif engine.effective_mode:
        captured = " and a finished capture" if engine.capture_finished else ""
        claim = f"It declares the mode {engine.effective_mode}{captured}."
    else:
        claim = "It does not show which graph mode took effect."
    return f"a log shows only what the engine claims, not what was launched. {claim} {_PROOF}"
