"""Nsight Systems reports. Only nsys can read them, so the user's own exports them for us."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuprobe.model.trace import Trace
from gpuprobe.readers.common import cache
from gpuprobe.readers.nsys import export
from gpuprobe.record.environment import INJECTION_VARIABLES
from gpuprobe.record.nsys import EXPORT_FLAGS, nsys_command
from gpuprobe.util.errors import InputError
from gpuprobe.util.files import BLOCK_BYTES, Content, decompress
from gpuprobe.util.progress import stage

_EXPORT = "export.sqlite"
_PROGRESS_BAR = re.compile(r"\[=*(\d+)%[= ]*\]|Processing \d+ events:")
_TOO_OLD = re.compile(r"version \(([^)]*)\), newer than your current version \(([^)]*)\)")
# A field of the report's last section, and what `nsys --version` prints.
_REPORT_VERSION = re.compile(rb"\x32[\x06-\x30](20\d\d\.\d+\.\d+)[\w.-]*:")
_NSYS_VERSION = re.compile(r"version (20\d\d\.\d+\.\d+)")
_UNKNOWN_FLAG = re.compile(r"unrecogni[sz]ed option", re.IGNORECASE)
_LAST_BYTES = b"[END]"
_TAIL_BYTES = 1 << 18
_OUTPUT_KEPT = 1 << 14
_FEWEST_FREE_BYTES = 16 << 20
_EXPORT_ELSEWHERE = "run `nsys export -t sqlite` where it was recorded and give the result"


def read(path: Path) -> Trace:
    state = _state(path)
    key = _key(path)
    with cache.entry(key) as kept, suppress(InputError):  # A damaged one is made again.
        if kept:
            return export.read(kept)
    nsys = shutil.which(nsys_command())
    if nsys is None:
        raise InputError(
            path,
            f"only nsys can read its reports, and {nsys_command()} was not found",
            f"put nsys on PATH or set GPUPROBE_NSYS to it, or {_EXPORT_ELSEWHERE}",
        )
    with cache.scratch() as folder:
        doubt = _export(os.path.abspath(nsys), path, folder)
        if _state(path) != state:
            raise InputError(path, "it changed while it was read", "wait until nsys has finished")
        try:
            trace = export.read(folder / _EXPORT)
        except InputError as error:
            error.path = path
            raise
        if doubt:  # It is not kept, so that a newer nsys is used once there is one.
            trace.caveats.append(f"{doubt}, so its export of {path.name} may lack events.")
        else:
            cache.keep(folder / _EXPORT, key)
    return trace


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _key(path: Path) -> str:
    """By content: a copy can put another report under the same name, size and date."""
    digest = hashlib.sha256(" ".join(EXPORT_FLAGS).encode())
    with path.open("rb") as file, stage(f"Reading {path.name}", path.stat().st_size) as advance:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()


def _export(nsys: str, path: Path, folder: Path) -> str | None:
    """Returns how nsys is too old, if it is and made an export anyway."""
    # nsys sees only plain names in a folder of ours: it may expand %, and write beside its input.
    report = folder / ("report.qdrep" if ".qdrep" in path.suffixes else "report.nsys-rep")
    content = Content(path)
    if content.compression:
        decompress(content, report)
    else:
        report.symlink_to(path.resolve())
    # Older releases know only the first flag.
    for flags in (EXPORT_FLAGS, EXPORT_FLAGS[:1]):
        command = [nsys, "export", *flags, f"--output={_EXPORT}", report.name]
        exit_code, output = _run(command, folder, path)
        if not (exit_code and _UNKNOWN_FLAG.search(output)):
            break
    with report.open("rb") as file:
        file.seek(max(0, report.stat().st_size - _TAIL_BYTES))
        tail = file.read()
    too_old = _too_old(output, tail, _run([nsys, "--version"], folder, path)[1])
    if not exit_code and (folder / _EXPORT).is_file():
        return too_old
    if too_old:
        remedy = f"set GPUPROBE_NSYS to a newer nsys, or {_EXPORT_ELSEWHERE}"
        raise InputError(path, too_old, remedy)
    if not tail.endswith(_LAST_BYTES):
        remedy = "copy it again, once nsys has finished writing it"
        raise InputError(path, "the nsys report is truncated", remedy)
    raise _failure(path, report, exit_code, output)


def _too_old(output: str, tail: bytes, version_output: str) -> str | None:
    """nsys does not always say so itself."""

    def release(version: str) -> list[int]:
        return list(map(int, version.split(".")[:2]))

    written, installed = _REPORT_VERSION.search(tail), _NSYS_VERSION.search(version_output)
    if said := _TOO_OLD.search(output):
        theirs, ours = said.groups()
    elif written and installed and release(written[1].decode()) > release(installed[1]):
        theirs, ours = written[1].decode(), installed[1]
    else:
        return None
    return f"nsys {ours} is older than the report, which is from {theirs}"


def _run(command: Sequence[str], folder: Path, path: Path) -> tuple[int, str]:
    """The exit code, and the end of the output."""
    try:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env={k: v for k, v in os.environ.items() if k not in INJECTION_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        cause = f"cannot run {command[0]} ({error.strerror})"
        raise InputError(path, cause, "set GPUPROBE_NSYS to a working nsys") from error
    output, percent = "", 0
    with child, stage(f"Exporting {path.name}", 100) as advance:
        assert child.stdout
        try:
            while data := os.read(child.stdout.fileno(), _OUTPUT_KEPT):
                output += data.decode(errors="replace")
                latest = max([percent, *map(int, filter(None, _PROGRESS_BAR.findall(output)))])
                advance(latest - percent)
                output, percent = _PROGRESS_BAR.sub("", output)[-_OUTPUT_KEPT:], latest
        except BaseException:
            child.kill()
            child.wait()
            raise
    return child.returncode, output


def _failure(path: Path, report: Path, exit_code: int, output: str) -> InputError:
    if shutil.disk_usage(report.parent).free < _FEWEST_FREE_BYTES:
        cause = f"its export does not fit in {report.parent.parent}"
        return InputError(path, cause, "set GPUPROBE_CACHE to a folder with more room")
    said = " ".join(output.replace(report.name, path.name).split())[-300:]
    return InputError(
        path,
        f"nsys could not export it ({said or f'exit code {exit_code}'})",
        f"it may be damaged or newer than this nsys: copy it again, or {_EXPORT_ELSEWHERE}",
    )
