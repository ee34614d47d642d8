"""One process's file from `gpuprobe record`, of any format."""

from pathlib import Path

from gpuprobe.model import recording_format as layout
from gpuprobe.model.trace import Trace
from gpuprobe.readers.recording.blocks import process as blocks
from gpuprobe.readers.recording.sealed.outline import outline
from gpuprobe.readers.recording.sealed.process_file import ProcessFile, intact_headers, read_bytes
from gpuprobe.util.errors import InputError


def recognises(head: bytes) -> bool:
    return head.startswith(layout.MAGIC) or len(intact_headers(head)) > 0


def version_of(path: Path) -> int:
    """The present one, if the file is too damaged to say."""
    head = read_bytes(path, layout.RING_OFFSET)
    stated = int.from_bytes(head[len(layout.MAGIC) :][:4], "little") * head.startswith(layout.MAGIC)
    version = int(intact_headers(head)["version"].max(initial=0)) or stated or layout.VERSION
    if version > layout.VERSION:
        raise InputError(path, f"recording format {version} is too new", "upgrade gpuprobe")
    return version


def read(path: Path) -> Trace:
    """From format 3 on it is an outline, which sealed/filling.py gives its steps."""
    return blocks.read(path) if version_of(path) < 3 else outline(ProcessFile(path))
