"""How the relay hands lines to the saver. Standard library alone, for the relay.

Each batch comes after its length, so half of one is never taken for whole lines.
"""

import os

# It ends a line that was too long to keep whole.
SHORTENED = b" [gpuprobe: the rest of this line is left out]\n"
_LENGTH_BYTES = 4


def framed(lines: bytes) -> bytes:
    return len(lines).to_bytes(_LENGTH_BYTES, "little") + lines


def read_frame(descriptor: int) -> bytes | None:
    """None once the relay has ended."""
    length = _read_exactly(descriptor, _LENGTH_BYTES)
    return length and _read_exactly(descriptor, int.from_bytes(length, "little"))


def _read_exactly(descriptor: int, length: int) -> bytes | None:
    data = bytearray()
    while len(data) < length:
        if not (more := os.read(descriptor, length - len(data))):
            return None
        data += more
    return bytes(data)


def log_note(remark: str) -> bytes:
    """A line of ours in the saved output."""
    return f"gpuprobe: {remark}\n".encode()


def start_note(start: int) -> bytes:
    return log_note(f"start {start} of this run begins here")
