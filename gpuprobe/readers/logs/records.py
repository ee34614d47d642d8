"""Splits a line into who logged it, when, and the message.

A message counts only from its beginning, right after its logger's header. That is what keeps the
words of a logged prompt from passing for the engine's.
"""

import re

from gpuprobe.engines.known import dialects
from gpuprobe.engines.logs.dialect import CLOCK, FRACTION
from gpuprobe.engines.logs.record import Record
from gpuprobe.readers.logs.decoding import LONGEST_LINE

_COLOURS = re.compile(r"(?:\x1b|#033)\[[0-9;?]*[A-Za-z]|\ufeff")  # rsyslog spells the escape out.
_ZONE = r"(?:Z|[+-]\d\d:?\d\d)"
# Where a host or a zone's offset is lacking, only the pid tells a unit from "ValueError: ".
_UNIT_WITH_PID = r"(?:[\w.-]+ )?[\w.@/-]+\[\d+\]: ?"
_UNIT = rf"(?:{_UNIT_WITH_PID}|[\w.-]+ [\w.@/-]+: ?)"
# What something other than the engine puts before each line.
_OUTER = re.compile(
    "(?:"
    r"\[pod/[^\]]+\] ?"  # kubectl --prefix
    r"|[\w.-]+ +\|(?: |$)"  # docker compose
    rf"|\d{{4}}-\d\d-\d\dT{CLOCK}{FRACTION}[+-]\d\d:?\d\d {_UNIT}"  # journalctl -o short-iso
    rf"|\d{{4}}-\d\d-\d\dT{CLOCK}{FRACTION}Z {_UNIT_WITH_PID}"
    rf"|\d{{4}}-\d\d-\d\d[T ]{CLOCK}{FRACTION}{_ZONE}?(?: std(?:out|err) [FP]| \|)?(?: |$)"
    rf"|\[\d{{4}}-\d\d-\d\dT{CLOCK}{FRACTION}{_ZONE}?\] "
    rf"|(?:\w{{3}} [ \d]\d {CLOCK}{FRACTION}|\[ *\d+\.\d+\]|\d{{10}}\.\d+) {_UNIT}"  # journalctl
    rf"|\w{{3}} \d{{4}}-\d\d-\d\d {CLOCK} [\w+-]+ {_UNIT}"  # journalctl -o short-full
    r"| *\d+: |\[rank\d+\]: ?"  # srun --label, torch.distributed
    ")*"
)
# `docker logs --timestamps` repeats the time every 16 KiB of a line.
_DOCKER_SPLIT = 1 << 14
_DOCKER_TIME = re.compile(rf"\d{{4}}-\d\d-\d\dT{CLOCK}\.\d{{9}}Z ")
_PROCESS = (
    r"\((?P<process>[A-Za-z][\w.:-]*(?: rank=\d+| [A-Z]+\d+)*) pid=(?P<pid>\d{1,9})"
    r"(?:, ip=(?P<host>[^)]+))?\)(?: |$)"
)
_HEADERS = {name: re.compile(dialect.header) for name, dialect in dialects().items()}
_UVICORN = r"(?:INFO: {5}|ERROR: {4})"
_AT_PROCESS, _AT_UVICORN = re.compile(_PROCESS), re.compile(_UVICORN)
# An engine whose header has no level may log everything in uvicorn's format, after that header.
_AT_OTHER_LEVEL = re.compile(r"DEBUG: {4}|WARNING: {2}|CRITICAL: ")
_HEADS = (_PROCESS, *(header.pattern for header in _HEADERS.values()), _UVICORN)
_NEXT = re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(_HEADS)))  # The groups' names repeat.
# These hold a client's text, which reaches to the end of the line.
_ECHO = re.compile(
    r"Received request|Generated response|Request \S+ |Receive(?: OpenAI)?: |Finish: |Dumping "
    r'|\S+ - "[A-Z]+ |\{'
)
_ECHOING_SOURCE = re.compile(r"(?:^|/)(?:(?:request_)?logger|serving\w*|protocol)\.py$")
_OF_ONE_MACHINE = ("Worker", "VllmWorker", "EngineCore", "APIServer", "ApiServer")
_RAY_REPEAT = re.compile(r" ?\[repeated \d+x across cluster\].*")


def clean(line: bytes) -> str:
    text = _COLOURS.sub("", line[:LONGEST_LINE].decode(errors="ignore"))
    if len(line) > _DOCKER_SPLIT and _DOCKER_TIME.match(text):
        text = _DOCKER_TIME.sub("", text)
    outer = _OUTER.match(text)
    return text[outer.end() if outer else 0 :]


def begins_a_record(text: str, after: Record) -> bool:
    """As opposed to being the rest of `after`, which another process interrupted."""
    if _AT_PROCESS.match(text):
        return True
    return bool(after.header and _NEXT.match(text))


def split(text: str, has_clients: bool) -> list[Record]:
    """Processes that share a file may write into each other's lines, which then hold several."""
    records, at = [], 0
    while at < len(text):
        record, begins = _read_head(text, at)
        following = None if record.is_echo else _NEXT.search(text, begins)
        end = following.start() if following else len(text)
        # A client's text is logged in quotes.
        is_quoted = any(quote in text[begins:end] for quote in "'\"")
        if is_quoted and (has_clients or not (record.header or record.pid)):
            end = len(text)
        record.text, record.message = text[at:end], text[begins:end]
        if record.pid and "x across cluster]" in record.message:
            record.message = _RAY_REPEAT.sub("", record.message)
        records.append(record)
        at = max(end, at + 1)
    return records


def _read_head(text: str, at: int) -> tuple[Record, int]:
    record = Record()
    # Ray's prefix follows that of the process which passes the line on.
    while found := _AT_PROCESS.match(text, at):
        if record.pid and found["process"].startswith(_OF_ONE_MACHINE):
            if not (record.process or "").startswith(("Ray", "DPEngine", "EngineCoreActor")):
                return record, at
            record.process = found["process"]
        else:
            record.process, record.pid = found["process"], int(found["pid"])
            record.host = found["host"]
        at = found.end()
    for engine, header in _HEADERS.items():
        if found := header.match(text, at):
            parts, at = found.groupdict(), found.end()
            record.header, record.stamp, record.stamped_by = engine, parts["stamp"], engine
            record.level, record.source = parts.get("level"), parts.get("source")
            record.process = record.process or parts.get("label", "").strip() or None
            break
    found = _AT_OTHER_LEVEL.match(text, at) if record.header else None
    if record.level is None and (found := found or _AT_UVICORN.match(text, at)):
        record.header, record.level, at = "uvicorn", found[0].strip(": "), found.end()
    record.is_echo = bool(_ECHO.match(text, at) or _ECHOING_SOURCE.search(record.source or ""))
    return record, at
