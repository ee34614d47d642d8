"""What a server, or one of its ranks, is doing. The words are JSON values."""

from typing import Literal, get_args

ServerPhase = Literal[
    "starting",
    "loading",
    "compiling",
    "capturing",
    "ready",
    "serving",
    "stalled",
    "stopped",
    "failed",
    "unknown",
]
PHASES: tuple[ServerPhase, ...] = get_args(ServerPhase)
START_UP_PHASES = PHASES[:4]
