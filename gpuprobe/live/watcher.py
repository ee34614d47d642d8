"""Looks at a server again and again."""

from pathlib import Path

from gpuprobe.live.status import Status


class Watcher:
    @classmethod
    def of_path(cls, path: Path) -> "Watcher":
        """A run folder or a log."""
        raise NotImplementedError

    def look(self) -> Status:
        """It returns at once. What has moved is judged against earlier looks."""
        raise NotImplementedError
