"""Sets a run's allreduces beside a benchmark's. The gain is a bound, and never negative."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import msgspec
import numpy as np

from gpuprobe.analysis.message_sizes import sizes_in_median_step
from gpuprobe.analysis.nccl_settings import Difference, compare_settings, settings_of_run
from gpuprobe.model.floor import Floor, Mode, Point
from gpuprobe.model.nccl_settings import Source
from gpuprobe.util.words import counted, duration, number, some_of, step_noun

if TYPE_CHECKING:  # The findings import this module.
    from gpuprobe.analysis.findings.case import Case

# From the closest to the loosest.
Match = Literal["exact", "interpolated", "nearest", "tokens", "fastest"]
_SAME_SIZE, _NEAR_SIZE = 1.01, 1.25
# NCCL changes protocol as messages grow, so a line between sizes further apart says little.
_WIDEST_GAP = 8
# Up to about here the time is latency, and hardly depends on the size.
_LATENCY_BYTES, _LATENCY_TOKENS = 64 << 10, 8
# Up to about here a host may issue eager calls more slowly than they run.
_HOST_PACED_BYTES = 1 << 20
# A benchmark also times the gaps between its kernels, so a run can beat it by about this much.
_STILL_A_FLOOR = 1.5
_CHOOSE_GPUS = ("CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES")


class RunAllreduces(NamedTuple):
    """Those of a typical step of one kind."""

    kind: str
    per_step: float
    bytes: int | None  # the commonest size
    tokens: int | None
    ranks: int | None
    mode: Mode | None
    backends: list[str]
    mixture: dict[int, float] | None = None  # where there are several sizes, the share of each
    size_is_mean: bool = False

    @property
    def shares(self) -> dict[int, float]:
        """Of each size, the commonest first."""
        return self.mixture or ({self.bytes: 1} if self.bytes else {})


class SizeFloor(msgspec.Struct):
    bytes: int
    count_per_step: float
    floor_ns: float | None = None


class FloorComparison(msgspec.Struct):
    source: str
    message: str
    notes: list[str] = []
    synthetic: bool = False
    kind: str | None = None
    allreduces: float | None = None
    ranks: int | None = None
    bytes_each: float | None = None  # null if they have several sizes
    sizes: list[SizeFloor] = []
    ns_each: float | None = None  # the transfer, where it is told from waiting
    includes_waiting: bool | None = None
    wait_ns_per_step: float | None = None
    floor_ns: float | None = None
    floor_mode: Mode | None = None
    size_match: Match | None = None
    setting: str | None = None
    run_has_setting: bool | None = None  # null unless the run was recorded with its variables
    gain_ns_per_step: float | None = None  # an upper bound
    settings_source: Source | None = None  # of the run's
    different_settings: list[Difference] | None = None  # null unless both sides show theirs


class _Reading(NamedTuple):
    ns: float
    match: Match
    points: Sequence[Point]
    note: str | None = None
    by_size: Sequence[float] = ()  # in the order of the run's `shares`


def allreduces_of(case: "Case", label: str) -> RunAllreduces | None:
    kind = case.kinds[label]
    if not (kind.allreduce and kind.allreduce.per_step.median) or label in ("dummy", "empty"):
        return None
    steps = case.steps_by_kind[label]
    # The same steps as the size is of.
    basis = steps.basis if steps.basis.size else steps.every
    tokens = basis.spread("padded_tokens") or basis.spread("tokens")
    every, inside = basis.spread("collectives"), basis.spread("collectives_in_graph")
    sizes = sizes_in_median_step(basis)
    return RunAllreduces(
        kind=label,
        per_step=kind.allreduce.per_step.median,
        bytes=next(iter(sizes.shares)) if sizes else None,
        tokens=sizes.tokens if sizes else (round(tokens.median) or None) if tokens else None,
        ranks=_group_size(case),
        mode=("graph" if 2 * inside.median > every.median else "eager")
        if every and inside
        else None,
        backends=kind.allreduce.backends,
        mixture=sizes.shares if sizes and len(sizes.shares) > 1 else None,
        size_is_mean=bool(sizes and sizes.is_mean),
    )


def _group_size(case: "Case") -> int | None:
    """None where the input may be any part of a group."""
    ranks, engine = case.analysis.all_ranks, case.engine
    if size := ranks[0].allreduce_ranks:
        return size
    if (engine.tensor_parallel or 0) > 1:
        return engine.tensor_parallel
    groups = [rank.process.group for rank in ranks]
    if len(set(groups)) > 1:
        size = max(map(groups.count, groups))
    else:
        size = (
            0 if engine.has_several_groups else max(case.analysis.trace.world_size or 0, len(ranks))
        )
    return size if size > 1 else None


def compare_with_floor(case: "Case", floor: Floor) -> FloorComparison:
    found = FloorComparison(floor.source, "", [], floor.synthetic, case.main_kind)
    run = allreduces_of(case, case.main_kind) if case.main_kind else None
    if floor.synthetic and not case.analysis.trace.synthetic:
        return _refused(found, "the benchmark is synthetic, and the run is not")
    if run is None:
        return _refused(
            found, f"the input shows no allreduce in a {step_noun(found.kind or 'unknown')}"
        )
    found.allreduces, found.ranks = run.per_step, run.ranks
    found.bytes_each = None if run.mixture else run.bytes
    found.sizes = [
        SizeFloor(size, round(share * run.per_step, 6)) for size, share in run.shares.items()
    ]
    measured = sorted({point.ranks for point in floor.points})
    if run.ranks is None and len(measured) == 1:
        found.notes.append(
            f"The input does not say how many ranks ran; the benchmark used {measured[0]}."
        )
    elif run.ranks not in measured:
        of = " and ".join(map(str, measured))
        return _refused(
            found,
            f"the benchmark used {of} ranks, and the run {run.ranks or 'one of these counts'}",
        )
    points = [point for point in floor.points if run.ranks in (None, point.ranks)]
    if (reading := _read_off(points, run)) is None:
        sizes = some_of([f"{size:,}" for size in sorted({point.bytes for point in points})], 6)
        own = some_of([f"{size:,}" for size in run.shares], 6)
        own = f"the run's are {own} bytes" if own else "the run's size is not known"
        if not run.bytes:
            found.notes.append(
                "Benchmark the run's message size: `gpuprobe allreduce --from INPUT --hidden N -o "
                "FILE`."
            )
        return _refused(found, f"the benchmark used messages of {sizes} bytes, and {own}")
    first = reading.points[0]
    found.floor_ns, found.size_match = reading.ns, reading.match
    found.floor_mode, found.setting = first.mode, first.setting
    for size, ns in zip(found.sizes, reading.by_size, strict=True):
        size.floor_ns = ns
    settings = settings_of_run(case.analysis, case.engine)
    found.settings_source = settings.source
    if first.setting:
        if settings.is_whole:
            own_value = settings.variables.get
            found.run_has_setting = all(own_value(k) == v for k, v in floor.best_variables.items())
        found.notes.append(
            f"That floor was measured with the sweep's best setting, `{first.setting}`."
        )
    found.different_settings, notes = compare_settings(settings, floor, bool(found.run_has_setting))
    found.notes += notes
    found.notes += filter(None, (_sizes_note(run, found), reading.note, _mode_note(run, reading)))
    elsewhere = _other_hosts(case, floor)
    _weigh(case, run, found, reading, "the benchmark's host" if elsewhere else "this host")
    found.notes += [*elsewhere, *_other_gpus(case, floor), *floor.notes]
    if floor.synthetic:
        found.message = f"Synthetic floor: {found.message}"
    return found


def benchmark_ns(case: "Case", run: RunAllreduces) -> float | None:
    """What one of these allreduces took in the case's benchmark, if that has their like."""
    floor = case.floor
    if floor is None or (floor.synthetic and not case.analysis.trace.synthetic):
        return None
    reading = _read_off([point for point in floor.points if point.ranks == run.ranks], run)
    return reading.ns if reading else None


