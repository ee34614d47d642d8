"""What a file is, by its first plain bytes, and what to do about those that cannot be read."""

import re
from enum import Enum, auto
from pathlib import Path

from gpuprobe.readers.common.result_forms import result_form
from gpuprobe.readers.logs import server_log
from gpuprobe.readers.nsys import export as nsys_export
from gpuprobe.readers.nsys_csv import headers as csv_headers
from gpuprobe.readers.recording import process as recording
from gpuprobe.util.errors import AbsentTraceError, ForeignFileError, InputError, ResultFileError
from gpuprobe.util.files import Content, compression_of, text_decoder


class Form(Enum):
    RUN_FOLDER = auto()
    RECORDING = auto()
    TORCH_JSON = auto()
    NSYS_EXPORT = auto()
    NSYS_REPORT = auto()
    NSYS_CSV = auto()
    SERVER_LOG = auto()


_HEAD_BYTES = 4096
# A CSV's header may come after a good deal of other output.
_SEARCHED_BYTES = 1 << 16
_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
_STREAM = re.compile(rb"(U3w\[END\])?NVIDIA [\w ]{1,30} Stream ")
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.github\.com/spec/")
_TRACE_NAME = re.compile(r"\.(json|sqlite3?|nsys-rep|qdrep|qdstrm|gprec|[ct]sv)(\.gz|\.zstd?)?$")
# An empty file of such a name is as likely where output is about to go, or a skipped report.
_OUTPUT_NAME = re.compile(r"(?<!\.trace)\.json$|\.[ct]sv$")
_NAME_OF_A_RANK = re.compile(
    r"\.(trace\.json|sqlite3?|nsys-rep|qdrep|gprec)(\.(gz|zstd?|xz|bz2|lz4))?$"
)
_JSON_START = re.compile(r"\s*\{(?!\0)")
_PASTED_JSON = re.compile(r"(```|//).*\n\s*\{")
_UNMARKED_UTF16 = re.compile(rb"\0?([\s!-~]\0){8}")
_MAKERS = {"acceptance": "`gpuprobe accept`", "benchmark": "a serving benchmark"}
_AS_SQLITE = "if nsys made it, give the report, or run `nsys export -t sqlite`"
_OTHER_FORMS = (
    (rb"\x89HDF", "an HDF5 file", _AS_SQLITE),
    (rb"PAR1|ARROW1|\xff{4}..\0\0", "an Arrow or Parquet file", _AS_SQLITE),
    (rb'\{"data":\["\[Unknown\]"|data: "\[Unknown\]"', "nsys's JSON or text export", _AS_SQLITE),
    (rb'\{\s*"VmSystemInformation"', "nsys's info export", _AS_SQLITE),
    (rb'\s*\[\s*\{[^]]*"ph"', "a bare list of events", 'put it in {"traceEvents": ...}'),
    (rb"PK\x03\x04.*(\[Content_Types\]|xl/|opendocument)", "a spreadsheet", "save it as CSV"),
    (rb"PK\x03\x04", "a zip archive", "unpack it and give the folder"),
    (rb".{257}ustar", "a tar archive", "unpack it and give the folder"),
    (
        rb"\xfd7zXZ|BZh\d|7z\xbc\xaf|\x04\x22\x4d\x18",
        "compressed, but not with gzip or zstd",
        "decompress it first",
    ),
)


def identify(path: Path) -> Form:
    path.stat()  # A missing file is reported as such.
    if not path.is_file():
        raise ForeignFileError(path, "it is not a regular file", "save the trace to a file first")
    content = Content(path)
    searched = content.head(_SEARCHED_BYTES)
    head = searched[:_HEAD_BYTES]
    if not head and content.is_cut_off:
        raise _absent(path, f"the {content.compression} file is truncated", "copy it again")
    if not head:
        error = ForeignFileError if _OUTPUT_NAME.search(path.name) else _absent
        raise error(path, "the file is empty", "export or copy the trace again")
    if recording.recognises(head):
        return Form.RECORDING
    if nsys_export.recognises(head):
        return Form.NSYS_EXPORT
    if head.startswith(_REPORT_MAGIC):
        return Form.NSYS_REPORT
    _refuse_other_forms(path, head)
    text = text_decoder().decode(searched)
    if result := result_form(path, text):
        raise ResultFileError(path, _MAKERS[result])
    if _JSON_START.match(text) and not server_log.may_be_json_lines(text):
        return Form.TORCH_JSON
    if csv_headers.recognises(text, path):
        return Form.NSYS_CSV
    if server_log.recognises(path, text[:_HEAD_BYTES]):
        return Form.SERVER_LOG
    if csv_headers.has_a_table(text, path):
        return Form.NSYS_CSV
    if _PASTED_JSON.match(text):
        cause = "a code fence or a comment comes before its JSON"
        raise _unreadable(path, cause, "remove all that is not JSON")
    if _UNMARKED_UTF16.match(head):
        raise _unreadable(path, "it is UTF-16 with no byte-order mark", "save it as UTF-8")
    if content.compression:
        raise _unreadable(path, f"it is a {content.compression} file that holds no trace")
    raise _unreadable(path, "it is not a trace that gpuprobe reads")


def _unreadable(path: Path, cause: str, remedy: str = "") -> InputError:
    """A damaged rank must not be passed over as other files are."""
    if _NAME_OF_A_RANK.search(path.name):
        return AbsentTraceError(path, cause, remedy or "copy it again")
    return ForeignFileError(path, cause, remedy)


def names_a_trace(path: Path) -> bool:
    return bool(_TRACE_NAME.search(path.name))


def _absent(path: Path, cause: str, remedy: str) -> InputError:
    """With no content to go by, the name says whether a trace should have been here."""
    error = AbsentTraceError if names_a_trace(path) else ForeignFileError
    return error(path, cause, remedy)


def _refuse_other_forms(path: Path, head: bytes) -> None:
    if _LFS_POINTER.match(head):
        raise _absent(path, "it is a Git LFS pointer, not the file itself", "run `git lfs pull`")
    if _STREAM.match(head) or ".qdstrm" in path.suffixes:
        raise AbsentTraceError(
            path,
            "it is a .qdstrm, the raw stream that nsys leaves when it cannot finish its report",
            "run `QdstrmImporter -i` on it, from the host folder of the same nsys release",
        )
    if compression_of(head):
        raise _absent(path, "it is compressed twice", "decompress it once")
    for pattern, cause, remedy in _OTHER_FORMS:
        if re.match(pattern, head, re.DOTALL):
            raise _unreadable(path, f"it is {cause}", remedy)
