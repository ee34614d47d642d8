import json
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

# The standard encoder escapes all but ASCII, which keeps the output safe for any terminal.


def render_document(document: object) -> str:
    fields = msgspec.to_builtins(document)
    return json.dumps({"schema": fields.pop("schema"), **fields}, indent=2) + "\n"


def render_with_steps(head: object, rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    """A row to a line, streamed: a long run has millions."""
    yield json.dumps(msgspec.to_builtins(head))[:-1] + ', "steps": ['
    for index, row in enumerate(rows):
        yield (",\n" if index else "\n") + json.dumps(row)
    yield "\n]}\n"
