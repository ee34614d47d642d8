"""Reads what was saved on another host: matrices, NCCL's log, or a run folder."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpuprobe.errors import InputError
from gpuprobe.hardware.topology.model import Topology
from gpuprobe.logs.decoding import BLOCK_BYTES, Decoder
from gpuprobe.readers import run_folder
from gpuprobe.readers.compression import Content
from gpuprobe.readers.nccl_log import NcclLog, NcclLogReader
from gpuprobe.readers.topo_matrix import MatrixReader
from gpuprobe.record.manifest import OUTPUT, Manifest, read_manifest

# With its escape byte, with the spellings that pasting leaves of that, or with none.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|#033|\u241b|\ufffd)\[[0-9;]*[mK]|\[[04]m")
_MAY_BE_COLOUR = re.compile(r"\[[0-9;]*[mK]")  # Many times as fast to search for.
_ACCEPTED = (
    "give the output of `nvidia-smi topo -m`, a log written under NCCL_DEBUG=INFO, or a run folder"
)


@dataclass
class Saved:
    run: Manifest | None = None
    matrix: Topology | None = None
    log: NcclLog | None = None
    caveats: list[str] = field(default_factory=list)


def read_saved(paths: Sequence[Path]) -> Saved:
    """All the inputs are taken to be of one host, as with NCCL_DEBUG_FILE's file for each rank."""
    saved, matrices, log = Saved(), MatrixReader(), NcclLogReader()
    last_matrix = paths[0]
    for path in paths:
        before = matrices.rows_read, log.messages_read
        try:
            is_run = run_folder.recognises(path)
            if is_run:
                saved.run = _manifest(path, saved.run)
            for file in _files(path, is_run):
                for lines in _lines(file, saved.caveats):
                    log.feed(lines)
                    matrices.feed("" if is_run else lines)
        except OSError as error:
            raise InputError(path, f"cannot read it ({error.strerror})", _ACCEPTED) from error
        last_matrix = path if matrices.rows_read > before[0] else last_matrix
        if not is_run and before == (matrices.rows_read, log.messages_read):
            raise InputError(path, "it has no GPU matrix and no line of NCCL's", _ACCEPTED)
    saved.matrix = matrices.result(last_matrix) if matrices.rows_read else None
    saved.log = log.result() if log.messages_read else None
    saved.caveats += matrices.caveats
    if saved.matrix and saved.run and saved.run.topology:
        raise InputError(last_matrix, "the run has a topology of its own", "give one of the two")
    return saved


def _manifest(folder: Path, earlier: Manifest | None) -> Manifest:
    if earlier:
        raise InputError(folder, "a second run folder", "give one at a time")
    if run := read_manifest(folder):
        return run
    raise InputError(folder, "its manifest is damaged", "copy the run folder again")


def _files(path: Path, is_run: bool) -> list[Path]:
    if is_run:
        return [file for file in [path / OUTPUT] if file.is_file()]
    return sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]


def _blocks(path: Path) -> Iterator[bytes]:
    if path.is_file() and (content := Content(path)).compression == "zstd":
        yield from content
    else:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def _lines(path: Path, caveats: list[str]) -> Iterator[str]:
    decoder = Decoder()

    def decoded() -> Iterator[bytes]:
        for block in _blocks(path):
            yield from decoder.feed(block)
        yield from decoder.finish()

    for lines in decoded():
        text = lines.decode(errors="replace")
        yield _COLOUR.sub("", text) if _MAY_BE_COLOUR.search(text) else text
    caveats += decoder.caveats()
