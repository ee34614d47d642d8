"""Turns any input into one Trace. Inputs are told apart by content, and never written to."""

from collections.abc import Sequence
from pathlib import Path

from gpuprobe.model.selection import Choice
from gpuprobe.model.trace import Trace
from gpuprobe.readers.forms import Form, identify
from gpuprobe.readers.listing import families, files_in
from gpuprobe.readers.log_matching import DecodePaths
from gpuprobe.readers.recording import run_folder
from gpuprobe.readers.recording.sealed.filling import Depth, fill
from gpuprobe.readers.sources import Sources, read_file
from gpuprobe.util.errors import AbsentTraceError, ForeignFileError, InputError, ResultFileError
from gpuprobe.util.files import unreadable

__all__ = ["is_input", "open_inputs", "read_inputs"]


def read_inputs(paths: Sequence[Path], decode_paths: DecodePaths = lambda _: set()) -> Trace:
    """With every step that they have kept. `decode_paths` helps to keep another run's log out."""
    return fill(open_inputs(paths, decode_paths), Choice(), Depth.SINGLES)


def open_inputs(paths: Sequence[Path], decode_paths: DecodePaths) -> Trace:
    """Recordings come as outlines, to be filled with the steps that are wanted."""
    try:
        files = {path: list(files_in(path)) for path in paths}
        if not any(files.values()) and not any(map(Path.is_dir, paths)):
            raise InputError(paths[0], "it is only a part of a recording", "give its run folder")
        sources = Sources()
        for family in families([file for found in files.values() for file in found], paths):
            sources.read_family(family)
        for path, found in files.items():
            sources.require_a_trace(path, found)
        return sources.merged(decode_paths)
    except OSError as error:
        raise unreadable(paths[0], error) from error


def is_input(file: Path, paths: Sequence[Path]) -> bool:
    """Whether writing to `file` would destroy something that `paths` hold."""
    for path in filter(Path.exists, paths):
        if file.samefile(path):
            return True
        in_folder = path.resolve() in file.resolve().parents
        if in_folder and (run_folder.owns(file.resolve()) or _is_a_trace(file)):
            return True
    return False


def _is_a_trace(file: Path) -> bool:
    """An earlier report in the same folder is not, and may be replaced."""
    try:
        if identify(file) == Form.TORCH_JSON:
            read_file(file, Form.TORCH_JSON)
    except ForeignFileError as error:
        return isinstance(error, ResultFileError)
    except AbsentTraceError:
        pass
    return True
