"""Whether an engine's own allreduce is on, and if not, why."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from typing import Any

from .downgrades import watching_log
from .native import Recorder

OWN_ALLREDUCE = "whether its own allreduce is on"

CUSTOM_ALLREDUCE_OFF = (
    r"Custom ?(?:[Aa]ll[Rr]educe(?:V2)?|collectives) (?:is|are) disabled (?:because|due to) "
)
_REASONS = {
    "PCIe-only": "topology",
    "P2P": "p2p",
    "unsupported world": "world-size",
    "node": "nodes",
}


def why_it_is_off(message: str) -> str | None:
    return next((reason for words, reason in _REASONS.items() if words in message), None)


class OwnAllreduce:
    def __init__(self, native: Recorder) -> None:
        self._native = native
        self._logged_reason: str | None = None

    def being_made(self, _: object) -> AbstractContextManager[None]:
        """The engine's objects keep no reason, so it comes from what they log as they are made."""
        return watching_log("disabled", self._read)

    def _read(self, message: str) -> bool:
        # The TP group is made first.
        if self._logged_reason or not re.search(CUSTOM_ALLREDUCE_OFF, message):
            return False
        self._logged_reason = why_it_is_off(message)
        return self._logged_reason is not None

    def record_on(self, max_bytes: Any) -> None:
        limit = max_bytes if isinstance(max_bytes, int) else None
        self._native.facts(engine={"custom_allreduce": True, "custom_allreduce_max_bytes": limit})

    def record_off(self, because: str | None) -> None:
        reason = because or self._logged_reason
        self._native.facts(
            engine={"custom_allreduce": False, "custom_allreduce_off_because": reason}
        )
