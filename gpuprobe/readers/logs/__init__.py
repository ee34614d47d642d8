"""Reads the logs of vLLM and SGLang."""

import copy
import zlib
from typing import TYPE_CHECKING

import msgspec

from gpuprobe.model.log_state import LogState

if TYPE_CHECKING:
    from gpuprobe.readers.logs.decoding import Decoder
    from gpuprobe.readers.logs.scanning import Scanner

_MOST_SUMMARY_BYTES = 16 << 20


class ServerLog:
    """Takes a log's text as UTF-8, in pieces of any size."""

    def __init__(self) -> None:
        # A report on a trace needs only the types of this package.
        from gpuprobe.readers.logs.decoding import Decoder
        from gpuprobe.readers.logs.scanning import Scanner

        self._decoder, self._scanner = Decoder(), Scanner()

    @property
    def is_recognised(self) -> bool:
        """Whether a whole line so far was vLLM's or SGLang's."""
        return self._scanner.is_recognised

    def feed(self, data: bytes) -> None:
        if lines := self._decoder.feed(data):
            self._scanner.scan(lines)

    def next_file(self) -> None:
        """What follows is the start of a file, as after a rotation. The state is kept."""
        self._scanner.scan(self._decoder.finish())
        self._decoder = type(self._decoder)()

    def skip(self) -> None:
        """Lines are left out here, so the statistics so far may be of long ago."""
        self.next_file()
        self._scanner.forget_statistics()

    def state(self) -> LogState:
        """So far, counting a last line that has no end yet. More may be fed afterwards."""
        decoder, scanner = self._finished_copy()
        state = scanner.state()
        state.caveats += decoder.caveats()
        if decoder.has_lost_lines:  # Progress bars are among the longest.
            for rank in state.ranks:
                rank.graphs_captured = rank.graphs_planned = None
        return state

    def _finished_copy(self) -> "tuple[Decoder, Scanner]":
        decoder, scanner = copy.deepcopy((self._decoder, self._scanner))
        scanner.scan(decoder.finish())
        return decoder, scanner

    def summary(self) -> bytes:
        """A few kilobytes that stand for all the lines so far."""
        return zlib.compress(msgspec.msgpack.encode(self._finished_copy()[1]))

    @classmethod
    def from_summary(cls, summary: bytes) -> "ServerLog | None":
        """It goes on as the log that was summed up would. None if the summary is damaged."""
        log = cls()
        try:
            packed = zlib.decompressobj().decompress(summary, _MOST_SUMMARY_BYTES)
            log._scanner = msgspec.msgpack.decode(packed, type=type(log._scanner))
        except (zlib.error, ValueError, msgspec.DecodeError):
            return None
        log._scanner.relink()
        return log