def _refused(found: FloorComparison, why: str) -> FloorComparison:
    found.message = f"The run cannot be compared with the benchmark: {why}."
    return found


def _read_off(points: Sequence[Point], run: RunAllreduces) -> _Reading | None:
    """The lowest in the run's own mode, unless there the host and not the link set the pace."""
    series: dict[tuple[Mode, str | None], list[Point]] = {}
    for point in points:
        series.setdefault((point.mode, point.setting), []).append(point)
    readings = filter(None, (_at_sizes(one, run) for one in series.values()))

    def preference(reading: _Reading) -> tuple[bool, bool, float]:
        held_back = any(point.host_bound for point in reading.points)
        return held_back, reading.points[0].mode != (run.mode or "graph"), reading.ns

    return min(readings, key=preference, default=None)


def _at_sizes(points: Sequence[Point], run: RunAllreduces) -> _Reading | None:
    """The mean over a step's calls, each at its own size."""
    lowest = {point.bytes: point for point in sorted(points, key=lambda point: -point.ns)}
    if not run.shares:
        return _without_size(list(lowest.values()), run)
    each = [reading for size in run.shares if (reading := _at_size(lowest, size))]
    if len(each) < len(run.shares):
        return None
    times, notes = [one.ns for one in each], [one.note for one in each if one.note]
    return _Reading(
        float(np.dot(times, list(run.shares.values()))),
        max((one.match for one in each), key=get_args(Match).index),
        [point for one in each for point in one.points],
        " ".join(notes[:2] + [f"{len(notes) - 2:,} more were not measured."] * (len(notes) > 2)),
        times,
    )


