"""Reads what was saved on another host: matrices, NCCL's log, nccl-tests, or a run folder."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import cast

from gpuprobe.hardware.allreduce.nccl_tests import Run, RunReader
from gpuprobe.hardware.doctor.nccl_log import NcclLog, NcclLogReader
from gpuprobe.hardware.doctor.topo_matrix import MatrixReader
from gpuprobe.model.manifest import OUTPUT, Manifest, read_manifest
from gpuprobe.model.phases import UP_PHASES
from gpuprobe.model.topology import Topology
from gpuprobe.readers.logs import ServerLog
from gpuprobe.readers.logs.decoding import Decoder
from gpuprobe.readers.logs.server_log import cut_off_caveat
from gpuprobe.readers.recording import run_folder
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import BLOCK_BYTES, SEARCHED_BYTES, Content
from gpuprobe.util.words import some_of

# With its escape byte, with the spellings that pasting leaves of that, or with none.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|#033|\u241b|\ufffd)\[[0-9;]*[mK]|\[[04]m")
_MAY_BE_COLOUR = re.compile(r"\[[0-9;]*[mK]")  # Many times as fast to search for.
_ACCEPTED = (
    "give the output of `nvidia-smi topo -m` or `all_reduce_perf`, a log written under "
    "NCCL_DEBUG=INFO, or a run folder"
)


@dataclass
class Saved:
    run: Manifest | None = None
    matrix: Topology | None = None
    log: NcclLog | None = None
    errors: list[str] = field(default_factory=list)  # NCCL's, as its callers report them
    benchmarks: list[Run] = field(default_factory=list)
    unfinished: bool = False  # in some file, ranks connect and no set-up ends
    unready: str | None = None  # a file in which a server starts NCCL, and does not become ready
    cut_off: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


def read_saved(paths: Sequence[Path]) -> Saved:
    """All the inputs are taken to be of one host, as with NCCL_DEBUG_FILE's file for each rank."""
    saved, matrices, log = Saved(), MatrixReader(), NcclLogReader()
    last_matrix = paths[0]
    for path in paths:
        rows_before = matrices.rows_read
        try:
            if run_folder.recognises(path):
                saved.run = _manifest(path, saved.run)
                if (path / OUTPUT).is_file():
                    _read_file(path / OUTPUT, saved, MatrixReader(), log)
                continue
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            unread = [
                file.name
                for file in files
                if (file != path and not file.is_file())
                or not _read_file(file, saved, matrices, log)
            ]
        except OSError as error:
            raise InputError(path, f"cannot read it ({error.strerror})", _ACCEPTED) from error
        last_matrix = path if matrices.rows_read > rows_before else last_matrix
        if len(unread) == len(files):
            raise InputError(path, "it has no GPU matrix and no NCCL output", _ACCEPTED)
        if unread:
            saved.caveats.append(
                f"These were skipped as folders or files with no NCCL output: {some_of(unread)}."
            )
    saved.matrix = matrices.result(last_matrix) if matrices.rows_read else None
    saved.log = log.result() if log.messages_read else None
    saved.errors = list(log.errors)
    saved.caveats += matrices.caveats
    if saved.matrix and saved.run and saved.run.topology:
        raise InputError(last_matrix, "the run has a topology of its own", "give one of the two")
    return saved


def _read_file(path: Path, saved: Saved, matrices: MatrixReader, log: NcclLogReader) -> bool:
    """Returns whether it held anything of use."""
    rows, messages = matrices.rows_read, log.messages_read
    connections, ends = log.connections_read, log.ends_read
    tests, server, decoder = RunReader(), ServerLog(), Decoder()
    content = Content(path, cast(BufferedReader, sys.stdin.buffer) if str(path) == "-" else None)

    def is_of_use() -> bool:
        return tests.has_found or matrices.rows_read > rows or log.messages_read > messages

    for blocks, lines in enumerate(_lines(content, decoder)):
        text = lines.decode(errors="replace")
        text = _COLOUR.sub("", text) if _MAY_BE_COLOUR.search(text) else text
        log.feed(text)
        matrices.feed(text)
        tests.feed(text)
        server.feed(lines)
        is_foreign = not (is_of_use() or server.is_recognised)
        if is_foreign and content.compression and blocks * BLOCK_BYTES > SEARCHED_BYTES:
            return False
    runs, state = tests.finish(), server.state()
    saved.benchmarks += runs
    saved.unfinished |= log.connections_read > connections and log.ends_read == ends and not runs
    uses_nccl = state.nccl_version or log.connections_read > connections
    if uses_nccl and state.phase != "unknown" and not (state.was_ready or state.phase in UP_PHASES):
        saved.unready = path.name
    saved.caveats += decoder.caveats()
    if caveat := cut_off_caveat(content):
        saved.caveats.append(caveat)
        saved.cut_off.append(path.name)
    return is_of_use()


def _manifest(folder: Path, earlier: Manifest | None) -> Manifest:
    if earlier:
        raise InputError(folder, "it is a second run folder", "give one at a time")
    if run := read_manifest(folder):
        return run
    raise InputError(folder, "its manifest is damaged", "copy the run folder again")


def _lines(content: Content, decoder: Decoder) -> Iterator[bytes]:
    yield from map(decoder.feed, content.utf8(is_search=True))
    yield decoder.finish()
