"""What an SGLang step holds."""

from __future__ import annotations

from typing import Any

KIND_OF_MODE = {
    "DECODE": "decode",
    "TARGET_VERIFY": "decode",
    "EXTEND": "prefill",
    "SPLIT_PREFILL": "prefill",
    "MIXED": "mixed",
    "IDLE": "dummy",
}
# Requests whose cache came from a prefill server. Nothing is run for them.
PREBUILT = "PREBUILT"

Batch = tuple[str | None, int | None, int | None]  # kind, requests, tokens
NO_STEP: Batch = (None, None, None)
UNKNOWN_BATCH: Batch = ("unknown", None, None)


def read_batch(batch: Any, speculative: bool) -> Batch:
    """From a ScheduleBatch."""
    mode = batch.forward_mode._name_  # `name` is a slow property.
    if mode == PREBUILT:
        # It may wrap an idle batch, and two steps here would shift this rank's step numbers.
        return NO_STEP
    kind, requests = KIND_OF_MODE.get(mode, "unknown"), len(batch.reqs)
    if kind == "decode":
        # extend_num_tokens is stale here, and the draft has yet to choose its tokens.
        return kind, requests, None if speculative else requests
    if kind == "dummy":
        return kind, 0, 0
    if mode == "EXTEND" and (decoding := getattr(batch, "decoding_reqs", None)):
        # While a peer prefills, data-parallel attention recasts a decode batch as an extend.
        kind = "decode" if len(decoding) == requests else "mixed"
    return kind, requests, None if kind == "unknown" else batch.extend_num_tokens


class Waiting:
    """Tells whether some request has been waiting ever since the previous step."""

    def __init__(self) -> None:
        self._prompt_unfinished = False

    def before(self, kind: str, scheduler: Any) -> bool | None:
        continues_prompt = self._prompt_unfinished
        self._prompt_unfinished = scheduler.chunked_req is not None
        if kind == "unknown":
            return None
        # After a pause, or on a decode server, even a decode step may follow idle time.
        previous = scheduler.last_batch
        if kind == "dummy" or previous is None or previous.forward_mode._name_ == PREBUILT:
            return False
        if kind != "prefill" or continues_prompt:
            return True
        # A prefill goes ahead of the requests that are decoding.
        return any(not request.finished() for request in scheduler.running_batch.reqs)
