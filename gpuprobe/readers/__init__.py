"""Turns any input into one Trace. Inputs are told apart by content, and never written to."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gpuprobe.errors import ForeignFileError, InputError
from gpuprobe.readers import nsys_sqlite, recording, run_folder, torch_json
from gpuprobe.readers.merging import merge
from gpuprobe.trace import Trace
from gpuprobe.words import some_of

# Each format: whether a file's first bytes are its own, and its reader.
FORMATS: tuple[tuple[Callable[[bytes], bool], Callable[[Path], Trace]], ...] = (
    (recording.recognises, recording.read),
    (nsys_sqlite.recognises, nsys_sqlite.read),
    (torch_json.recognises, torch_json.read),
)


def read_inputs(paths: Sequence[Path]) -> Trace:
    sources: dict[Path, Trace] = {}
    skipped: list[str] = []
    for path in paths:
        try:
            found = list(_read_input(path, skipped))
        except OSError as error:
            cause = (error.strerror or "cannot be read").lower()
            raise InputError(Path(error.filename or path), cause, "check the path") from error
        if not found:
            held = f"only {some_of(skipped)}" if skipped else "nothing"
            raise ForeignFileError(path, f"the folder holds no trace, {held}")
        for source, trace in found:
            if not any(source.samefile(earlier) for earlier in sources):
                sources[source] = trace
    merged = merge(sources)
    if skipped:
        merged.caveats.append(f"Passed over, as not traces: {some_of(skipped)}.")
    return merged


def is_input(file: Path, paths: Sequence[Path]) -> bool:
    """Whether writing to `file` would destroy something that `paths` hold."""
    for path in filter(Path.exists, paths):
        if file.samefile(path):
            return True
        if path.resolve() in file.resolve().parents:
            if run_folder.owns(file.resolve()):
                return True
            # An earlier report in the same folder may be replaced.
            with suppress(ForeignFileError):
                _read_file(file)
                return True
    return False


def _read_input(path: Path, skipped: list[str]) -> Iterator[tuple[Path, Trace]]:
    if not path.is_dir():
        yield path, _read_file(path)
    elif run_folder.recognises(path):
        yield path, run_folder.read(path)
    else:
        for entry in sorted(path.iterdir()):
            is_folder_link = entry.is_symlink() and entry.is_dir()
            if entry.name.startswith(".") or (is_folder_link and not run_folder.recognises(entry)):
                continue
            try:
                yield from _read_input(entry, skipped)
            except ForeignFileError:
                skipped.append(entry.name)


def _read_file(path: Path) -> Trace:
    os.stat(path)  # A missing file is reported as such.
    if not path.is_file():
        raise ForeignFileError(path, "not a regular file", "save the trace to a file first")
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise ForeignFileError(path, "the file is empty", "export or copy the trace again")
    for recognises, read in FORMATS:
        if recognises(head):
            return read(path)
    if head.startswith(b"NVIDIA Tegra Profiler Report"):
        raise ForeignFileError(
            path, "an nsys report, not its export", "run `nsys export -t sqlite` on it first"
        )
    raise ForeignFileError(path, "not a trace that gpuprobe reads")
