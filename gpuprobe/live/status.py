"""The document that `status` and `wait` print. Its fields are the JSON names."""

import msgspec

from gpuprobe.live.pulse import Pulse
from gpuprobe.phases import ServerPhase


class RankStatus(msgspec.Struct):
    rank: int | None
    phase: ServerPhase
    recorded: Pulse | None


class Status(msgspec.Struct):
    schema: int
    synthetic: bool
    phase: ServerPhase
    ranks: list[RankStatus]
