"""Joins the traces of several sources and hosts, and keeps two runs from passing for one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import combinations, product
from pathlib import Path

from gpuprobe.model.trace import Process, Trace
from gpuprobe.readers.common.captures import join_captures
from gpuprobe.readers.common.workers import (
    Worker,
    by_host,
    event_times,
    forget_step_numbers,
    spells,
    workers_of,
)
from gpuprobe.util.columns import UNKNOWN, at, find
from gpuprobe.util.errors import InputError, SecondRunError
from gpuprobe.util.words import some_of

# All the nodes of one run agree on these.
_SHARED_FACTS = ("name", "tensor_parallel", "pipeline_parallel", "data_parallel")
_APART = "on one host, one ended before the other began"
# Profilers stamp their files with the time of day. The ranks of one capture are never further
# apart than this, in seconds: on one host, on hosts that may be the same, on different hosts.
_SAME_HOST_GAP, _UNNAMED_HOST_GAP, _OTHER_HOST_GAP = 10, 600, 86_400


@dataclass
class FolderTrace(Trace):
    """A run folder's trace, with what tells it from the folders of other runs."""

    starts: dict[str | None, int] = field(default_factory=dict)  # for each host
    # When `record` began and ended, by its host's clock. The end is None while it runs.
    period: tuple[str, str | None] | None = None


def merge(sources: Mapping[Path, Trace]) -> Trace:
    sources = join_captures(sources)
    workers = {path: workers_of([(path, trace)]) for path, trace in sources.items()}
    for earlier, later in combinations(sources, 2):
        differences = _differences(
            sources[earlier], sources[later], workers[earlier], workers[later]
        )
        if difference := next(differences, None):
            raise SecondRunError(later, earlier, difference)
    merged = Trace()
    absorb_all(merged, list(sources.values()))
    recorded = [worker for worker in workers_of([(Path(), merged)]) if worker.process.was_recorded]
    hosts = sorted(filter(None, by_host(recorded)))
    if doubts := list(_doubts(recorded, list(sources.values()))):
        # Between hosts, ranges are paired by their order, which cannot be taken from them.
        if len(hosts) > 1 and any(_has_chosen_ranges(worker.process) for worker in recorded):
            raise InputError(
                list(sources)[-1],
                f"it may be a second run ({doubts[0]})",
                "give the files of one start, from each folder's processes/",
            )
        forget_step_numbers(recorded)
        merged.caveats += (
            f"These may be separate runs, so steps are not paired by number: {doubt}."
            for doubt in doubts
        )
    elif len(hosts) > 1:
        merged.caveats.append(
            f"The ranks are on {len(hosts)} hosts ({some_of(hosts)}), whose clocks are not "
            "compared. They are taken to be of one run, and only step numbers pair them."
        )
    return merged


def _has_chosen_ranges(process: Process) -> bool:
    return process.ranges_are_steps and len(process.ranges) > 0


def absorb_all(merged: Trace, traces: Sequence[Trace]) -> None:
    """`traces` are oldest first within each host, and in no order between hosts."""
    for trace in traces:
        merged.absorb(trace)
    # The front end knows the requested mode. Processes that it starts see an overwritten one.
    claims: dict[bool, dict[str | None, str]] = {False: {}, True: {}}
    for trace in traces:
        if trace.engine.requested_mode and trace.processes:
            only_workers = all(process.group is not None for process in trace.processes)
            claims[only_workers].setdefault(trace.processes[0].host, trace.engine.requested_mode)
    if modes := set((claims[False] or claims[True]).values()):
        merged.engine.requested_mode = modes.pop() if len(modes) == 1 else None


def differing_batch(one: Process, other: Process, merged: Trace) -> str | None:
    """The ranks of an engine's group run the same batches, which needs no clock to check."""
    # Under data-parallel attention, the ranks of one group each have a batch of their own.
    if one.group is None or one.group != other.group or (merged.engine.data_parallel or 1) > 1:
        return None
    mine, theirs = one.hook_steps, other.hook_steps
    rows = find(theirs.number, mine.number)
    for a, b in (
        (mine.requests, at(theirs.requests, rows)),
        (mine.tokens, at(theirs.tokens, rows)),
    ):
        if len(steps := mine.number[(a != b) & (a != UNKNOWN) & (b != UNKNOWN)]):
            return f"ranks {one.rank} and {other.rank} ran different batches in step {steps[0]}"
    return None


