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
UP_PHASES: tuple[ServerPhase, ...] = ("ready", "serving")
ENDED_PHASES: tuple[ServerPhase, ...] = ("stopped", "failed")

# Longer than any step, and shorter than the 300 s after which vLLM and SGLang end a hung one.
DEFAULT_STALL_SECONDS = 120.0
