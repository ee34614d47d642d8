"""A status in Prometheus's text format. What is not known has no series."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuprobe.live.recording.snapshot import STEP_TIME_BOUNDS, RankSnapshot, StepTimes
from gpuprobe.live.status import UNSEEN_STEPS, RankStatus, Status
from gpuprobe.model.phases import PHASES
from gpuprobe.model.step_fields import StepKind, StepPath
from gpuprobe.render.text.terminal import plain

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each name follows `gpuprobe_`. Those that end in `_total` are counters.
_HISTOGRAM = "step_duration_seconds"
METRICS = {
    "phase": "1 for the server's phase, and 0 for each of the others.",
    "phase_duration_seconds": "How long the server has been in its phase.",
    "engine_info": "The engine's name and version.",
    "steps_unseen": "1 if the log shows answered requests, and no step was recorded for them.",
    "rank_phase": "1 for the rank's phase, and 0 for each of the others.",
    "rank_lagging": "1 if the other ranks wait for this one.",
    "graphs_planned": "Graphs that the engine plans to capture for the target model.",
    "graphs_captured": "Graphs captured so far.",
    "recording_intact": "0 while the rank's recording is damaged, deleted or cannot be written.",
    "launches_watched": (
        "1 while the rank's launches are counted. Without that, a step's path is unknown."
    ),
    "steps_total": "Finished steps, by kind and by the path that their launches show.",
    "declared_steps_total": "Finished steps, by kind and by the path that the engine claims.",
    _HISTOGRAM: "Step duration, by kind, excluding time spent waiting for a request.",
    "graph_launches_total": "Graph launches in finished steps.",
    "kernel_launches_total": "Kernel launches in finished steps.",
    "process_graph_launches_total": "Graph launches since the process began, in steps or not.",
    "process_kernel_launches_total": "Kernel launches since the process began, in steps or not.",
    "step_allreduce_seconds": "Median allreduce time of a decode step in the last timing window.",
    "step_allreduce_age_seconds": "Time since the last of those timed steps.",
    "last_step_age_seconds": "Time since the end of the last step that had work.",
    "open_step_age_seconds": "Time since the start of the step that is still running.",
}
# A counter that appears at 1 shows no increase, so these begin at 0.
_KINDS_FROM_THE_START = (StepKind.DECODE, StepKind.PREFILL, StepKind.MIXED)
_WATCHED_PATHS = tuple(path for path in StepPath if path != StepPath.EMPTY)
_CLAIMED_PATHS = (StepPath.FULL, StepPath.PIECEWISE, StepPath.EAGER)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class _Sample(NamedTuple):
    metric: str
    value: float | None
    labels: dict[str, str]
    suffix: str = ""  # of a histogram's series


def render_prometheus(status: Status) -> str:
    shared = {"synthetic": "true"} if status.synthetic else {}
    lines: dict[str, list[str]] = {metric: [] for metric in METRICS}
    for metric, value, labels, suffix in _samples(status):
        if value is not None:
            series = f"gpuprobe_{metric}{suffix}{_braced(labels | shared)}"
            lines[metric].append(f"{series} {value + 0}\n")
    return "".join(_heading(metric) + "".join(found) for metric, found in lines.items() if found)


def _heading(metric: str) -> str:
    kind = "counter" if metric.endswith("_total") else "gauge"
    kind = "histogram" if metric == _HISTOGRAM else kind
    return f"# HELP gpuprobe_{metric} {METRICS[metric]}\n# TYPE gpuprobe_{metric} {kind}\n"


def _braced(labels: dict[str, str]) -> str:
    pairs = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
    return f"{{{pairs}}}" if pairs else ""


def _escaped(value: str) -> str:
    """The format has an escape for a newline, and none for other control characters."""
    return "\n".join(map(plain, value.split("\n"))).translate(_ESCAPES)


def _samples(status: Status) -> Iterator[_Sample]:
    yield from (_Sample("phase", phase == status.phase, {"phase": phase}) for phase in PHASES)
    yield _Sample("phase_duration_seconds", status.phase_seconds, {})
    if status.engine:
        version = {"version": status.engine_version} if status.engine_version else {}
        yield _Sample("engine_info", 1, {"engine": status.engine} | version)
    unseen = any(cause.id == UNSEEN_STEPS for cause in status.causes)
    if unseen or {"log", "recording"} <= set(status.sources):
        yield _Sample("steps_unseen", unseen, {})
    for rank in status.ranks:
        identity = _identity(rank)
        for sample in _of_rank(rank, status):
            yield sample._replace(labels=identity | sample.labels)


def _identity(rank: RankStatus) -> dict[str, str]:
    """A number that gpuprobe chose may pass to another process, whose counters are its own."""
    labels = {} if rank.rank is None else {"rank": str(rank.rank)}
    if rank.recorded and not (labels and rank.recorded.rank_is_given):
        return labels | {"host": rank.recorded.host or "", "pid": str(rank.recorded.pid)}
    return labels or {"pid": str(rank.pid)}


def _of_rank(rank: RankStatus, status: Status) -> Iterator[_Sample]:
    yield from (_Sample("rank_phase", phase == rank.phase, {"phase": phase}) for phase in PHASES)
    if rank.comparable or status.lagging_ranks:
        yield _Sample("rank_lagging", rank.rank in status.lagging_ranks, {})
    yield _Sample("graphs_planned", rank.graphs_planned, {})
    yield _Sample("graphs_captured", rank.graphs_captured, {})
    if rank.recorded:
        yield from _of_recording(rank.recorded)


def _of_recording(snapshot: RankSnapshot) -> Iterator[_Sample]:
    def age(time_ns: int | None) -> float | None:
        # A recording that has ended early knows nothing of later steps.
        if time_ns is None or snapshot.ends_early:
            return None
        return round(max(0, snapshot.polled_ns - time_ns) / 1e9, 3)

    allreduce_ns = snapshot.allreduce_ns_per_step
    gauges = {
        "recording_intact": not snapshot.ends_early,
        "launches_watched": snapshot.watched,
        "graph_launches_total": snapshot.graph_launches,
        "kernel_launches_total": snapshot.kernel_launches,
        "process_graph_launches_total": snapshot.all_graph_launches,
        "process_kernel_launches_total": snapshot.all_kernel_launches,
        "step_allreduce_seconds": None if allreduce_ns is None else allreduce_ns / 1e9,
        "step_allreduce_age_seconds": age(snapshot.allreduce_timed_ns),
        "last_step_age_seconds": age(snapshot.last_step_ns),
        "open_step_age_seconds": age(snapshot.step_open_since_ns),
    }
    yield from (_Sample(metric, value, {}) for metric, value in gauges.items())
    declared = snapshot.declared_steps
    paths = _WATCHED_PATHS if snapshot.watched else (StepPath.UNKNOWN,)
    for metric, steps, expected in (
        ("steps_total", snapshot.steps, () if snapshot.graph_launches is None else paths),
        # An engine that has claimed nothing so far may never do so.
        ("declared_steps_total", declared, _CLAIMED_PATHS if declared else ()),
    ):
        zeros = {(kind.label, path.label): 0 for kind in _KINDS_FROM_THE_START for path in expected}
        for (kind, path), count in (zeros | _flat(steps)).items():
            yield _Sample(metric, count, {"kind": kind, "path": path})
    yield from _step_times(snapshot)


def _step_times(snapshot: RankSnapshot) -> Iterator[_Sample]:
    none_yet = StepTimes(0, 0, dict.fromkeys(STEP_TIME_BOUNDS, 0))
    counts_steps = snapshot.steps_begun or snapshot.graph_launches is not None
    zeros = {kind.label: none_yet for kind in _KINDS_FROM_THE_START if counts_steps}
    for kind, times in (zeros | snapshot.step_times).items():
        for bound, steps in (times.at_most | {"+Inf": times.steps}).items():
            yield _Sample(_HISTOGRAM, steps, {"kind": kind, "le": bound}, "_bucket")
        yield _Sample(_HISTOGRAM, times.total_ns / 1e9, {"kind": kind}, "_sum")
        yield _Sample(_HISTOGRAM, times.steps, {"kind": kind}, "_count")


def _flat(steps: dict[str, dict[str, int]]) -> dict[tuple[str, str], int]:
    return {(kind, path): count for kind, paths in steps.items() for path, count in paths.items()}
