"""Reads the logs of vLLM and SGLang."""

import copy

from gpuprobe.logs.state import LogState


class ServerLog:
    """Takes a log's bytes in pieces of any size, in any form that it reads, gzip included."""

    def __init__(self) -> None:
        # A report on a trace needs only the types of this package.
        from gpuprobe.logs.decoding import Decoder
        from gpuprobe.logs.scanning import Scanner

        self._decoder, self._scanner = Decoder(), Scanner()

    @property
    def is_recognised(self) -> bool:
        """Whether a whole line so far was vLLM's or SGLang's."""
        return self._scanner.is_recognised

    def feed(self, data: bytes) -> None:
        for lines in self._decoder.feed(data):
            self._scanner.scan(lines)

    def next_file(self) -> None:
        """What follows is the start of a file, as after a rotation. The state is kept."""
        for lines in self._decoder.finish():
            self._scanner.scan(lines)
        self._decoder = type(self._decoder)()

    def state(self) -> LogState:
        """So far, counting a last line that has no end yet. More may be fed afterwards."""
        decoder, scanner = copy.deepcopy((self._decoder, self._scanner))
        for lines in decoder.finish():
            scanner.scan(lines)
        state = scanner.state()
        state.caveats += decoder.caveats()
        return state
