"""Reads the logs of vLLM and SGLang."""

from gpuprobe.logs.state import LogState


class ServerLog:
    """Takes a log's bytes in pieces of any size, in any form that it reads, gzip included."""

    def feed(self, data: bytes) -> None:
        raise NotImplementedError

    def next_file(self) -> None:
        """What follows is the start of a file, as after a rotation. The state is kept."""
        raise NotImplementedError

    def state(self) -> LogState:
        """So far, counting a last line that has no end yet. More may be fed afterwards."""
        raise NotImplementedError
