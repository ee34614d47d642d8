"""A service that restarts writes into the same run folder. One start is reported at a time."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from gpuprobe.model.trace import PastStart, Trace
from gpuprobe.model.wall_clock import unix_times
from gpuprobe.readers.common.merging import FolderTrace, absorb_all, differing_batch
from gpuprobe.readers.common.workers import (
    Worker,
    by_host,
    creation_time,
    forget_step_numbers,
    spells,
    workers_of,
)
from gpuprobe.util.errors import InputError
from gpuprobe.util.words import some_of


def latest_start(folder: Path, files: Mapping[Path, Trace], is_open: bool) -> FolderTrace:
    """`is_open`: `env` made the folder, so that anything at all may have written into it."""
    kept: list[Worker] = []
    left_out: set[Path] = set()
    trace = FolderTrace()
    every = workers_of(files.items())
    sources = {worker.source for worker in every}
    for host, workers in by_host(every).items():
        *earlier, latest = spells(workers)
        if earlier and is_open and any(worker.process.rank is None for worker in workers):
            raise InputError(
                folder,
                f"processes on {host} ran one after another and have no rank numbers, so they "
                "may be several starts",
                f"give the files of one start; the latest has {_paths(latest)}",
            )
        replaced = _replaced(workers)
        trace.starts[host] = 1 + max(Counter(w.process.rank for w in replaced).values(), default=0)
        if not replaced:
            kept += workers
            continue
        current = [worker for worker in latest if worker not in replaced]
        old = [worker for worker in workers if worker not in current]
        kept += current
        left_out |= {worker.source for worker in old}
        front_ends = _front_ends([worker for spell in earlier for worker in spell], files) - sources
        left_out |= front_ends
        for spell in spells(old):
            own = _front_ends(spell, files) & front_ends
            front_ends -= own
            own |= {worker.source for worker in spell}
            parts = [file for path, file in files.items() if path in own]
            began = unix_times(spell[0].process, np.array([spell[0].first]))
            trace.past_starts.append(PastStart(None, int(began[0]), partial(_joined, parts)))
        trace.caveats.append(
            f"The workers on {host} were started more than once. The figures are those of the "
            f"latest start. For an earlier one, give --until, or its files: {_names(old)}."
        )
        if died := {worker.process.rank for worker in latest if worker in replaced}:
            for worker in current:
                worker.process.was_restarted_at = (
                    worker.first if worker.process.rank in died else None
                )
            forget_step_numbers(current)
            trace.caveats.append(f"Some ranks on {host} were restarted while others went on.")

    trace.caveats += _lost_successors(kept, files)
    left_out -= {worker.source for worker in kept}
    absorb_all(trace, [file for path, file in files.items() if path not in left_out])
    for one, other in combinations(kept, 2):
        if sign := _sign_of_two_runs(one, other, trace, is_open):
            raise InputError(
                folder,
                f"it holds a second run ({sign})",
                f"give the files of one run from {one.source.parent}, and next time use a new "
                "folder for each job",
            )
    return trace


def _joined(files: Sequence[Trace]) -> Trace:
    absorb_all(trace := Trace(), files)
    return trace


def _lost_successors(workers: Sequence[Worker], files: Mapping[Path, Trace]) -> Iterator[str]:
    """A file that lost its contents, made after a worker went quiet, may be its next start."""
    known = {worker.source for worker in workers}
    for path, file in files.items():
        if path not in known and (
            file.lacks_processes or any(process.ends_early for process in file.processes)
        ):
            for worker in workers:
                if worker.last < (creation_time(path) or 0):
                    worker.process.ends_early = True
                    yield f"The recording {path.name} may be a later start, whose steps were lost."


def _same_rank(one: Worker, other: Worker) -> bool:
    return one.process.rank is not None and one.process.rank == other.process.rank


def _replaced(workers: Sequence[Worker]) -> set[Worker]:
    """Those whose rank number another process took after they had gone quiet."""
    last_taken = {w.process.rank: w.first for w in sorted(workers, key=lambda w: w.first)}
    return {
        w for w in workers if w.process.rank is not None and w.last < last_taken[w.process.rank]
    }


def _front_ends(workers: Sequence[Worker], files: Mapping[Path, Trace]) -> set[Path]:
    """What was created on the host of these workers before the last of them."""
    if not workers:
        return set()
    host, newest = workers[0].process.host, max(creation_time(w.source) or 0 for w in workers)
    return {
        path
        for path, trace in files.items()
        if any(p.host == host for p in trace.processes) and (creation_time(path) or 0) < newest
    }


def _sign_of_two_runs(one: Worker, other: Worker, trace: Trace, is_open: bool) -> str | None:
    on_two_hosts = one.process.host != other.process.host
    if _same_rank(one, other) and (is_open or on_two_hosts):
        # They ran at once, or on hosts whose clocks cannot say which came later.
        places = (f"{w.source.name} on {w.process.host}" for w in (one, other))
        return f"rank {one.process.rank} is both {' and '.join(places)}"
    return differing_batch(one.process, other.process, trace) if on_two_hosts else None


def _paths(workers: Iterable[Worker]) -> str:
    return shlex.join(sorted({str(worker.source) for worker in workers}))


def _names(workers: Sequence[Worker]) -> str:
    newest_first = sorted(workers, key=lambda worker: -worker.first)
    return some_of([f"{w.source.parent.name}/{w.source.name}" for w in newest_first], 8)
