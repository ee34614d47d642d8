"""A clean log as the tools between a server and its user leave it."""

import gzip
import json
import re

import zstandard

TIME = "2026-08-04T07:38:50.123456789Z"
# Those that journalctl prints of any line from a service.
JOURNAL_FIELDS = {
    "__CURSOR": f"s={'0' * 32};i=1a2b;b={'0' * 32};m=1a2b3c;t=1a2b3c4d5e6f7;x={'0' * 16}",
    "__REALTIME_TIMESTAMP": "1785829130123456",
    "__MONOTONIC_TIMESTAMP": "1715004",
    **dict.fromkeys(("_BOOT_ID", "_MACHINE_ID", "_STREAM_ID", "_SYSTEMD_INVOCATION_ID"), "0" * 32),
    **dict.fromkeys(("_COMM", "SYSLOG_IDENTIFIER"), "vllm"),
    **{"_TRANSPORT": "stdout", "_HOSTNAME": "gpu-1", "_SYSTEMD_UNIT": "llm.service"},
    **{"_PID": "7", "_UID": "1000", "_GID": "1000", "PRIORITY": "6"},
}


def _lines(log):
    return log.split(b"\n")[:-1]


def _prefixed(prefix):
    return lambda log: b"".join(prefix.encode() + line + b"\n" for line in _lines(log))


def _pieces(line, size):
    return [line[at : at + size] for at in range(0, len(line), size)] or [line]


def _json_lines(entries):
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()


def colours(log):
    log = re.sub(rb"\(\w+ pid=\d+\)", b"\x1b[0;36m\\g<0>\x1b[0;0m", log)
    log = re.sub(rb"\b(INFO|WARNING|ERROR)(?=:| \d)", b"\x1b[32m\\1\x1b[0m", log)
    return re.sub(rb"\d\d-\d\d \d\d:\d\d:\d\d(?= \[)", b"\x1b[90m\\g<0>\x1b[0m", log)


def docker_json(log, size=16384):
    texts = (piece for line in _lines(log) for piece in _pieces(line.decode() + "\n", size))
    return _json_lines({"log": text, "stream": "stdout", "time": TIME} for text in texts)


def docker_timestamps(log):
    stamp = f"{TIME} ".encode()
    return b"".join(stamp + stamp.join(_pieces(line, 16384)) + b"\n" for line in _lines(log))


def cri(log, size=16384):
    def entries(line):
        *partial, last = _pieces(line, size)
        return [*(b"P " + piece for piece in partial), b"F " + last]

    head = f"{TIME} stdout ".encode()
    return b"".join(head + entry + b"\n" for line in _lines(log) for entry in entries(line))


def journal_json(log, always_bytes=False, alone=False):
    def message(line):
        return list(line) if always_bytes or re.search(rb"[\x1b\r]", line) else line.decode()

    fields = {} if alone else JOURNAL_FIELDS
    return _json_lines(fields | {"MESSAGE": message(line)} for line in _lines(log))


def _encoded(encoding):
    return lambda log: log.replace(b"\n", b"\r\n").decode().encode(encoding)


def _members(log):
    return b"".join(gzip.compress(piece, 1) for piece in _pieces(log, len(log) // 3 + 1))


FORMS = {
    "colours": colours,
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "journal-short": _prefixed("Aug 04 07:38:50 gpu-1 vllm[7]: "),
    "journal-short-iso": _prefixed("2026-08-04T07:38:50+0200 gpu-1 python3[7]: "),
    "journal-json": journal_json,
    "journal-json-bytes": lambda log: journal_json(log, always_bytes=True),
    "journal-json-bytes-alone": lambda log: journal_json(log, always_bytes=True, alone=True),
    "no-break-spaces": lambda log: log.replace(b", ", ",\N{NO-BREAK SPACE}".encode()),
    "docker-json": docker_json,
    "docker-compose": _prefixed("\x1b[36mllm-server-1  | \x1b[0m"),
    "docker-timestamps": docker_timestamps,
    "cri": cri,
    "cri-in-short-parts": lambda log: cri(log, 100),
    "kubectl-prefix": _prefixed(f"[pod/llm-6d4f/server] {TIME} "),
}
# These are of a whole file, and are undone where it is opened.
FILE_FORMS = {
    "utf-8-bom": _encoded("utf-8-sig"),
    "utf-16": _encoded("utf-16"),
    "invalid-bytes": lambda log: b"".join(b"\xff\xc3" + line + b"\x80\n" for line in _lines(log)),
    "gzip": lambda log: gzip.compress(log, 1),
    "gzip-members": _members,
    "zstd": zstandard.compress,
}
