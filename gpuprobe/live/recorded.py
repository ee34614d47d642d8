"""Follows a run folder's recordings."""

from pathlib import Path

from gpuprobe.live.pulse import RunPulse


class RecordedRun:
    """Each poll reads only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def poll(self) -> RunPulse:
        raise NotImplementedError
