"""The baseline for JSON: a typed msgspec decode of the fields that any reader needs."""

import sys
from pathlib import Path

import msgspec


class Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    stream: int | None = None


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: Arguments | None = None


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]


if __name__ == "__main__":
    print(len(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Document).trace_events))