def _differences(
    a: Trace, b: Trace, a_workers: Sequence[Worker], b_workers: Sequence[Worker]
) -> Iterator[str]:
    pairs = list(product(a_workers, b_workers))
    for one, other in pairs:
        if clash := _clash(one, other) or differing_batch(one.process, other.process, a):
            yield clash
    if not any(one.process.was_recorded and other.process.was_recorded for one, other in pairs):
        yield from _differences_of_profiles(a, b, pairs)
        return
    facts = {name: (getattr(a.engine, name), getattr(b.engine, name)) for name in _SHARED_FACTS}
    facts["world size"] = a.world_size, b.world_size
    count_alone = all(trace.engine.traits.replicas_count_alone for trace in (a, b))
    if count_alone and {None, 1} & set(facts["data_parallel"]):
        # A replica of a dense model does not know of the others.
        del facts["data_parallel"], facts["world size"]
    for name, values in facts.items():
        if None not in values and values[0] != values[1]:
            yield f"{name} is {values[0]} in one and {values[1]} in the other"
    neighbours = [(one, other) for one, other in pairs if one.process.host == other.process.host]
    apart = neighbours and all(one.is_apart_from(other) for one, other in neighbours)
    if apart and not _recorded_at_once(a, b):
        yield _APART


def _differences_of_profiles(
    a: Trace, b: Trace, pairs: Sequence[tuple[Worker, Worker]]
) -> Iterator[str]:
    if pairs and a.world_size and b.world_size and a.world_size != b.world_size:
        yield f"world size is {a.world_size} in one and {b.world_size} in the other"
    for one, other in pairs:
        # A trace that was cut off may have lost its base time, which some releases write last.
        if any(w.process.recording or w.process.ends_early for w in (one, other)):
            continue
        hosts = {one.process.host, other.process.host}
        on_one = _UNNAMED_HOST_GAP if None in hosts else _SAME_HOST_GAP
        seconds = one.gap_to(other) // 10**9
        if seconds > (on_one if len(hosts) == 1 else _OTHER_HOST_GAP):
            yield f"one ended {timedelta(seconds=seconds)} before the other began"


def _clash(one: Worker, other: Worker) -> str | None:
    a, b = one.process, other.process
    if a.rank != b.rank:
        return None
    recorded = a.was_recorded and b.was_recorded
    if a.rank is not None and (recorded or a.host != b.host):
        return f"both have rank {a.rank}"
    # Containers may share a host name, and each counts its pids from 1.
    same_place = (a.host, a.pid, a.device) == (b.host, b.pid, b.device)
    if same_place and (not recorded or _first_event(a) == _first_event(b)):
        return f"both have process {a.pid}"
    return _APART if not recorded and one.is_apart_from(other) else None


def _first_event(process: Process) -> int | None:
    return min(event_times(process), default=None)


def _recorded_at_once(a: Trace, b: Trace) -> bool:
    if not (isinstance(a, FolderTrace) and isinstance(b, FolderTrace) and a.period and b.period):
        return False
    ends = [end for _, end in (a.period, b.period) if end is not None]
    return all(max(a.period[0], b.period[0]) < end for end in ends)


def _doubts(workers: Sequence[Worker], traces: Sequence[Trace]) -> Iterator[str]:
    for host, neighbours in by_host(workers).items():
        if len(neighbours) > 1 and len(spells(neighbours)) > 1:
            yield f"the ranks on {host} did not all work at the same time"
    starts = [item for t in traces if isinstance(t, FolderTrace) for item in t.starts.items()]
    if len({count for _, count in starts}) > 1:
        counts = some_of([f"{count} on {host}" for host, count in starts])
        yield f"the hosts recorded different numbers of starts, {counts}"
