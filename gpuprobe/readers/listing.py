"""The files that the inputs hold, in families: the forms of one capture share a name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuprobe.readers.common import cache
from gpuprobe.readers.forms import Form, identify, names_a_trace
from gpuprobe.readers.recording import run_folder
from gpuprobe.readers.recording.sealed.side_files import is_side_file
from gpuprobe.util.errors import InputError

_COMPRESSED = re.compile(r"\.(gz|zstd?)$")
_NSYS_FILE = re.compile(r"(.*)\.(?:sqlite|nsys-rep|qdrep|qdstrm)")
# `nsys stats -o` appends the report's name: today's, or that of releases before 2023.
_NSYS_CSV = re.compile(
    r"(.*)_(?:cuda_(?:api|gpu|kern)_|nvtx_(?!trace)|(?:osrt|um|mpi|openmp|openacc|wddm|dx1\d)_"
    r"|(?:opengl|vulkan)_|[a-z]+sum\b|(?:gpu|cudaapi|kernexec|nvtxpp)trace)[\w-]*\.[ct]sv"
)
# Copying a folder dates its files in any order, a moment apart.
_SAME_AGE_SECONDS = 2


@dataclass(frozen=True)
class Entry:
    path: Path
    is_named: bool  # by the user, as opposed to found in a folder
    form: Form | InputError  # or why it cannot be read


def files_in(path: Path) -> Iterator[Path]:
    """A run folder counts as one file."""
    if is_side_file(path.name):
        return  # It is read with its process's file.
    if not path.is_dir() or run_folder.recognises(path):
        yield path
        return
    for entry in sorted(path.iterdir()):
        is_folder_link = entry.is_symlink() and entry.is_dir() and not run_folder.recognises(entry)
        is_dangling_link = not entry.exists() and not names_a_trace(entry)
        is_hidden = entry.name.startswith(".") or entry.name == "lost+found"
        if not (is_hidden or is_folder_link or is_dangling_link or _is_the_cache(entry)):
            yield from files_in(entry)


def _is_the_cache(path: Path) -> bool:
    return path.is_dir() and path.resolve() == cache.location().resolve()


def identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def families(files: Sequence[Path], named: Sequence[Path]) -> list[list[Entry]]:
    """Each file once, and each family with its richest form first."""
    is_named = set(map(identity, named))
    unique: dict[tuple[int, int], Path] = {}
    for path in files:
        unique.setdefault(identity(path), path)
    found: dict[tuple[Path, str, bool], list[Entry]] = defaultdict(list)
    for key, path in unique.items():
        entry = Entry(path, key in is_named, _form_of(path))
        name = path.name if path.is_dir() else _COMPRESSED.sub("", path.name)
        of_nsys = not path.is_dir() and (_NSYS_FILE.fullmatch(name) or _NSYS_CSV.fullmatch(name))
        found[path.parent.resolve(), of_nsys[1] if of_nsys else name, bool(of_nsys)].append(entry)
    return [_richest_first(family) for family in found.values()]


def _form_of(path: Path) -> Form | InputError:
    try:
        return Form.RUN_FOLDER if path.is_dir() else identify(path)
    except InputError as error:
        return error


def is_outdated(entry: Entry, family: Sequence[Entry]) -> bool:
    """Whether nsys may have written another report over the one that `entry` was made from."""
    reports = [other.path.stat().st_mtime for other in family if other.form == Form.NSYS_REPORT]
    made = entry.path.stat().st_mtime + _SAME_AGE_SECONDS
    return entry.form != Form.NSYS_REPORT and made < max(reports, default=0)


def _richest_first(family: list[Entry]) -> list[Entry]:
    def order(entry: Entry) -> tuple[bool, bool, bool, int, int]:
        form = entry.form.value if isinstance(entry.form, Form) else None
        is_csv, outdated = entry.form == Form.NSYS_CSV, is_outdated(entry, family)
        return form is None, is_csv, outdated, form or 0, len(entry.path.name)

    return sorted(family, key=order)
