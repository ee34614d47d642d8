"""A process's files of sealed steps and of timing windows. Any of them may go at any moment."""

import os
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gpuprobe.model import recording_format as layout
from gpuprobe.readers.recording.sealed.frames import Frame, find_frames
from gpuprobe.readers.recording.sealed.process_file import read_bytes

_STEPS = re.compile(rf"(\d+-\d+)\.(\d+)-(\d+){re.escape(layout.STEPS_SUFFIX)}")
_WINDOW = re.compile(rf"(\d+-\d+)\.(\d+)-(\d+)-(\d+)-(\d){re.escape(layout.WINDOW_SUFFIX)}")


class StepsFile(NamedTuple):
    start: int
    first_step: int
    name: str


class WindowFile(NamedTuple):
    """A long window goes on in further files."""

    start: int
    working_step: int  # the same on all ranks of a group
    window: int
    cause: int
    name: str


@dataclass
class SideFiles:
    """Oldest first."""

    folder: Path
    steps: list[StepsFile] = field(default_factory=list)
    windows: list[WindowFile] = field(default_factory=list)
    damaged: set[str] = field(default_factory=set)  # of those that were read

    def frames_in(self, name: str) -> list[Frame]:
        try:
            status = (self.folder / name).stat()
            frames, damaged = _frames_in(self.folder / name, status.st_size, status.st_ctime_ns)
        except FileNotFoundError:
            return []
        self.damaged.update([name] if damaged else [])
        return frames

    def stretches(self, steps: range) -> Iterator[Frame]:
        """With those before the first of these steps, if they hold no step at all."""
        firsts = [file.first_step for file in self.steps]
        begin = max(bisect_left(firsts, steps.start) - 1, 0)
        for file in self.steps[begin : bisect_right(firsts, steps.stop)]:
            for frame in self.frames_in(file.name):
                is_between = steps.start <= frame.first_step == frame.end_step <= steps.stop
                if frame.overlaps(steps) or is_between:
                    yield frame

    def stretches_from(self, time: int) -> Iterator[Frame]:
        """From the last to begin before then."""
        begin = max(bisect_right([file.start for file in self.steps], time) - 1, 0)
        for file in self.steps[begin:]:
            frames = self.frames_in(file.name)
            yield from frames[max(bisect_right([f.start for f in frames], time) - 1, 0) :]


@lru_cache(maxsize=4)
def _frames_in(path: Path, *version: int) -> tuple[list[Frame], int]:
    return find_frames(read_bytes(path))


def with_neighbours(windows: Sequence[WindowFile], first: int, stop: int) -> list[WindowFile]:
    """A file's records reach a little into the times of its window's other files."""
    if 0 < first < len(windows) and windows[first - 1].window == windows[first].window:
        first -= 1
    if 0 < stop < len(windows) and windows[stop - 1].window == windows[stop].window:
        stop += 1
    return list(windows[first:stop])


def is_side_file(name: str) -> bool:
    return bool(_STEPS.fullmatch(name) or _WINDOW.fullmatch(name))


def side_files_in(folder: Path) -> dict[str, SideFiles]:
    """By the stem of their process's file. It has an entry for any stem."""
    found: dict[str, SideFiles] = defaultdict(lambda: SideFiles(folder))
    for name in os.listdir(folder) if folder.is_dir() else ():
        if match := _STEPS.fullmatch(name):
            found[match[1]].steps.append(StepsFile(int(match[2]), int(match[3]), name))
        elif match := _WINDOW.fullmatch(name):
            start, step, window, cause = map(int, match.groups()[1:])
            found[match[1]].windows.append(WindowFile(start, step, window, cause, name))
    for files in found.values():
        files.steps.sort()
        files.windows.sort()
    return found