def _at_size(lowest: Mapping[int, Point], size: int) -> _Reading | None:
    distance, near = min((max(own / size, size / own), own) for own in lowest)
    if distance <= _SAME_SIZE:
        return _Reading(lowest[near].ns, "exact", [lowest[near]])
    below = max((own for own in lowest if own < size), default=0)
    above = min((own for own in lowest if own > size), default=0)
    if 0 < above <= _WIDEST_GAP * below:
        ends = [lowest[below], lowest[above]]
        ns = float(np.interp(size, (below, above), [point.ns for point in ends]))
        note = f"The floor at {size:,.0f} bytes is interpolated between {below:,} and {above:,}."
        return _Reading(ns, "interpolated", ends, note)
    if distance <= _NEAR_SIZE:
        note = (
            f"The floor was measured at {near:,} bytes, the nearest size to the run's {size:,.0f}."
        )
        return _Reading(lowest[near].ns, "nearest", [lowest[near]], note)
    return None


def _without_size(points: Sequence[Point], run: RunAllreduces) -> _Reading | None:
    lack, tokens = "The input gives no message size, so the floor is", run.tokens
    for point in points:
        if tokens and point.tokens == tokens:
            note = f"{lack} the time for {counted(tokens, 'token')}, at {point.bytes:,} bytes."
            return _Reading(point.ns, "tokens", [point], note)
    is_small = tokens <= _LATENCY_TOKENS if tokens else run.kind not in ("prefill", "mixed")
    if not is_small or min(point.bytes for point in points) > _LATENCY_BYTES:
        return None
    point = min(points, key=lambda point: point.ns)
    note = (
        f"{lack} the fastest time measured, at {point.bytes:,} bytes. A larger message has less "
        "to gain."
    )
    return _Reading(point.ns, "fastest", [point], note)


def _sizes_note(run: RunAllreduces, found: FloorComparison) -> str | None:
    if run.size_is_mean:
        return "The input gives only the sum of a step's sizes, so they are assumed to be equal."
    each = [
        f"{number(size.count_per_step)} of {size.bytes:,} bytes at {_short(size.floor_ns or 0)}"
        for size in found.sizes
    ]
    return f"The floor is the mean over a step's calls: {some_of(each)}." if run.mixture else None


def _mode_note(run: RunAllreduces, reading: _Reading) -> str | None:
    if reading.points[0].mode == "graph":
        eager = (
            "The run's calls are eager, but the benchmark's ran in a CUDA graph, with no launch "
            "overhead."
        )
        return eager if run.mode == "eager" else None
    if any(point.host_bound for point in reading.points):
        return "The benchmark's eager calls were limited by the host, so the link may be faster."
    if run.mode == "graph":
        return (
            "The run's calls are in CUDA graphs, but the benchmark's were eager and may include "
            "launch overhead, so the host may be faster. `all_reduce_perf` times graphs with `-G "
            "100`."
        )
    return None


