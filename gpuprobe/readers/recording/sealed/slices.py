"""Sums of neighbouring steps: those that the recorder stored, and the same made from spans."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from gpuprobe.model import recording_format as layout
from gpuprobe.model.recording_format import Records
from gpuprobe.readers.recording.sealed.frames import Frame
from gpuprobe.record.environment import LIBRARY
from gpuprobe.util.errors import GpuprobeError

# Of a slice's head, in and between its steps.
LAUNCH_TOTALS = ("graph_launches", "kernel_launches", "captured_launches")


@dataclass(frozen=True)
class Slice:
    head: np.void
    cells: Records
    bins: Records

    @classmethod
    def stored_in(cls, frame: Frame) -> "Slice":
        content = frame.content
        return cls(content.table("head")[0], content.table("cells"), content.table("bins"))

    @classmethod
    def of(cls, spans: Records, by_tokens: bool = True) -> "Slice":
        """Of one finished span or more, in order."""
        head, sizes = np.zeros(1, layout.SLICE_HEAD), np.zeros(2, np.uint64)
        cells = np.empty(len(spans), layout.CELL)
        bins = np.empty(len(spans) * len(layout.MEASURES), layout.BIN)
        spans = np.ascontiguousarray(spans)
        results = (array.ctypes.data for array in (head, cells, bins, sizes))
        if not _tally()(spans.ctypes.data, len(spans), by_tokens, *results):
            raise MemoryError
        return cls(head[0], cells[: sizes[0]].copy(), bins[: sizes[1]].copy())

    @property
    def steps(self) -> range:
        return range(int(self.head["first_step"]), int(self.head["end_step"]))


@cache
def _tally() -> Callable[..., bool]:
    """The recorder's own, so that steps are summed up in one way only."""
    try:
        tally = ctypes.CDLL(str(LIBRARY)).gpuprobe_tally
    except OSError as error:
        raise GpuprobeError(
            f"the recorder's library does not load ({error}); reinstall gpuprobe with pip"
        ) from error
    tally.restype = ctypes.c_bool
    tally.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, *[ctypes.c_void_p] * 4]
    return tally
