"""Why an engine changed its graph mode, from what it logs as it does so."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from .native import Recorder

_LONGEST_MESSAGE = 300
_MOST_IN_A_WATCH = 8

# Each cause and its sign, of which the first that fits is taken.
_CAUSES = (
    ("speculation-with-backend", r"with spec-decode for attention backend (?P<subject>\w+)"),
    ("attention-backend", r"is not supported with (?P<subject>\w+) backend"),
    ("attention-backend", r"using (?P<subject>torch native|torch Flex)(?i: attention) backend"),
    ("compilation-mode", r"not compatible with compilation mode|with stock torch\.compile"),
    ("no-piecewise", r"requires piecewise capture|with empty splitting_ops"),
    ("attention-fusion", r"fuse_attn_quant is incompatible"),
    ("pooling", r"Pooling models do not support"),
    ("encoder-decoder", r"Encoder-decoder models do not support"),
    ("kv-connector", r"KV connector (?P<subject>\w+) requires PIECEWISE"),
    ("dynamic-speculation", r"Dynamic speculative decoding"),
    ("deepep", r"DeepEP: Disabling|because deepep_mode"),
    ("prefill-server", r"disabled for prefill server"),
)
# The mode that a message says was set. The first two are vLLM's words, the others SGLang's.
_NEW_MODE = re.compile(
    r"(?:[Ss]etting cudagraph_mode(?:=| to )|cudagraph_mode will be set to "
    r"|Overriding (?:cudagraph_mode )?(?:from )?(?:[\w.]+ )?to )(?:CUDAGraphMode\.)?([A-Z_]+)"
)
_TURNED_OFF = (
    ("NONE", r"EP: Disabling CUDA Graphs"),
    (
        "prefill=disabled",
        r"(?i)disabl(e|ing) (target )?(breakable |prefill |piecewise )+CUDA graph",
    ),
    ("decode=disabled", r"(?i)(^|, )cuda graph (and server warmup are|is) disabled"),
    ("decode=disabled", r"backend without CUDA graph"),
)
# It only repeats that something else has turned them off.
_NO_REASON = "because cuda_graph_config"


def read_downgrade(message: str) -> dict[str, str | None] | None:
    """The fields of a `Downgrade`, if this log message, without its prefix, tells of one."""
    if "graph" not in message.lower() or _NO_REASON in message:
        return None
    if found := _NEW_MODE.search(message):
        mode = found[1]
    else:
        mode = next((mode for mode, sign in _TURNED_OFF if re.search(sign, message)), None)
    if mode is None:
        return None
    downgrade = {"cause": "other", "mode": mode, "message": message[:_LONGEST_MESSAGE]}
    for cause, sign in _CAUSES:
        if found := re.search(sign, message):
            return downgrade | {"cause": cause} | found.groupdict()
    return downgrade


def downgrades_in_log(native: Recorder) -> AbstractContextManager[None]:
    def read(message: str) -> bool:
        if downgrade := read_downgrade(message):
            native.facts(downgrade=downgrade)
        return downgrade is not None

    return watching_log("graph", read)


@contextmanager
def watching_log(word: str, read: Callable[[str], bool]) -> Iterator[None]:
    """`read` gets each message with the word, and says whether it was of use.

    No level, handler or filter changes, nor what is printed.
    """
    make_record, room = logging.getLogRecordFactory(), _MOST_IN_A_WATCH

    def watching(*args: Any, **kwargs: Any) -> logging.LogRecord:
        nonlocal room
        record = make_record(*args, **kwargs)
        # A message that cannot be formatted is for the engine's own handlers to report.
        with suppress(Exception):
            if room and word in str(record.msg).lower() and read(record.getMessage()):
                room -= 1
        return record

    logging.setLogRecordFactory(watching)
    try:
        yield
    finally:
        room = 0
        # A factory that was installed meanwhile calls ours, and must stay.
        if logging.getLogRecordFactory() is watching:
            logging.setLogRecordFactory(make_record)
