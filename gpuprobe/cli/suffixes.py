"""What the suffix of `-o` asks for. No file is written in another format than its name says."""

import sys
from enum import Enum
from pathlib import Path
from typing import TypeVar

from gpuprobe.util.errors import GpuprobeError, InputError

_Format = TypeVar("_Format", bound=Enum)

# The first suffix of each is the one to suggest.
_SUFFIXES = {
    "text": (".txt",),
    "json": (".json",),
    "csv": (".csv",),
    "markdown": (".md", ".markdown"),
    "html": (".html", ".htm"),
    "perfetto": (".pftrace", ".perfetto-trace"),
}
_FORMAT_OF = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_NEVER_WRITTEN = (
    *(".jsonl", ".ndjson", ".tsv", ".parquet", ".xlsx", ".xls", ".sqlite", ".yaml", ".yml"),
    *(".toml", ".xml", ".pdf", ".docx", ".rst", ".ipynb", ".png", ".svg", ".jpg", ".jpeg"),
    *(".gz", ".zst", ".xz", ".bz2", ".zip"),
)


def _named_by(output: Path | None) -> str | None:
    """None for plain text, and for a suffix that says nothing."""
    suffix = output.suffix.lower() if output else ""
    name = suffix if suffix in _NEVER_WRITTEN else _FORMAT_OF.get(suffix)
    return None if name == "text" else name


def chosen_format(
    command: str, formats: type[_Format], given: _Format | None, output: Path | None
) -> _Format:
    """`--format` overrules the suffix."""
    own = {form.value: form for form in formats}
    name = given.value if given else _named_by(output) or "text"
    if output and name not in own:
        endings = ", ".join(_SUFFIXES[one][0] for one in own)
        cause = f"`{command}` does not write {output.suffix} files"
        raise InputError(output, cause, f"end the name in one of {endings}, or give --format")
    if name in ("html", "perfetto") and output is None and sys.stdout.isatty():
        raise GpuprobeError(
            f"--format {name} is not for a terminal; add -o {command}{_SUFFIXES[name][0]}"
        )
    return own[name]


def require_json_name(output: Path) -> None:
    if _named_by(output) not in (None, "json"):
        raise InputError(output, "-o saves only JSON", "end the name in .json")


def folder_name(output: Path | None) -> Path | None:
    """Whoever writes `-o result.json` expects a file."""
    if output and _named_by(output) and not output.is_dir():
        remedy = "leave out the suffix, and for a file redirect what the command prints"
        raise InputError(output, "-o names a folder here, not a file", remedy)
    return output
