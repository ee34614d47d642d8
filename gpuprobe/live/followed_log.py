"""A log that grows, and when by our own clock its lines were written."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpuprobe.live.log_sources import LogSource
from gpuprobe.logs import ServerLog
from gpuprobe.logs.state import LogState
from gpuprobe.phases import ENDED_PHASES

_TURN_SECONDS = 0.5
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class LogView:
    """Times are on the wall clock."""

    state: LogState
    written: float | None = None
    changed: float | None = None  # the state is no newer than this
    moved: float | None = None
    phase_began: float | None = None


class FollowedLog:
    """Several sources are one server's stdout and stderr."""

    def __init__(self, sources: Sequence[LogSource]) -> None:
        self.sources = sources
        self.bytes_read = 0
        self._log = ServerLog()
        self._view = LogView(LogState())
        self._held = [b""] * len(sources)

    @property
    def behind(self) -> bool:
        return any(source.behind for source in self.sources)

    @property
    def ended(self) -> bool:
        return all(source.ended for source in self.sources)

    def read(self) -> LogView:
        until = time.monotonic() + _TURN_SECONDS
        for index, source in enumerate(self.sources):
            for piece in source.pieces(until):
                if isinstance(piece, ServerLog):
                    self._log, self.bytes_read = piece, source.bytes_passed
                elif piece is not None:
                    self._feed(index, piece)
                elif self._log.state().phase in ENDED_PHASES:
                    self._log = ServerLog()  # Whatever comes now is another start's.
                else:
                    self._log.next_file()
            if source.behind:
                return self._view
        self._view = self._placed_in_time(self._log.state())
        return self._view

    def _feed(self, index: int, piece: bytes) -> None:
        self.bytes_read += len(piece)
        if len(self.sources) > 1:
            piece = self._held[index] + piece
            whole = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
            whole = len(piece) if len(piece) - whole > _LONGEST_LINE else whole
            piece, self._held[index] = piece[:whole], piece[whole:]
        if piece:
            self._log.feed(piece)

    def _placed_in_time(self, state: LogState) -> LogView:
        """The log's zone is not known, so its last line is taken to be as old as the file."""
        old = self._view
        written = max(filter(None, (source.written for source in self.sources)), default=None)

        def on_our_clock(moment: float | None) -> float | None:
            if written is None or moment is None or state.last_line_time is None:
                return None
            return written - max(state.last_line_time - moment, 0)

        same_phase = (state.starts, state.phase) == (old.state.starts, old.state.phase)
        if same_phase and state.moves == old.state.moves:
            return LogView(state, written, old.changed, old.moved, old.phase_began)
        if old.written is None:
            moved = on_our_clock(state.last_move_time) or written
            return LogView(state, written, written, moved, on_our_clock(state.phase_began))
        began = old.phase_began if same_phase else on_our_clock(state.phase_began) or written
        return LogView(state, written, written, written, began)

    def close(self) -> None:
        for source in self.sources:
            source.close()
