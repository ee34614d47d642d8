"""The committed records of one process's recording, as numpy arrays."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpuprobe.model.recording_format import MAGIC, TIMING_MODES, WATCH_REFUSED, Records
from gpuprobe.readers.recording.blocks import layout
from gpuprobe.util.columns import Bools
from gpuprobe.util.errors import DamagedFileError

# Each thread that is killed while it writes leaves one slot empty. A lost page leaves more.
_LONGEST_HARMLESS_HOLE_BYTES = 3072
_BLOCK_HEADERS = {(number, dtype.itemsize) for number, dtype in layout.RECORDS.values()}


class RecordingFile:
    """Each method reads the file afresh, since its process may still be writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged = False
        #: The kinds of record that may have gone on beyond those that were read.
        self.cut_short: set[str] = set()

    def header(self) -> np.void:
        with self.path.open("rb") as file:
            return _checked_header(self.path, file.read(layout.HEADER.itemsize))

    def records(self, name: str) -> Records:
        """Those before the first damage."""
        number, dtype = layout.RECORDS[name]
        blocks, types, lost_blocks = self._blocks()
        skip = layout.BLOCK_HEADER.itemsize
        room = (layout.BLOCK_BYTES - skip) // dtype.itemsize * dtype.itemsize
        slots, mine = blocks[:, skip : skip + room].view(dtype), types == number
        # The marks are read first, so that what they vouch for was whole when it was read.
        marks = slots["committed"][mine].ravel()
        ended = slots["end"][mine].ravel() != 0 if dtype is layout.STEP else None
        records = blocks[mine, skip : skip + room].ravel().view(dtype)
        if ended is not None:
            records["end"] *= ended

        intact = _intact_slots(marks, records)
        self.damaged |= lost_blocks or intact < len(marks)
        if intact < len(marks) or (lost_blocks and marks[-1:].all()):
            self.cut_short.add(name)
        return records[:intact][marks[:intact] == 1]

    def _blocks(self) -> tuple[NDArray[np.uint8], NDArray[np.uint32], bool]:
        """The blocks before the first bad one, their types, and whether any were lost."""
        promised = int(self.header()["blocks"])
        body = np.memmap(self.path, np.uint8, "r").view(np.ndarray)[layout.HEADER_BYTES :]
        count = len(body) // layout.BLOCK_BYTES
        blocks = body[: count * layout.BLOCK_BYTES].reshape(count, layout.BLOCK_BYTES)
        heads = np.array(blocks[:, : layout.BLOCK_HEADER.itemsize]).view(layout.BLOCK_HEADER)[:, 0]
        good = _first_of(np.array([head not in _BLOCK_HEADERS for head in heads.tolist()], bool))
        return blocks[:good], heads["type"][:good], good < promised

    def texts(self) -> dict[int, dict[int, str]]:
        return _whole_texts(self.records("text"))


def _checked_header(path: Path, head: bytes) -> np.void:
    if len(head) < layout.HEADER.itemsize:
        raise DamagedFileError(path, "the recording is truncated")
    header: np.void = np.frombuffer(head, layout.HEADER, count=1)[0]
    sizes = (header["header_bytes"], header["block_bytes"])
    if (
        header["magic"] != MAGIC
        or sizes != (layout.HEADER_BYTES, layout.BLOCK_BYTES)
        or header["timing"] >= len(TIMING_MODES)
        or header["watch"] > WATCH_REFUSED
    ):
        raise DamagedFileError(path, "the recording is damaged")
    return header


def _whole_texts(records: Records) -> dict[int, dict[int, str]]:
    """For each kind of text, the complete ones by id, in the order written."""
    parts: dict[tuple[int, int, int], list[tuple[int, bytes]]] = defaultdict(list)
    for _, text_id, offset, total, kind, part in records.tolist():
        parts[text_id, kind, total].append((offset, part))
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    for (text_id, kind, total), pieces in sorted(parts.items()):
        whole = b"".join(part for _, part in sorted(pieces))
        if len(whole) >= total:
            texts[kind][text_id] = whole[:total].decode(errors="replace")
    return texts


def _first_of(flags: Bools) -> int:
    """The length if there is none."""
    return int(np.append(flags, True).argmax())


def _intact_slots(marks: NDArray[np.uint32], records: Records) -> int:
    """Up to a mark that no writer makes, or a hole too long for writers to have left."""
    if (marks == 1).all():
        return len(marks)
    intact = _first_of(marks > 1)
    written = np.flatnonzero(marks[:intact])
    empty_so_far = np.cumsum(records["committed"][:intact] == 0)[written]
    longest_hole = _LONGEST_HARMLESS_HOLE_BYTES // records.itemsize
    after_hole = _first_of(np.diff(empty_so_far, prepend=0) > longest_hole)
    if after_hole < len(written):
        intact = int(written[after_hole - 1]) + 1 if after_hole else 0
    # The damage may begin inside the record before.
    return intact if intact == len(marks) else max(intact - 1, 0)
