"""Gives outlined processes the steps that were asked for, at a cost that goes with those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Trace
from gpuprobe.model.wall_clock import trace_end
from gpuprobe.readers.recording.sealed import sampling
from gpuprobe.readers.recording.sealed.kept_steps import KeptSteps
from gpuprobe.readers.recording.sealed.process_file import ProcessFile
from gpuprobe.readers.recording.sealed.reader import Reader
from gpuprobe.readers.recording.sealed.side_files import SideFiles, side_files_in
from gpuprobe.util.words import some_of


class Depth(Enum):
    SUMMARY = auto()  # Every chosen step is counted, and of a long choice a sample is read singly.
    SINGLES = auto()  # Every chosen step that is still kept is read, and no other is counted.
    RANGES = auto()  # All that are kept, since another pattern is to choose the steps among them.


def readers_of(trace: Trace, choice: Choice) -> dict[int, Reader]:
    """By the place of their process in the trace."""
    folders: dict[Path, dict[str, SideFiles]] = {}
    end = trace_end(trace) if choice.last else None
    readers = {}
    for place, process in enumerate(trace.processes):
        if isinstance(file := process.source, ProcessFile):
            folder = file.path.parent
            if folder not in folders:
                folders[folder] = side_files_in(folder)
            kept = KeptSteps(file, folders[folder][file.path.name.partition(".")[0]])
            readers[place] = Reader(process, kept, choice, end)
    return readers


def emptied(trace: Trace) -> Trace:
    return replace(trace, processes=[], caveats=list(trace.caveats))


def fill(trace: Trace, choice: Choice, depth: Depth) -> Trace:
    """Processes of other sources stay as they are."""
    if not (readers := readers_of(trace, choice)):
        return trace
    groups: dict[int | None, list[range]] = {}
    for reader in readers.values():
        if not groups.get(reader.outline.group):
            groups[reader.outline.group] = sampling.sample_windows(reader.windows_of(reader.steps))
    filled = emptied(trace)
    for place, process in enumerate(trace.processes):
        if place not in readers:
            filled.processes.append(process)
            continue
        reader = readers[place]
        if depth == Depth.SUMMARY:
            reader.summarise(filled, groups[process.group])
        elif depth == Depth.SINGLES and not reader.is_short:
            reader.read(reader.steps, filled)
        else:
            reader.read(range(reader.file.steps), filled)
            last = filled.processes[-1]
            if depth == Depth.RANGES:
                last.lost_steps = reader.file.steps - int(last.ranges.closed.sum())
    for reader in readers.values() if depth == Depth.SUMMARY else ():
        reader.kept.check_latest()
    filled.caveats = list(dict.fromkeys([*damage_caveats(list(readers.values())), *filled.caveats]))
    return filled


def damage_caveats(readers: Sequence[Reader]) -> Iterator[str]:
    if names := sorted(name for reader in readers for name in reader.kept.side.damaged):
        yield (
            f"Some sealed steps or timing windows are damaged, in {some_of(names)}. The rest was "
            "read, and counts do not rest on them."
        )
