"""A log that grows, and when by our own clock its lines were written."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuprobe.live.sources.log_sources import LogSource
from gpuprobe.model.log_state import LogState
from gpuprobe.model.phases import ENDED_PHASES
from gpuprobe.readers.logs import ServerLog
from gpuprobe.util.files import as_utf8, text_decoder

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
    moved_before_us: bool = False  # so `moved` was worked out from the stamps
    unstamped_seconds: float = 0  # from its last stamp to its last line

    def moment_of(self, stamp: float | None) -> float | None:
        """The log's zone is not known, so its lines are placed by the file's time."""
        if self.written is None or stamp is None or self.state.last_line_time is None:
            return None
        return self.written - self.unstamped_seconds - max(self.state.last_line_time - stamp, 0)


class FollowedLog:
    """Several sources are one server's stdout and stderr."""

    def __init__(self, sources: Sequence[LogSource]) -> None:
        self.sources = sources
        self.bytes_read = 0
        self._log = ServerLog()
        self._view = LogView(LogState())
        self._held = [b""] * len(sources)
        self._decoders = [text_decoder("ignore") for _ in sources]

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
                if isinstance(piece, bytes):
                    self._feed(index, piece)
                    continue
                self._decoders[index] = text_decoder("ignore")
                if piece is not None:
                    self._log, self.bytes_read = piece, source.bytes_passed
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
        piece = as_utf8(self._decoders[index], piece, self.sources[index].path)
        if len(self.sources) > 1:
            piece = self._held[index] + piece
            whole = max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1
            whole = len(piece) if len(piece) - whole > _LONGEST_LINE else whole
            piece, self._held[index] = piece[:whole], piece[whole:]
        if piece:
            self._log.feed(piece)

    def _placed_in_time(self, state: LogState) -> LogView:
        old = self._view
        written = max(filter(None, (source.written for source in self.sources)), default=None)
        new = LogView(state, written, written)
        same_phase = (state.starts, state.phase) == (old.state.starts, old.state.phase)
        has_moved = (state.starts, state.moves) != (old.state.starts, old.state.moves)
        if same_phase and not has_moved:
            return replace(old, state=state, written=written)
        began = new.moment_of(state.phase_began)
        if old.written is None:
            moved = new.moment_of(state.last_move_time) or written
            return replace(new, moved=moved, phase_began=began, moved_before_us=True)
        new = replace(new, phase_began=old.phase_began if same_phase else began or written)
        if has_moved:
            return replace(new, moved=written)
        return replace(new, moved=old.moved, moved_before_us=old.moved_before_us)

    def close(self) -> None:
        for source in self.sources:
            source.close()
