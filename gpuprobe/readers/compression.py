"""A file's content, whether or not it is compressed."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from gpuprobe.errors import InputError

BLOCK_BYTES = 1 << 20


class Content:
    """Iterating gives the plain bytes in blocks of about BLOCK_BYTES, and shows the progress."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Set once the blocks have run out: the compressed stream ended early.
        self.is_cut_off = False

    def __iter__(self) -> Iterator[bytes]:
        with self.path.open("rb") as raw:
            file = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            try:
                while block := file.read1(BLOCK_BYTES):
                    yield block
            except EOFError:
                self.is_cut_off = True
            except (zlib.error, gzip.BadGzipFile) as error:
                raise InputError(self.path, "the gzip file is damaged", "copy it again") from error
