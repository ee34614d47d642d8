"""From what was gathered of a start to what is said of it."""

from gpuprobe.engines.known import dialects
from gpuprobe.engines.logs.dialect import Dialect
from gpuprobe.engines.logs.start import Stage
from gpuprobe.engines.logs.workers import Span, Worker
from gpuprobe.model.engine import Phase, has_no_graphs
from gpuprobe.model.log_state import Capture, LogState, RankLog
from gpuprobe.model.phases import ENDED_PHASES, START_UP_PHASES, ServerPhase
from gpuprobe.readers.logs.start import TrackedStart


def describe(start: TrackedStart, starts: int) -> LogState:
    name = start.engine.name = start.name
    if name is None:
        return LogState()
    statistics, is_alive = start.statistics, start.phase not in ENDED_PHASES
    settings = f"{start.arguments}\n{start.settings}"
    fatal = start.fatal
    failure = fatal.failure(start.tracebacks.compiler_error, settings) if fatal else None
    statistics.requests.tokens_time = statistics.move_time
    statistics.requests.is_still = statistics.time != statistics.move_time
    running = statistics.running_at(start.now, dialects()[name]) if start.phase == "ready" else None
    phase: ServerPhase = "serving" if running else start.phase
    began = start.entered.get(start.phase)
    if start.phase == "ready" and (running or statistics.moves):
        changed = statistics.since if bool(running) == statistics.is_busy else statistics.time
        began = max(began or 0, changed or 0) or None
    if start.is_initialised or "ready" in start.entered:
        _settle_captures(start)
    caveats = _complete_engine(start, dialects()[name])
    if starts > 1:
        caveats.insert(0, f"The log holds {starts:,} starts, and only the last was read.")
    if start.headless:
        caveats.append("The log is of a headless node. Requests go to the server's first node.")
    has_generated = statistics.moves and (statistics.move_time or 0) >= (start.last_move_time or 0)
    ranks = sorted(rank for rank in start.workers.found if isinstance(rank, int))
    return LogState(
        is_server_log=True,
        engine=start.engine,
        phase=phase,
        phase_began=began,
        first_line_time=start.began if start.has_opening or start.has_settings else None,
        last_line_time=start.now,
        was_ready="ready" in start.entered,
        address=start.address,
        moves=start.moves + statistics.moves,
        last_move="processed tokens" if has_generated else start.last_move,
        last_move_time=statistics.move_time if has_generated else start.last_move_time,
        running_requests=running,
        requests=statistics.requests,
        waits=start.open_waits if is_alive else [],
        joining=start.joining if is_alive else None,
        building=start.building if is_alive else None,
        pids=sorted(start.pids, key=lambda pid: not start.pids[pid]),
        ranks=[_rank(start, rank, phase) for rank in ranks],
        failure=failure,
        starts=starts,
        caveats=caveats,
        headless=start.headless,
        resources=start.resources,
        setting_lines=list(filter(None, (start.arguments, start.settings))),
        nccl_version=start.nccl_version,
        timeline=_timeline(start),
        ready_after_ns=_ns(start, start.entered.get("ready")) if start.has_settings else None,
    )


def _settle_captures(start: TrackedStart) -> None:
    """An engine that got this far has kept its last capture."""
    for worker in start.workers:
        if worker.captures and not any(
            not capture.is_trial for other in start.workers for capture in other.captures
        ):
            worker.captures[-1].is_trial = False


def _complete_engine(start: TrackedStart, dialect: Dialect) -> list[str]:
    """Gives the caveats."""
    engine = start.engine
    kept = [span for worker in start.workers for span in worker.captures if not span.is_trial]
    is_past = start.is_initialised or "ready" in start.entered
    ended = any(not span.is_open for span in kept)
    is_off = has_no_graphs(engine.effective_mode)
    if ended and (is_past or (dialect.captures_once and not start.workers.are_capturing)):
        engine.capture_finished = True
    elif is_off or (start.has_settings and not is_past):
        engine.capture_finished = False
    caveat = dialect.describe_graphs(start, max((span.bars for span in kept), key=len, default=[]))
    return [caveat] if caveat else []


def _ns(start: TrackedStart, time: float | None) -> int | None:
    if time is None or start.began is None:
        return None
    return max(round((time - start.began) * 1000), 0) * 1_000_000


def _timeline(start: TrackedStart) -> list[Phase]:
    entered = [(phase, _ns(start, time) or 0) for phase, time in start.entered.items()]
    ends = [*(time for _, time in entered[1:]), None]
    return [
        Phase(phase, begin, None if end is None else end - begin)
        for (phase, begin), end in zip(entered, ends, strict=False)
        if phase in START_UP_PHASES and start.began
    ]


def _rank(start: TrackedStart, rank: int, of_server: ServerPhase) -> RankLog:
    worker = start.workers.found[rank]
    phase = of_server
    if start.stage == Stage.START_UP and of_server != "stopped" and worker.phase != of_server:
        phase = worker.phase if start.engine.traits.every_rank_logs else "unknown"
    captured, planned = _graphs(worker)
    return RankLog(
        rank=rank,
        phase=phase,
        pid=worker.pid,
        graphs_captured=captured,
        graphs_planned=planned,
        captures=[_capture(start, span) for span in worker.captures],
        phases=list(filter(None, (_phase(start, span) for span in worker.spans))),
    )


def _graphs(worker: Worker) -> tuple[int | None, int | None]:
    captures = [span for span in worker.captures if not span.is_trial] or worker.captures[-1:]
    bars = [(bar, span.is_open) for span in captures for bar in span.bars]
    if not bars:
        return None, worker.planned
    captured = sum(bar.done if is_open else bar.total for bar, is_open in bars)
    return captured, max(sum(bar.total for bar, _ in bars), worker.planned or 0)


def _capture(start: TrackedStart, span: Span) -> Capture:
    return Capture(
        name=span.title,
        start_ns=_ns(start, span.start),
        end_ns=_ns(start, span.end),
        finished=not span.is_open,
        trial=span.is_trial,
        free_before_gib=span.free_before,
        free_after_gib=span.free_after,
        took_gib=span.took,
    )


def _phase(start: TrackedStart, span: Span) -> Phase | None:
    begin, end = _ns(start, span.start), _ns(start, span.end)
    # Ray leaves out repeated lines. A phase whose end is among them is not still going on.
    if begin is None or (end is None and (start.is_initialised or "ready" in start.entered)):
        return None
    name = "trial_capture" if span.is_trial else span.name
    return Phase(name, begin, None if end is None else max(end - begin, 0))
