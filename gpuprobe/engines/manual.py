"""Steps that a program marks itself."""

from __future__ import annotations

import operator
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .native import STEP_KINDS, recorder

_MAX_COUNT = 2**31 - 1
_in_step = threading.Lock()


def _forget_parents_step() -> None:
    global _in_step
    _in_step = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_step)


def _whole_number(name: str, value: int | None) -> int | None:
    try:
        number = -1 if value is None else operator.index(value)
    except TypeError:
        warnings.warn(f"gpuprobe.step: {name} must be an integer, and is ignored", stacklevel=4)
        return None
    return number if 0 <= number <= _MAX_COUNT else None


@contextmanager
def step(
    kind: str = "unknown",
    *,
    requests: int | None = None,
    tokens: int | None = None,
    context_tokens: int | None = None,
) -> Iterator[None]:
    """Marks the block as one step. Outside `gpuprobe record` it does nothing.

    `kind` is decode, prefill, mixed, dummy, empty or unknown. A step within another step is part
    of the outer one. Bad arguments warn and never raise.
    """
    if not isinstance(kind, str) or kind not in STEP_KINDS:
        warnings.warn(f"gpuprobe.step: kind must be one of {', '.join(STEP_KINDS)}", stacklevel=3)
        kind = "unknown"
    requests, tokens = _whole_number("requests", requests), _whole_number("tokens", tokens)
    context_tokens = _whole_number("context_tokens", context_tokens)
    native, in_step = recorder(), _in_step
    if native is None or not in_step.acquire(blocking=False):
        yield
        return
    try:
        native.begin_step(kind, requests, tokens)
        if context_tokens:
            native.set_context(context_tokens)
        yield
    finally:
        native.end_step()
        in_step.release()


@contextmanager
def draft() -> Iterator[None]:
    """Marks the block, within a step, as a draft model's: it gets a path and counts of its own."""
    native = recorder()
    if native is None:
        yield
        return
    native.begin_draft()
    try:
        yield
    finally:
        native.end_draft()
