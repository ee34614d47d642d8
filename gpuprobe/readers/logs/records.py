"""Splits a line into who logged it, when, and the message.

A message counts only from its beginning, right after its logger's header. That is what keeps the
words of a logged prompt from passing for the engine's.
"""

import re
from dataclasses import dataclass

from gpuprobe.readers.logs.decoding import LONGEST_LINE

_COLOURS = re.compile(r"(?:\x1b|#033)\[[0-9;?]*[A-Za-z]|\ufeff")  # rsyslog spells the escape out.
_CLOCK = r"\d\d:\d\d:\d\d"
_FRACTION = r"(?:[.,]\d+)?"
_ZONE = r"(?:Z|[+-]\d\d:?\d\d)"
# Where a host or a zone's offset is lacking, only the pid tells a unit from "ValueError: ".
_UNIT_WITH_PID = r"(?:[\w.-]+ )?[\w.@/-]+\[\d+\]: ?"
_UNIT = rf"(?:{_UNIT_WITH_PID}|[\w.-]+ [\w.@/-]+: ?)"
# What something other than the engine puts before each line.
_OUTER = re.compile(
    "(?:"
    r"\[pod/[^\]]+\] ?"  # kubectl --prefix
    r"|[\w.-]+ +\|(?: |$)"  # docker compose
    rf"|\d{{4}}-\d\d-\d\dT{_CLOCK}{_FRACTION}[+-]\d\d:?\d\d {_UNIT}"  # journalctl -o short-iso
    rf"|\d{{4}}-\d\d-\d\dT{_CLOCK}{_FRACTION}Z {_UNIT_WITH_PID}"
    rf"|\d{{4}}-\d\d-\d\d[T ]{_CLOCK}{_FRACTION}{_ZONE}?(?: std(?:out|err) [FP]| \|)?(?: |$)"
    rf"|\[\d{{4}}-\d\d-\d\dT{_CLOCK}{_FRACTION}{_ZONE}?\] "
    rf"|(?:\w{{3}} [ \d]\d {_CLOCK}{_FRACTION}|\[ *\d+\.\d+\]|\d{{10}}\.\d+) {_UNIT}"  # journalctl
    rf"|\w{{3}} \d{{4}}-\d\d-\d\d {_CLOCK} [\w+-]+ {_UNIT}"  # journalctl -o short-full
    r"| *\d+: |\[rank\d+\]: ?"  # srun --label, torch.distributed
    ")*"
)
# `docker logs --timestamps` repeats the time every 16 KiB of a line.
_DOCKER_SPLIT = 1 << 14
_DOCKER_TIME = re.compile(rf"\d{{4}}-\d\d-\d\dT{_CLOCK}\.\d{{9}}Z ")
_PROCESS = (
    r"\((?P<process>[A-Za-z][\w.:-]*(?: rank=\d+| [A-Z]+\d+)*) pid=(?P<pid>\d{1,9})"
    r"(?:, ip=(?P<host>[^)]+))?\)(?: |$)"
)
_LEVEL = "DEBUG|INFO|WARNING|ERROR|CRITICAL"
_HEADER = (
    rf"(?P<level>{_LEVEL}) (?P<vllm>\d\d-\d\d {_CLOCK}){_FRACTION} \[?(?P<source>[\w./-]+):\d+\] ?"
    rf"|\[(?P<sglang>\d{{4}}-\d\d-\d\d {_CLOCK}){_FRACTION}(?P<label>(?: [A-Z_]+\d+)*)\] ?"
)
_UVICORN = r"(?:INFO: {5}|ERROR: {4})"
_AT_PROCESS, _AT_HEADER, _AT_UVICORN = map(re.compile, (_PROCESS, _HEADER, _UVICORN))
# Some releases of SGLang log everything in uvicorn's format, after their own stamp.
_AT_OTHER_LEVEL = re.compile(r"DEBUG: {4}|WARNING: {2}|CRITICAL: ")
_NEXT = re.compile(f"{_PROCESS}|{_HEADER}|{_UVICORN}")
# These hold a client's text, which reaches to the end of the line.
_ECHO = re.compile(
    r"Received request|Generated response|Request \S+ |Receive(?: OpenAI)?: |Finish: |Dumping "
    r'|\S+ - "[A-Z]+ |\{'
)
_ECHOING_SOURCE = re.compile(r"(?:^|/)(?:(?:request_)?logger|serving\w*|protocol)\.py$")
_OF_ONE_MACHINE = ("Worker", "VllmWorker", "EngineCore", "APIServer", "ApiServer")
_RAY_REPEAT = re.compile(r" ?\[repeated \d+x across cluster\].*")

Speaker = tuple[int | None, str | None]  # pid and host


@dataclass
class Record:
    text: str = ""  # with the engine's own prefixes, and no others
    message: str = ""
    header: str | None = None  # vllm, sglang or uvicorn: the last one before the message
    level: str | None = None
    source: str | None = None
    stamp: str | None = None
    process: str | None = None  # vLLM's name for it, or SGLang's label such as "DP0 TP1"
    pid: int | None = None
    host: str | None = None  # under Ray, of a process on another node
    is_echo: bool = False
    is_rejoined: bool = False  # its beginning was given before, as a record of its own

    @property
    def headers(self) -> tuple[str | None, ...]:
        """Of the loggers whose message it may be."""
        is_stamped = self.header == "uvicorn" and self.stamp
        return ("uvicorn", "sglang") if is_stamped else (self.header,)

    @property
    def speaker(self) -> Speaker:
        """SGLang's label is no part of it, since only the first line of a message has that."""
        return self.pid, self.host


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
    if found := _AT_HEADER.match(text, at):
        record.header, at = "vllm" if found["vllm"] else "sglang", found.end()
        record.level, record.source = found["level"], found["source"]
        record.stamp = found[record.header]
        record.process = record.process or (found["label"] or "").strip() or None
    found = _AT_OTHER_LEVEL.match(text, at) if record.header == "sglang" else None
    if record.header != "vllm" and (found := found or _AT_UVICORN.match(text, at)):
        record.header, record.level, at = "uvicorn", found[0].strip(": "), found.end()
    record.is_echo = bool(_ECHO.match(text, at) or _ECHOING_SOURCE.search(record.source or ""))
    return record, at
