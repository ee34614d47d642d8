"""Joins a server's log to a trace, and keeps another run's log out."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from pathlib import Path

import msgspec

from gpuprobe.model.engine import Graphs, decode_graphs
from gpuprobe.model.log_state import LogState
from gpuprobe.model.step_fields import StepPath
from gpuprobe.model.trace import LogInput, Trace
from gpuprobe.readers.logs.server_log import attach, most_telling
from gpuprobe.util.words import counted, some_of

_SHARED_FACTS = {
    "name": "the engine",
    "version": "the version",
    "tensor_parallel": "the TP size",
    "pipeline_parallel": "the PP size",
}


# The paths of a trace's decode steps, which take an analysis to find.
DecodePaths = Callable[[Trace], set[StepPath]]


def adopt(
    trace: Trace, logs: Mapping[Path, LogState], found: Collection[Path], decode_paths: DecodePaths
) -> None:
    """Fills in what the trace does not know, from the one log that may be of its run.

    Those in `found` only lay in a folder, so the trace must speak for them.
    """
    fitting, strays, notes = {}, [], []
    paths = cache(lambda: decode_paths(trace))

    def is_plausible(state: LogState) -> bool:
        engine = trace.engine.name or trace.labelled_engine()
        return engine == state.engine.name and _explains(state, paths())

    for path, state in logs.items():
        if difference := next(_differences(trace, state), None):
            notes.append(f"{path.name} was not used: it is of another run, as {difference}.")
        elif path not in found or _shares_a_pid(trace, state) or is_plausible(state):
            fitting[path] = state
        else:
            strays.append(path.name)
    sure = {path: state for path, state in fitting.items() if _shares_a_pid(trace, state)}
    named = {path: state for path, state in fitting.items() if path not in found}
    chosen = most_telling(sure or named or fitting)
    if len(chosen) == 1:
        _fill(trace, chosen[0].name, fitting.pop(chosen[0]), is_sure=bool(sure))
    if fitting:
        why = "only one is used" if len(chosen) == 1 else "any of them may be this run's"
        names = some_of([path.name for path in fitting])
        notes.append(f"These logs were skipped because {why}: {names}.")
    if strays:
        notes.append(
            "These logs were skipped because nothing in the trace ties them to this run: "
            f"{some_of(strays)}. To use a log, name it beside the trace."
        )
    trace.caveats += notes


def _explains(state: LogState, paths: set[StepPath]) -> bool:
    """Whether the mode that a log declares for decode would give these paths."""
    mode = "none" if state.engine.enforce_eager else state.engine.effective_mode
    if not (mode and paths):
        return True
    if decode_graphs(mode) == Graphs.OFF:
        return paths == {StepPath.EAGER}
    if decode_graphs(mode) == Graphs.FULL:
        return bool(paths - {StepPath.EAGER, StepPath.PIECEWISE})
    return StepPath.FULL not in paths and paths != {StepPath.EAGER}


def _shares_a_pid(trace: Trace, state: LogState) -> bool:
    return any(process.pid in state.pids for process in trace.processes)


def _fill(trace: Trace, name: str, state: LogState, is_sure: bool) -> None:
    """A log that only seems to be of this run has no say in the verdict or the ceilings."""
    engine, had_draft = trace.engine, trace.engine.has_draft_model
    lacking = [fact for fact in engine.__struct_fields__ if getattr(engine, fact) is None]
    for fact in lacking:
        setattr(engine, fact, getattr(state.engine, fact))
    state = msgspec.structs.replace(state, doubtful_facts=[] if is_sure else lacking)
    doubtful_draft = not is_sure and engine.has_draft_model and not had_draft
    attach(trace, LogInput(name, state, is_alone=False, has_doubtful_draft=doubtful_draft))
    if not is_sure:
        note = f"{name} is taken to be of this run, though it names none of the trace's pids."
        draft = " If it is, the graphs in a step may be those of its draft model."
        trace.caveats.append(note + draft * doubtful_draft)
    elif trace.world_size is None and _busy_gpus(trace) and engine.tensor_parallel:
        trace.world_size = engine.tensor_parallel * (engine.pipeline_parallel or 1)
    trace.caveats += state.caveats


def _differences(trace: Trace, state: LogState) -> Iterator[str]:
    said, is_sure = state.engine, _shares_a_pid(trace, state)
    # Under the same pids, two modes are two readings of one run, and the hooks are right.
    facts = _SHARED_FACTS | ({} if is_sure else {"effective_mode": "the effective mode"})
    for name, words in facts.items():
        ours, theirs = getattr(trace.engine, name), getattr(said, name)
        if name == "name":
            ours = ours or trace.labelled_engine()
        if name == "version" and ours and theirs:
            # A wheel's version may have a suffix, such as +cpu, that the log leaves out.
            ours, theirs = (version.partition("+")[0] for version in (ours, theirs))
        if None not in (ours, theirs) and ours != theirs:
            yield f"{words} is {theirs} in it and {ours} in the trace"
    if state.failure and not (state.was_ready or state.ranks or is_sure) and _busy_gpus(trace):
        yield "its server failed before any worker started"
    if said.tensor_parallel:
        in_replica = said.tensor_parallel * (said.pipeline_parallel or 1)
        in_all = in_replica * (said.data_parallel or 1) // (said.attention_groups or 1)
        ranks = trace.world_size or _busy_gpus(trace)
        lacks_some = is_sure and trace.world_size is None and ranks < in_all
        if ranks and ranks not in (in_replica, in_all) and not lacks_some:
            yield f"it has {counted(in_all, 'rank')} and the trace has {ranks}"


def _busy_gpus(trace: Trace) -> int:
    """A front end may use a GPU too, a little. Totals, which stand for all ranks, give 0."""
    rows = [len(process.calls) + len(process.operations) for process in trace.processes]
    return sum(10 * count > max(rows) for count in rows)
