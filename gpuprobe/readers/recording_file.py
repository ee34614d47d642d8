"""The committed records of one process's recording, as numpy arrays."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuprobe.errors import InputError
from gpuprobe.record import format as layout

Records = NDArray[np.void]

_COPY_AGAIN = "copy the run folder again"


class RecordingFile:
    """Each method reads the file afresh, since its process may still be writing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def damaged(self) -> InputError:
        return InputError(self.path, "the recording is damaged", _COPY_AGAIN)

    def header(self) -> np.void:
        truncated = InputError(self.path, "the recording is truncated", _COPY_AGAIN)
        found = np.fromfile(self.path, layout.HEADER, count=1)
        if not len(found):
            raise truncated
        header = found[0]
        if header["magic"] == layout.MAGIC and header["version"] > layout.VERSION:
            raise InputError(
                self.path, f"recording format {header['version']} is too new", "upgrade gpuprobe"
            )
        first, size, count = _extent(header)
        sane = first >= layout.HEADER.itemsize and size >= 1024 and size % 8 == 0
        if header["magic"] != layout.MAGIC or not sane or header["timing"] > 2:
            raise self.damaged()
        # Counts would be missing from a shortened file, and their steps would look eager.
        if self.path.stat().st_size < first + count * size:
            raise truncated
        return header

    def records(self, dtype: np.dtype[np.void]) -> Records:
        first, size, count = _extent(self.header())
        blocks = np.memmap(self.path, np.uint8, "r")[first : first + count * size]
        blocks = blocks.reshape(count, size)
        skip = layout.BLOCK_HEADER.itemsize
        heads = np.array(blocks[:, :skip]).view(layout.BLOCK_HEADER).ravel()
        if not np.isin(heads["type"], list(layout.RECORD_TYPES.values())).all():
            raise self.damaged()
        mine = heads["type"] == layout.RECORD_TYPES[dtype]
        if (heads["record_bytes"][mine] != dtype.itemsize).any():
            raise self.damaged()
        used = (size - skip) // dtype.itemsize * dtype.itemsize
        slots = np.ascontiguousarray(blocks[mine, skip : skip + used]).ravel().view(dtype)
        return slots[slots["committed"] == 1]

    def texts(self) -> dict[int, dict[int, str]]:
        """For each kind of text, the complete ones by id, in the order written."""
        parts: dict[tuple[int, int, int], list[tuple[int, bytes]]] = defaultdict(list)
        for _, text_id, offset, total, kind, part in self.records(layout.TEXT).tolist():
            parts[text_id, kind, total].append((offset, part))
        texts: dict[int, dict[int, str]] = defaultdict(dict)
        for (text_id, kind, total), pieces in sorted(parts.items()):
            whole = b"".join(part for _, part in sorted(pieces))
            if len(whole) >= total:
                texts[kind][text_id] = whole[:total].decode(errors="replace")
        return texts


def _extent(header: np.void) -> tuple[int, int, int]:
    return int(header["header_bytes"]), int(header["block_bytes"]), int(header["blocks"])