def _weigh(
    case: "Case", run: RunAllreduces, found: FloorComparison, reading: _Reading, host: str
) -> None:
    kind, floor_ns = case.kinds[run.kind], reading.ns
    assert kind.allreduce
    allreduce, calls = kind.allreduce, counted(run.per_step, "allreduce")
    own = " and ".join(name for name in run.backends if name != "NCCL")
    does = f"{'NCCL on ' * bool(own)}{host} takes {_short(floor_ns)}"
    each = allreduce.transfer_ns_each or allreduce.ns_each
    if each is None:
        total = duration(run.per_step * floor_ns)
        found.message = (
            f"{calls}, not timed; {does}, or {total} a step; the possible gain is not known."
        )
        return
    found.ns_each, found.includes_waiting = each.median, allreduce.transfer_ns_each is None
    if not own and _is_beaten(reading, each.median):
        found.message = (
            f"{calls} at {_short(each.median)}; the benchmark was slower, at {_short(floor_ns)}, "
            "so it is not a lower bound and the possible gain is not known."
        )
        return
    gain = max(each.median - floor_ns, 0) * run.per_step
    # What runs beside compute is already hidden, and a faster link would not win it again.
    budget = kind.budget or {}
    exposed = sum(part.median for name, part in budget.items() if name.startswith("comm_"))
    if exposed < 0.99 * gain:
        found.notes.append(
            f"Only {duration(exposed)} a step is exposed; the rest overlaps with compute."
        )
    found.gain_ns_per_step = gain = min(gain, exposed)
    to_gain = f"up to {duration(gain)} a step to gain" if gain else "nothing to gain"
    found.message = f"{calls} at {_short(each.median)}; {does}; {to_gain}."
    if own:
        found.notes.append(
            f"The run has allreduces by {own} kernels, which may do other work too. NCCL's "
            "settings do not affect them, so any gain needs a different backend."
        )
    if found.includes_waiting:
        found.notes.append(
            "The run's time may include waiting for a straggler, which a faster link would not "
            "shorten."
        )
    elif allreduce.wait_ns_each:
        found.wait_ns_per_step = wait = allreduce.wait_ns_each.median * run.per_step
        if wait >= 0.01 * each.median * run.per_step:
            found.notes.append(
                f"This excludes waiting for a straggler, which is another {duration(wait)} a step."
            )
    if kind.timed_steps_are_atypical or kind.rests_on_edge_steps:
        found.notes.append("The timed steps may not be typical: see the caveats.")


def _is_beaten(reading: _Reading, ns: float) -> bool:
    """Whether the run's time shows that something other than the link held the benchmark back."""
    host_paced = any(
        point.mode == "eager" and point.host_bound is not False and point.bytes <= _HOST_PACED_BYTES
        for point in reading.points
    )
    return reading.ns > ns * (1 if host_paced else _STILL_A_FLOOR)


def _other_hosts(case: "Case", floor: Floor) -> list[str]:
    named = {manifest.host for manifest in case.analysis.trace.manifests}
    named |= {rank.process.host for rank in case.analysis.all_ranks if rank.process.host}
    theirs, ours = ({host.split(".")[0] for host in hosts} for hosts in (floor.hosts, named))
    if theirs and ours and not theirs & ours:
        return [
            f"The floor was measured on {some_of(sorted(theirs))}, "
            f"and the run on {some_of(sorted(ours))}."
        ]
    return []


def _other_gpus(case: "Case", floor: Floor) -> list[str]:
    manifests = case.analysis.trace.manifests
    if not manifests or floor.environment is None:
        return []
    ours, theirs = manifests[0].environment, floor.environment
    names = [name for name in _CHOOSE_GPUS if ours.get(name) != theirs.get(name)]
    return [f"The run and the benchmark differ in {some_of(names)}."] if names else []


def _short(ns: float) -> str:
    return f"{ns / 1e3:.0f} µs" if 1e4 <= ns < 1e6 else duration(ns)
