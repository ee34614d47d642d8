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
    def __init__(self, path: Path) -> None:
        self.path = path
        data = np.fromfile(path, np.uint8)
        if len(data) < layout.HEADER.itemsize:
            raise InputError(path, "the recording is truncated", _COPY_AGAIN)
        self.header = header = data[: layout.HEADER.itemsize].view(layout.HEADER)[0]
        if header["magic"] == layout.MAGIC and header["version"] > layout.VERSION:
            raise InputError(
                path, f"recording format {header['version']} is too new", "upgrade gpuprobe"
            )
        first, size, count = (int(header[n]) for n in ("header_bytes", "block_bytes", "blocks"))
        sane = first >= layout.HEADER.itemsize and size >= 1024 and size % 8 == 0
        if header["magic"] != layout.MAGIC or not sane or header["timing"] > 2:
            raise self.damaged()
        # Counts would be missing from a shortened file, and their steps would look eager.
        if len(data) < first + count * size:
            raise InputError(path, "the recording is truncated", _COPY_AGAIN)
        self._blocks = data[first : first + count * size].reshape(count, size)
        heads = self._blocks[:, : layout.BLOCK_HEADER.itemsize].copy()
        self._block_headers = heads.view(layout.BLOCK_HEADER).ravel()

    def damaged(self) -> InputError:
        return InputError(self.path, "the recording is damaged", _COPY_AGAIN)

    def records(self, dtype: np.dtype[np.void]) -> Records:
        mine = self._block_headers["type"] == layout.RECORD_TYPES[dtype]
        if (self._block_headers["record_bytes"][mine] != dtype.itemsize).any():
            raise self.damaged()
        skip = layout.BLOCK_HEADER.itemsize
        used = (self._blocks.shape[1] - skip) // dtype.itemsize * dtype.itemsize
        slots = np.ascontiguousarray(self._blocks[mine, skip : skip + used]).ravel().view(dtype)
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
